"""Smaller and larger cases, made from a usual one. Each is saved under a patient ID of its own."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from pydicom.uid import generate_uid

from benchmarks.cases import SCORED
from couchside.contours.trace import trace
from couchside.dicom.folders import read_folder
from couchside.dicom.inputs import read_cbct, read_plan
from couchside.geometry import AIR_HU, Volume
from couchside.simulation.course import ct_files, save_files, structure_file
from couchside.structures import Structure

CROWDED = "60 structures"


def with_copies(structures: Sequence[Structure], count: int) -> list[Structure]:
    """Fill a plan up with shifted copies of its structures."""
    rng, copies = np.random.default_rng(0), []
    drawn = [each for each in structures if each.loops and each.roi_type != "EXTERNAL"]
    for number, each in enumerate(islice(cycle(drawn), count - len(structures))):
        shift = [*rng.normal(0, 10, 2), 0]
        loops = [loop + shift for loop in each.loops]
        copies.append(replace(each, name=f"Copy{number}", roi_type="ORGAN", loops=loops))
    return [*structures, *copies]


def _finer(scan: Volume, factors: tuple[float, float, float]) -> Volume:
    """Repeat voxels, so that there are this many times more along (x, y, z)."""
    array, grid = scan.array, scan.grid.with_spacing(scan.grid.spacing_mm / factors)
    for axis, (old, new) in enumerate(zip(scan.grid.shape, grid.shape, strict=True)):
        array = array.take(((np.arange(new) + 0.5) * old / new).astype(int), axis)
    return Volume(array, grid)


def _middle(scan: Volume, slices: int) -> Volume:
    first = max(len(scan.array) - slices, 0) // 2
    box = (slice(first, min(first + slices, len(scan.array))), *(slice(0, n) for n in scan.grid.shape[1:]))
    return Volume(scan.array[box], scan.grid.crop(box))


def _save(folder: Path, ct: Volume, structures: Sequence[Structure], cbct: Volume) -> Path:
    ct, cbct = (replace(scan, array=scan.array.clip(AIR_HU)) for scan in (ct, cbct))
    slices = ct_files(ct, folder.name, study := generate_uid(), "CT simulator")
    save_files([*slices, structure_file(structures, slices)], folder / "plan")
    save_files(ct_files(cbct, folder.name, study, "Cone-beam CT"), folder / "cbct")
    return folder


def other_sizes(case: Path, scratch: Path) -> Iterator[tuple[str, Path]]:
    """Yield each size's name and its folder."""
    source, cbct = read_plan(read_folder(case / "plan")), read_cbct(read_folder(case / "cbct")).volume
    ct, own = source.ct.volume, [each for each in source.structures if each.roi_type != "EXTERNAL"]
    body = Structure("Body", trace(-500.5 - ct.array.astype(np.float32), ct.grid), roi_type="EXTERNAL")
    yield "64 slices, 6 structures", _save(scratch / "small", ct, with_copies(own[:6], 6), _middle(cbct, 64))
    parotids = [each for each in own if each.name.startswith("Parotid")]
    glands = [replace(each, name=each.name.replace("Parotid", "Glnd_Submand")) for each in parotids]
    yield "7 organs", _save(scratch / "seven", ct, [*(s for s in own if s.name in SCORED), *glands], cbct)
    yield CROWDED, _save(scratch / "crowded", ct, with_copies([*own, body], 60), cbct)
    fine = _finer(ct, (10**0.5, 10**0.5, 1)), own, _finer(cbct, (2, 2, 2.5))
    yield "10x the voxels", _save(scratch / "fine", *fine)
    yield "600 structures", _save(scratch / "packed", ct, with_copies([*own, body], 600), cbct)
