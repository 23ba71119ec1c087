"""Reading a series beside SimpleITK, and an RTSTRUCT to masks and back beside rt-utils and Plastimatch."""

import shutil
import subprocess
import time
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import SimpleITK as sitk
import torch

from couchside.contours.distance import signed_distance
from couchside.contours.trace import trace_on
from couchside.dicom.folders import read_folder
from couchside.dicom.inputs import read_cbct, read_plan
from couchside.dicom.write_structures import write_structures


def medians(actions: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Take turns, so that a slow minute of the machine's slows them all."""
    seconds: dict[str, list[float]] = {name: [] for name in actions}
    for _ in range(rounds):
        for name, action in actions.items():
            start = time.perf_counter()
            action()
            seconds[name].append(time.perf_counter() - start)
    return {name: median(each) for name, each in seconds.items()}


def time_reading(folder: Path) -> dict[str, float]:
    """From a folder to a volume in HU."""

    def simpleitk() -> object:
        return sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)))

    return medians({"Couchside": lambda: read_cbct(read_folder(folder)), "SimpleITK": simpleitk}, 9)


def _ours(plan: Path, out: Path) -> None:
    """Our masks are the signed distances that the product works on, which hold more than a binary mask."""
    source, traced = read_plan(read_folder(plan)), []
    grid = source.ct.volume.grid
    for structure in source.structures:
        if shape := signed_distance(structure.loops, grid, torch.device("cpu")):
            traced.append(
                replace(structure, loops=trace_on(shape.distance.numpy(), shape.distance.grid, grid))
            )
    (out / "ours.dcm").write_bytes(write_structures(traced, source.ct, "BENCHMARK", ""))


def _rt_utils(ct: Path, rtstruct: Path, out: Path) -> None:
    from rt_utils import RTStructBuilder

    source, back = RTStructBuilder.create_from(str(ct), str(rtstruct)), RTStructBuilder.create_new(str(ct))
    for name in source.get_roi_names():
        back.add_roi(source.get_roi_mask_by_name(name), name=name)
    back.save(str(out / "rt-utils.dcm"))


def _plastimatch(ct: Path, rtstruct: Path, out: Path) -> None:
    """Through its quickest form, one uncompressed image with a bit for each structure."""
    for options in (
        ["--input", rtstruct, "--output-ss-img", "masks.mha", "--output-ss-list", "names.txt"],
        ["--input-ss-img", "masks.mha", "--input-ss-list", "names.txt", "--output-dicom", "plastimatch"],
    ):
        command = ["plastimatch", "convert", "--referenced-ct", ct, *options]
        subprocess.run(command, cwd=out, check=True, capture_output=True)


def time_structures(plan: Path, scratch: Path) -> dict[str, float]:
    """From a CT and its RTSTRUCT on disk to a new RTSTRUCT on disk. A peer that is absent is left out."""
    *slices, rtstruct = sorted(plan.absolute().iterdir())
    (ct := scratch / "ct").mkdir(parents=True)
    for path in slices:
        shutil.copy(path, ct)
    actions: dict[str, Callable[[], object]] = {"Couchside": lambda: _ours(plan, scratch)}
    if shutil.which("plastimatch"):
        actions["Plastimatch"] = lambda: _plastimatch(ct, rtstruct, scratch)
    slow = {"rt-utils": lambda: _rt_utils(ct, rtstruct, scratch)} if find_spec("rt_utils") else {}
    return medians(actions, 3) | medians(slow, 1)
