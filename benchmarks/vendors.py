"""Read every file under some folders, and compare each structure's volume with Plastimatch's.

Plastimatch fills the voxels whose centres lie inside, so it gets a grid of its own for each
structure: 400 pixels across, on the planes of the contours. Most vendors' sets come without a CT.
"""

import argparse
import io
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pydicom
import SimpleITK as sitk
import torch

from couchside.contours.distance import signed_distance
from couchside.dicom.folders import walk
from couchside.dicom.objects import Kind, read_object
from couchside.dicom.read_structures import read_structures
from couchside.dicom.series import read_series
from couchside.errors import InputError
from couchside.geometry import Array, Grid
from couchside.planes import on_planes
from couchside.structures import Structure

TOLERANCE = 0.02


@dataclass(frozen=True)
class Volumes:
    name: str
    ours_cc: float
    plastimatch_cc: float
    notes: tuple[str, ...]

    @property
    def difference(self) -> float:
        return self.ours_cc / self.plastimatch_cc - 1 if self.plastimatch_cc else np.inf


def plastimatch_mask(path: Path, number: int, grid: Grid, xor: bool = True) -> Array:
    """Return Plastimatch's mask of a structure set's ROI at this place in its list, on an upright grid."""
    dataset = pydicom.dcmread(path, force=True)
    roi = dataset.StructureSetROISequence[number]
    roi.ROIName = "mask"
    dataset.StructureSetROISequence = [roi]
    for keyword in ("ROIContourSequence", "RTROIObservationsSequence"):
        setattr(dataset, keyword, [i for i in dataset[keyword] if i.ReferencedROINumber == roi.ROINumber])
    geometry = {"--dim": grid.size, "--origin": grid.affine[:3, 3], "--spacing": grid.spacing_mm}
    with tempfile.TemporaryDirectory() as folder:
        dataset.save_as(Path(folder, "RS.dcm"))
        command = ["plastimatch", "convert", "--input", "RS.dcm", "--output-prefix", "out"]
        command += [word for key, values in geometry.items() for word in (key, " ".join(map(str, values)))]
        subprocess.run(command + ["--xor-contours"] * xor, cwd=folder, check=True, capture_output=True)
        return sitk.GetArrayFromImage(sitk.ReadImage(Path(folder, "out", "mask.mha"))) > 0


def _slice_mm(structures: list[Structure]) -> float:
    steps = [np.diff(np.unique([loop[0, 2].round(3) for loop in each.loops])) for each in structures]
    found = np.concatenate(steps)
    return float(np.median(found)) if len(found) else 1.0  # one plane has no spacing


def compare(path: Path, pixels: int = 400, names: tuple[str, ...] = ()) -> Iterator[Volumes]:
    """Yield the volume of each structure of a set, or of those named, both ways."""
    structures = read_structures(read_object(path)[0])
    slice_mm = _slice_mm(structures)
    for number, structure in enumerate(structures):
        if not structure.loops or (names and structure.name not in names):
            continue
        points = np.concatenate(structure.loops)
        pixel = np.ptp(points[:, :2], axis=0).max() / pixels
        margin = [2.37 * pixel, 2.37 * pixel, slice_mm]
        grid = Grid.spanning(points.min(0) - margin, points.max(0) + margin, [pixel, pixel, slice_mm])
        structure = on_planes(structure, grid)
        shape = signed_distance(structure.loops, grid, torch.device("cpu"))
        theirs = np.count_nonzero(plastimatch_mask(path, number, grid)) * grid.voxel_cc
        notes = structure.notes + (shape.notes if shape else ())
        yield Volumes(structure.name, shape.volume_cc if shape else 0, theirs, notes)


def survey(folder: Path) -> tuple[Counter[str], list[Path]]:
    """Count what became of each object and CT series, and return the structure sets with volumes."""
    outcomes: Counter[str] = Counter()
    sets, series = [], {}
    for name, data in walk(folder):
        try:
            dataset, header = read_object(io.BytesIO(data))
        except InputError as error:
            outcomes[f"object refused: {error}"] += 1
            continue
        outcomes[f"object read: {header.kind}"] += 1
        if header.kind is Kind.CT:
            series.setdefault(header.series_uid, []).append((dataset, header))
        elif header.has_volumes:
            sets.append(Path(name))
    for objects in series.values():
        try:
            read_series(objects)
            outcomes["series read"] += 1
        except InputError as error:
            outcomes[f"series refused: {error}"] += 1
    return outcomes, sets


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("folders", nargs="+", type=Path)
    arguments.add_argument("--pixels", type=int, default=400, help="across each structure, for Plastimatch")
    options, differences = arguments.parse_args(), []
    for folder in options.folders:
        outcomes, sets = survey(folder)
        print(folder, *(f"{count:5} {what}" for what, count in sorted(outcomes.items())), sep="\n")
        for path in sets:
            print(f"  {path.relative_to(folder)}")
            for row in compare(path, options.pixels):
                differences.append(abs(row.difference))
                print(
                    f"    {row.name:24} {row.ours_cc:10.3f} {row.plastimatch_cc:10.3f} cc "
                    f"{row.difference:+7.2%}  {'; '.join(row.notes)}",
                    flush=True,
                )
    close = sum(difference <= TOLERANCE for difference in differences)
    print(f"{close} of {len(differences)} within {TOLERANCE:.0%}; median {np.median(differences):.2%}")


if __name__ == "__main__":
    main()
