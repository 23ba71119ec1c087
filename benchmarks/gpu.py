"""Compare a GPU with the CPU on the phantom, and time it from volumes in memory to scored contours.

It needs only torch, NumPy, SciPy and safetensors, and uses CuPy if that is installed. It exits 1
if the two devices disagree.
"""

import argparse
import sys
from dataclasses import replace

import numpy as np
import torch

from couchside import pipeline
from couchside.bundle import load_models
from couchside.contours.distance import Shape
from couchside.geometry import Volume
from couchside.plan import prepare_plan
from couchside.report import Options, Report
from couchside.rules import assign_rules
from couchside.simulation.motion import daily_motion
from couchside.simulation.patient import Patient
from couchside.simulation.phantom import make_phantom
from couchside.simulation.scanner import cone_beam_ct, scanner_grid
from couchside.structures import Structure
from couchside.tensors import Image, choose_device


def make_scans(pixels: int) -> tuple[Patient, Volume, Volume]:
    patient, rng = make_phantom(0), np.random.default_rng(1)
    grid = scanner_grid((0, 0, 0), (pixels, pixels, 106), (600 / pixels, 600 / pixels, 3))
    ct = Volume(patient.hu.on(grid, outside=-1000).numpy().round().astype(np.int16), grid)
    grid = scanner_grid((0, 0, 0), (pixels, pixels, 93), (261 / pixels, 261 / pixels, 1.99))
    return patient, ct, cone_beam_ct(patient, daily_motion(patient, rng, patient.isocentre), grid, rng)


def adapt(patient: Patient, ct: Volume, cbct: Volume, device: torch.device) -> Report:
    """One structure comes from polygons. The organs are given as shapes, which needs no tracing."""
    seconds: dict[str, float] = {}
    square = np.array([[-20.0, -30], [10, -30], [10, 0], [-20, 0]])
    box = Structure("Box", [np.c_[square, np.full(4, z + 1.5)] for z in range(-15, 15, 3)])
    plan = prepare_plan(ct, [box], device, seconds)
    structures = [*plan.structures, *map(Structure, patient.organs)]
    shapes = {
        name: Shape(Image(s.distance.data.to(device), s.distance.grid)) for name, s in patient.organs.items()
    }
    plan = replace(plan, structures=structures, rules=assign_rules(structures), shapes=plan.shapes | shapes)
    return pipeline.run(plan, cbct, load_models(device), Options(), seconds).report


def disagreements(here: Report, there: Report) -> list[str]:
    found = [] if here.status == there.status else ["status"]
    if not np.allclose(here.registration.cbct_to_plan, there.registration.cbct_to_plan, atol=0.1):
        found.append("rigid matrix")
    for name, entry in here.structures.items():
        a, b = (np.array([e.volume_cc, e.predicted_dice], float) for e in (entry, there.structures[name]))
        if not np.allclose(a, b, rtol=0.01):
            found.append(name)
    return found


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--device", default="cuda")
    device, scans = choose_device(arguments.parse_args().device), make_scans(512)
    print(torch.cuda.get_device_name() if device.type == "cuda" else device)
    for _ in range(4):  # the first loads the kernels
        report = adapt(*scans, device)
        print(f"{sum(report.seconds.values()):.3f} s:", report.seconds)
    if found := disagreements(adapt(*scans, torch.device("cpu")), report):
        sys.exit(f"It differs from the CPU in: {', '.join(found)}")
    print("It agrees with the CPU.")


if __name__ == "__main__":
    main()
