"""Simulate a plan and a day's CBCT, with the truth, from planning CTs alone."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from couchside.contours.distance import Shape
from couchside.geometry import Grid
from couchside.plan import prepare_plan
from couchside.registration.images import prepare_scan
from couchside.simulation.motion import daily_motion
from couchside.simulation.patient import Patient
from couchside.simulation.scanner import cone_beam_ct, planning_ct
from couchside.simulation.shapes import random_shapes
from couchside.tensors import Image
from couchside.training.openkbp import HELD_OUT_ORGAN, ORGANS, TARGETS, load_patient, structure_names
from couchside.training.samples import CPU, Sample

_TRUTH_MM = 1.25


def simulate_day(patients: Sequence[Path], number: int, day: int, held_out: bool = False) -> Sample:
    """Scan one of the patients. On even days the plan is another's, which stands for the worst of days.

    With `held_out`, the organ that training leaves out is kept.
    """
    path = patients[number]
    rng = np.random.default_rng([day, *path.stem.encode()])
    organs = {name for name in ORGANS if held_out or name != HELD_OUT_ORGAN} & structure_names(path)
    if day % 2 == 0 and len(patients) > 1:
        others = [patients[(number + step) % len(patients)] for step in rng.integers(1, len(patients), 3)]
        other = max(others, key=lambda other: len(organs & structure_names(other)))
        shared = organs & structure_names(other)
        return simulate_pair(load_patient(other, shared), load_patient(path, shared), rng)
    # Targets and lumps teach shapes beyond the organs. Targets are large: a few will do.
    patient = load_patient(path, organs | {name for name in TARGETS if rng.random() < 0.2})
    patient = Patient(patient.hu, patient.organs | random_shapes(patient, rng, 2))
    return simulate_pair(patient, patient, rng)


def simulate_pair(planned: Patient, today: Patient, rng: np.random.Generator) -> Sample:
    """Scan one patient for the plan and the same one, or another, for the day."""
    low, high = today.hu.grid.bounds
    isocentre = today.isocentre + rng.normal([0, 0, -10], [5, 8, 12])
    # The patient's data must fill the scan from end to end, or its edge would look like skin.
    length = min(rng.uniform(140, 200), high[2] - low[2] - 16)
    isocentre[2] = np.clip(isocentre[2], low[2] + 8 + length / 2, high[2] - 8 - length / 2)
    half = np.array([*[rng.uniform(110, 135)] * 2, length / 2])
    grid = Grid.spanning(-half, half, [1.5, 1.5, rng.choice([2.0, 2.0, 2.5, 3.0])])
    motion = daily_motion(today, rng, isocentre, severity=rng.uniform(0.3, 1.7))
    cbct = cone_beam_ct(today, motion, grid, rng, artefacts=rng.choice([0.5, 1, 1, 1.5, 3]))

    low, high = planned.hu.grid.bounds
    margin = np.array([15, 15, 0])
    spacing = [1.9, 1.9, rng.choice([2.0, 2.5, 3.0, 3.0])]
    plan_grid = Grid.spanning(low - margin + rng.random(3), high + margin - 3, spacing)
    plan = prepare_plan(*planning_ct(planned, plan_grid, rng), CPU, {})

    truths = {}
    for name in sorted(plan.shapes.keys() & today.organs.keys()):
        distance = today.organs[name].distance
        if box := motion.reach(distance.grid, grid, margin_mm=1):
            part = grid.crop(box).with_spacing([_TRUTH_MM, _TRUTH_MM, grid.spacing_mm[2]])
            truths[name] = Shape(Image(motion.pull(distance, part), part))
    return Sample.of(
        plan, replace(plan, scan=prepare_scan(cbct, CPU, "CBCT"), shapes=truths), planned is today
    )
