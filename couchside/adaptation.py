"""The whole job: DICOM in, and an RTSTRUCT with its report out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Literal

import numpy as np

from couchside import pipeline
from couchside.bundle import Models, load_models
from couchside.contours.trace import trace
from couchside.dicom.inputs import plan_reasons, read_cbct, read_folder, read_plan
from couchside.dicom.objects import Header
from couchside.dicom.series import Series
from couchside.dicom.write_structures import scan_time, write_structures
from couchside.errors import RegistrationError
from couchside.plan import Plan, prepare_plan
from couchside.report import SCORE_NOTICE, Options, Report, StructureReport, timed
from couchside.tensors import choose_device

_warm_models = cache(load_models)


@dataclass(frozen=True)
class Adaptation:
    report: Report
    rtstruct: bytes
    """A whole DICOM file."""

    def save(self, folder: str | PathLike[str]) -> None:
        """Write `RS.dcm` and `report.json`."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, "RS.dcm").write_bytes(self.rtstruct)
        Path(folder, "report.json").write_text(self.report.to_json(), "utf-8")


def adapt(
    plan_dir: str | PathLike[str],
    cbct_dir: str | PathLike[str],
    *,
    registration: Literal["rigid", "deformable"] = "deformable",
    refine: bool = True,
    method: Literal["default", "published"] = "default",
    device: Literal["cpu", "cuda"] | None = None,
) -> Adaptation:
    """Adapt a plan's contours to a CBCT. The models stay loaded between calls.

    `plan_dir` holds the planning CT and its structure set, and `cbct_dir` one CT series. The device
    is the GPU if there is one. Raises a `CouchsideError` that names the cause if no contours can be
    made; doubtful contours are returned, with `report.status == "needs_review"`.
    """
    options = Options(registration, refine, method)
    models = _warm_models(choose_device(device))
    seconds: dict[str, float] = {}
    with timed(seconds, "read"):
        source = read_plan(read_folder(Path(plan_dir)))
        cbct = read_cbct(read_folder(Path(cbct_dir)))
    reasons = plan_reasons(source.header, source.ct.headers)
    plan = prepare_plan(source.ct.volume, source.structures, models.device, seconds)
    return adapt_series(plan, source.ct.headers[0], cbct, models, options, seconds, reasons)


def adapt_series(
    plan: Plan,
    plan_slice: Header,
    cbct: Series,
    models: Models,
    options: Options,
    seconds: dict[str, float],
    reasons: Sequence[str],
    revision: int = 1,
) -> Adaptation:
    """Adapt a prepared plan. `reasons` are those for review that the inputs have already given.

    A `revision` above 1 shows in the label, to tell this set from one that was sent before.
    """
    today = cbct.headers[0]
    start = np.eye(4) if today.frame_uid == plan_slice.frame_uid else None
    outcome = pipeline.run(plan, cbct.volume, models, options, seconds, start)
    report = outcome.report
    if not outcome.contours:
        raise RegistrationError(
            " ".join(["No structure of the plan is in the CBCT's field of view.", *report.reasons])
        )
    report.reasons[:0] = reasons
    if conflict := today.identity.conflict(plan_slice.identity):
        report.reasons.insert(0, f"The CBCT and the plan differ in {conflict}.")

    with timed(seconds, "write"):
        structures = []
        for planned in plan.structures:
            entry, contour = report.structures[planned.name], outcome.contours.get(planned.name)
            if entry.exported_as is not None:
                loops = trace(contour.shown.distance.numpy(), contour.shown.distance.grid) if contour else []
                points = outcome.points.get(planned.name, [])
                structures.append(
                    replace(
                        planned,
                        name=entry.exported_as,
                        loops=loops,
                        points=points,
                        description=_summary(entry),
                    )
                )
        when = scan_time(cbct.tags)
        status = "REVIEW" if report.reasons else f"AUTO{min(revision, 99)}" if revision > 1 else "AUTO"
        label = f"{when[4:8]} {when[8:]} {status}"
        description = " ".join(
            ["Made by Couchside, which is research software.", SCORE_NOTICE, *report.reasons]
        )
        rtstruct = write_structures(structures, cbct, " ".join(label.split()), description)
    return Adaptation(report, rtstruct)


def _summary(entry: StructureReport) -> str:
    parts = [f"Rule: {entry.rule}"]
    if entry.predicted_dice is not None:
        parts.append(
            f"uncommissioned Dice estimate {entry.predicted_dice:.2f}, at least {entry.dice_lower_bound:.2f}"
        )
    if entry.partial:
        parts.append(f"partial, {entry.seen:.1%} seen")
    return "; ".join([*parts, *entry.reasons, *entry.notes])
