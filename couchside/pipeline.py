"""From volumes in memory to scored contours. This needs only torch, NumPy and SciPy."""

from dataclasses import dataclass

import numpy as np
import torch

from couchside.bundle import Models
from couchside.contours.carry import carry, registration_for
from couchside.contours.propagate import Contour
from couchside.describe import describe
from couchside.geometry import AIR_HU, Array, Grid, Volume
from couchside.plan import Plan, prepare_plan
from couchside.quality.assess import assess
from couchside.quality.familiarity import unfamiliarity
from couchside.registration.align import Registration, register
from couchside.registration.images import prepare_scan
from couchside.report import Options, Report, timed
from couchside.rulebook import Action
from couchside.structures import Structure
from couchside.tensors import grid_points, tensor


@dataclass(frozen=True, eq=False)
class Outcome:
    """The report, and by the plan's names what lies on the CBCT."""

    report: Report
    contours: dict[str, Contour]
    points: dict[str, list[Array]]
    registration: Registration
    doubts: dict[str, Array]
    """What drove each score: rows of a point on the surface, and the error in mm expected there."""


@torch.inference_mode()
def run(
    plan: Plan,
    cbct: Volume,
    models: Models,
    options: Options,
    seconds: dict[str, float],
    start: Array | None = None,
) -> Outcome:
    """Register, refine and score, adding to the stage times. `start` is a known CBCT-to-plan matrix."""
    with timed(seconds, "registration"):
        registration = register(prepare_scan(cbct, models.device, "CBCT"), plan.scan, options, start)
    return run_registered(plan, registration, models, options.refine, seconds)


@torch.inference_mode()
def run_registered(
    plan: Plan, registration: Registration, models: Models, refine: bool, seconds: dict[str, float]
) -> Outcome:
    with timed(seconds, "quality"):
        unfamiliar = unfamiliarity(registration, plan)
    carried = carry(plan, registration, models.refiner if refine and not unfamiliar else None, seconds)
    with timed(seconds, "contours"):
        points = _move_points(plan, registration)
        entries = describe(plan, registration, carried, points)
    with timed(seconds, "quality"):
        reasons, doubts = assess(models.predictor, plan, registration, carried, entries)
    report = Report(
        registration.report,
        entries,
        unfamiliar + reasons,
        seconds,
        models.name,
        models.device.type,
        models.commissioned,
    )
    contours = {name: one.contour for name, one in carried.items() if one.contour}
    return Outcome(report, contours, points, registration, doubts)


def warm_up(models: Models) -> None:
    """Adapt a small ball, so that the first patient does not wait for kernels to load."""
    grid = Grid.spanning(np.full(3, -48), np.full(3, 48), 3)
    radius = np.linalg.norm(grid_points(grid, torch.device("cpu")).numpy(), axis=-1)
    ball = Volume(np.where(radius < 40, 100 * np.cos(radius / 3), AIR_HU).astype(np.int16), grid)
    square = np.array([[-9.0, -9], [9, -9], [9, 9], [-9, 9]])
    organ = Structure("Brainstem", [np.c_[square, np.full(4, z)] for z in range(-9, 10, 3)])
    run(prepare_plan(ball, [organ], models.device, {}), ball, models, Options(), {})


def _move_points(plan: Plan, registration: Registration) -> dict[str, list[Array]]:
    moved = {}
    for structure in plan.structures:
        action = plan.rules[structure.name].action
        if structure.points and action is not Action.LEAVE_OUT:
            planned = tensor(structure.points, plan.scan.finest.hu.device)
            today = registration_for(action, registration).transform.inverse(planned, polish=8)
            today = today[registration.cbct.field_of_view.depth_mm(today) > 0]
            if len(today):
                moved[structure.name] = list(today.cpu().double().numpy())
    return moved
