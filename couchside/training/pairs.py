"""Simulate a plan and a day's CBCT, with the truth, from training patients."""

from dataclasses import dataclass

import numpy as np

from couchside.contours.distance import Shape, signed_distance
from couchside.geometry import Grid, Volume
from couchside.registration.transform import Transform
from couchside.simulation.motion import daily_motion
from couchside.simulation.patient import Patient
from couchside.simulation.scanner import cone_beam_ct, planning_ct
from couchside.structures import Structure


@dataclass(frozen=True, eq=False)
class Pair:
    """Two scans. The truth for an organ at CBCT points is `today.organs[name].at(motion(points))`."""

    plan: Volume
    structures: list[Structure]
    cbct: Volume
    today: Patient
    motion: Transform
    same_patient: bool

    def plan_shapes(self) -> dict[str, Shape]:
        """Return the plan's structures that have a truth today, read as the service reads them."""
        return {
            structure.name: shape
            for structure in self.structures
            if structure.name in self.today.organs
            and (shape := signed_distance(structure.loops, self.plan.grid, self.today.hu.device))
        }


def simulate_pair(planned: Patient, today: Patient, rng: np.random.Generator) -> Pair:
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
    spacing = [1.5, 1.5, rng.choice([2.0, 2.5, 3.0, 3.0])]
    plan_grid = Grid.spanning(low - margin + rng.random(3), high + margin - 3, spacing)
    plan, structures = planning_ct(planned, plan_grid, rng)
    return Pair(plan, structures, cbct, today, motion, planned is today)
