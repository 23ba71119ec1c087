"""Run each method on a case, and compare what it would send with the truth."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from couchside.bundle import Models
from couchside.contours.propagate import Contour, cut_to_view
from couchside.contours.trace import trace
from couchside.evaluation.metrics import Metrics, compare
from couchside.geometry import Array, Grid
from couchside.pipeline import run_registered
from couchside.quality.published import slices_through
from couchside.registration.align import Registration
from couchside.report import StructureReport
from couchside.rules import Role
from couchside.training.samples import Sample

METHODS = {
    "Rigid": ("rigid", False),
    "Deformable": ("deformable", False),
    "Rig-RgDL": ("rigid", True),
    "Def-RgDL": ("deformable", True),
}
SERVED = "Def-RgDL"
PROPAGATED = "Deformable"
_MARGIN_MM = 20


@dataclass(frozen=True, eq=False)
class Sketch:
    """The slice on which a contour is most wrong. Loops are in the image's pixels."""

    image: Array
    found: list[Array]
    true: list[Array]


@dataclass(frozen=True, eq=False)
class Row:
    """One structure of one case, by one method."""

    case: str
    same_patient: bool
    organ: str
    method: str
    metrics: Metrics
    entry: StructureReport
    case_passed: bool
    baseline_dice: float | None = None
    """What the published predictor expects of a propagated contour."""
    baseline_slice: Tensor | None = field(default=None, repr=False)
    sketch: Sketch | None = field(default=None, repr=False)


def measure(title: str, sample: Sample, models: Models) -> list[Row]:
    """Return a row for each true contour that is in view, by each method."""
    view = sample.today.scan.field_of_view
    truths = {name: cut_to_view(shape.distance, view) for name, shape in sample.today.shapes.items()}
    rows = []
    for method, (kind, refine) in METHODS.items():
        registration = sample.registration.rigid if kind == "rigid" else sample.registration
        outcome = run_registered(sample.plan, registration, models, refine, {})
        for name, truth in truths.items():
            if truth is None:
                continue
            contour, organ = outcome.contours.get(name), sample.plan.rules[name].organ
            baseline = baseline_estimate(models, method, organ, contour, registration)
            rows.append(
                Row(
                    title,
                    sample.same_patient,
                    organ
                    or ("Targets" if sample.plan.rules[name].role is Role.TARGET else "Other structures"),
                    method,
                    compare(contour, truth, view),
                    outcome.report.structures[name],
                    outcome.report.status == "passed",
                    *baseline,
                    _sketch(contour, truth, sample) if method == SERVED else None,
                )
            )
    return rows


def baseline_estimate(
    models: Models, method: str, organ: str | None, contour: Contour | None, registration: Registration
) -> tuple[float | None, Tensor | None]:
    """Return the published predictor's mean over an organ's slices, and the middle one, where it applies."""
    network = models.baseline.network_for(organ) if models.baseline and method == PROPAGATED else None
    if not (models.baseline and network and organ and contour):
        return None, None
    slices = slices_through(contour, organ, registration, models.baseline.side)
    return float(network(slices).mean().clamp(0, 1)), slices[len(slices) // 2].half().cpu()


def _sketch(contour: Contour | None, truth: Contour, sample: Sample) -> Sketch:
    true = truth.shown.distance
    found = contour.shown.distance.on(true.grid, outside=1).data < 0 if contour else true.data > np.inf
    plane = int((found != (true.data < 0)).sum((1, 2)).argmax())
    room = np.array([*_MARGIN_MM / true.grid.spacing_mm[:2], 0])
    corners = true.grid.part([0, 0, plane] - room, [*true.grid.size[:2], 1] + 2 * room)
    low, high = corners.bounds
    low[2] = high[2] = corners.centre[2]
    grid = Grid.spanning(low, high, max((high - low).max() / 128, 0.5))

    def loops(one: Contour | None) -> list[Array]:
        drawn = trace(one.shown.distance.on(grid, outside=1).numpy(), grid) if one else []
        return [grid.to_index(loop)[:, :2] for loop in drawn]

    image = sample.today.scan.finest.hu.on(grid, outside=-1000).numpy()[0]
    return Sketch(image.astype(np.int16), loops(contour), loops(truth))
