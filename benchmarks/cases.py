"""Benchmark cases. A case is a folder:

plan/        the planning CT and its structure set
cbct/        the day's scan
truth.npz    `affine` (index to LPS), `field_of_view` or `scored`, and one mask per organ, on the CBCT's grid;
             for timing, `isocentre`: about where the CBCT's origin lies in the plan
motion.npz   optional: matching LPS points in the body, `cbct` and `plan`
"""

import argparse
import atexit
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch

from couchside.registration.field_of_view import find_field_of_view
from couchside.simulation.course import Course, save_files
from couchside.simulation.phantom import make_phantom
from couchside.tensors import grid_points

SCORED = ("Bone_Mandible", "Parotid_L", "Parotid_R", "Brainstem", "SpinalCord")


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    arguments.add_argument("cases", nargs="*", type=Path, help="case folders (default: two phantoms)")
    return arguments


def given_or_phantoms(cases: list[Path]) -> list[Path]:
    """Return the cases or, with none, two phantoms that last until the program ends."""
    if cases:
        return cases
    scratch = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, scratch)
    return [make_case(Path(scratch, f"phantom-{seed}"), seed) for seed in (1, 2)]


def make_case(folder: Path, seed: int) -> Path:
    patient, cpu = make_phantom(seed), torch.device("cpu")
    course = Course(patient, f"BENCH-{seed}")
    fraction = course.fraction(seed)
    save_files(course.plan_files, folder / "plan")
    save_files(fraction.files, folder / "cbct")
    grid = fraction.volume.grid
    seen = find_field_of_view(fraction.volume, "CBCT").depth_on(grid, cpu) > 0
    masks = {name: (fraction.motion.pull(patient.organs[name].distance, grid) < 0).numpy() for name in SCORED}
    places = {"affine": grid.affine, "isocentre": patient.isocentre}
    np.savez_compressed(
        folder / "truth.npz", allow_pickle=False, field_of_view=seen.numpy(), **places, **masks
    )
    points = grid_points(grid, cpu)[seen][::997]
    points = points[patient.hu.sample(fraction.motion(points), -1000) > -300]
    np.savez(folder / "motion.npz", cbct=points.numpy(), plan=fraction.motion(points).numpy())
    return folder
