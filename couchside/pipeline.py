"""From volumes in memory to scored contours. This needs only torch, NumPy and SciPy."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from couchside.bundle import Models
from couchside.contours.distance import Shape
from couchside.contours.propagate import Contour, propagate, seen_share
from couchside.geometry import AIR_HU, Array, Grid, Volume
from couchside.plan import Plan, prepare_plan
from couchside.quality.assess import assess
from couchside.quality.case_checks import site_reason
from couchside.refinement.network import Refiner
from couchside.refinement.refine import correct, cut_patch
from couchside.registration.align import Registration, register
from couchside.registration.comparison import Comparison
from couchside.registration.images import prepare_scan
from couchside.report import Options, Report, StructureReport, timed
from couchside.rules import Role
from couchside.structures import Structure
from couchside.tensors import grid_points, tensor

_WHOLE = 0.995  # a share in view above which a structure is not partial
_MAX_NAME = 64


@dataclass(frozen=True, eq=False)
class Outcome:
    """The report, and by the plan's names what lies on the CBCT."""

    report: Report
    contours: dict[str, Contour]
    points: dict[str, list[Array]]
    registration: Registration


def make_contours(
    refiner: Refiner,
    shapes: Mapping[str, Shape],
    refined: Collection[str],
    registration: Registration,
    scans: Comparison,
    seconds: dict[str, float],
) -> dict[str, Contour]:
    """Return today's contour of each shape that is in view."""
    transform, contours = registration.transform, {}
    for name, shape in shapes.items():
        correction = None
        with timed(seconds, "refinement"):
            if name in refined and (patch := cut_patch(guide := shape.rounded(), transform, scans)):
                shape, correction = guide, correct(refiner, patch)
        with timed(seconds, "contours"):
            if contour := propagate(shape, transform, registration.cbct.field_of_view, correction):
                contours[name] = contour
    return contours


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
    with timed(seconds, "quality"):
        scans = Comparison.of(registration.cbct.finest, plan.scan, registration.transform)
        other_site = site_reason(scans, plan)
    refining = options.refine and not other_site
    refined = [name for name, rule in plan.rules.items() if refining and rule.role is Role.ORGAN]
    contours = make_contours(models.refiner, plan.shapes, refined, registration, scans, seconds)
    with timed(seconds, "contours"):
        points = _move_points(plan, registration)
        entries = _describe(plan, registration, contours, points)
    with timed(seconds, "quality"):
        reasons = [other_site] if other_site else []
        reasons += assess(models.predictor, plan, registration, scans, contours, entries)
    report = Report(registration.report, entries, reasons, seconds, models.name, models.device.type)
    return Outcome(report, contours, points, registration)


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
        if structure.points and plan.rules[structure.name].role is not Role.EQUIPMENT:
            planned = tensor(structure.points, plan.scan.finest.hu.device)
            today = registration.transform.inverse(planned, polish=8)
            today = today[registration.cbct.field_of_view.depth_mm(today) > 0]
            if len(today):
                moved[structure.name] = list(today.cpu().double().numpy())
    return moved


def _describe(
    plan: Plan, registration: Registration, contours: dict[str, Contour], points: dict[str, list[Array]]
) -> dict[str, StructureReport]:
    """List every structure of the plan with what was done to it."""
    moved = "rigid" if registration.transform.field is None else "deform"
    entries = {}
    for structure in plan.structures:
        name, rule = structure.name, plan.rules[structure.name]
        entry = entries[name] = StructureReport(rule.role.value, "leave_out", notes=list(structure.notes))
        if shape := plan.shapes.get(name):
            entry.plan_volume_cc = round(shape.volume_cc, 3)
            entry.seen = round(seen_share(shape, registration.transform, registration.cbct.field_of_view), 3)
        elif structure.points and rule.role is not Role.EQUIPMENT:
            entry.seen = round(len(points.get(name, [])) / len(structure.points), 3)
        entry.partial = entry.seen is not None and entry.seen < _WHOLE
        if contour := contours.get(name):
            entry.volume_cc = round(contour.shown.volume_cc, 3)
        if contour or name in points:
            entry.rule = "refine" if contour and contour.correction else moved
            entry.exported_as = _mark_partial(name) if entry.partial and not rule.runs_past else name
        elif entry.seen is not None:
            entry.notes.append(
                "too thin to show on the CBCT's planes" if entry.seen > 0.1 else "outside the field of view"
            )
        elif rule.role is not Role.EQUIPMENT and not entry.notes:
            entry.notes.append("empty in the plan")
    return entries


def _mark_partial(name: str) -> str:
    """Add TG-263's tilde, which stands before the side: `Parotid~_L`."""
    if "~" in name:
        return name
    root, side = (name[:-2], name[-2:]) if name.endswith(("_L", "_R")) else (name, "")
    return f"{root[: _MAX_NAME - 1 - len(side)]}~{side}"
