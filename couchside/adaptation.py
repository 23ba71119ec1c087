"""The whole job: DICOM in, and an RTSTRUCT with its report out."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Literal

import numpy as np
from pydicom.uid import generate_uid

from couchside import pipeline
from couchside.bundle import Models, load_models
from couchside.contours.trace import trace_on
from couchside.dicom.inputs import PlanInput, match_reasons, plan_reasons, read_cbct, read_folder, read_plan
from couchside.dicom.objects import Header, Kind
from couchside.dicom.read_registration import couch_match
from couchside.dicom.series import Series, loaded
from couchside.dicom.write_registration import RegistrationWriter
from couchside.dicom.write_structures import scan_time, write_structures
from couchside.errors import RegistrationError
from couchside.geometry import Array
from couchside.plan import Plan, prepare_plan
from couchside.report import SCORE_NOTICE, Options, StructureReport, timed
from couchside.result import Adaptation
from couchside.tensors import choose_device

_warm_models = cache(load_models)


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

    `plan_dir` holds the planning CT and its structure set, and `cbct_dir` the CBCT; each is a folder
    or a zip. The device is the GPU if there is one.

    Raises a `CouchsideError` that names the cause if no contours can be
    made; doubtful contours are returned, with `report.status == "needs_review"`.
    """
    options = Options(registration, refine, method)
    models = _warm_models(choose_device(device))
    seconds: dict[str, float] = {}
    with timed(seconds, "read"):
        source, cbct, start, reasons = _read(Path(plan_dir), Path(cbct_dir))
    plan = prepare_plan(source.ct.volume, source.structures, models.device, seconds)
    slices = source.ct.headers
    return adapt_series(
        plan, slices[0], cbct, models, options, seconds, reasons, start=start, plan_slices=slices
    )


def _read(plan_dir: Path, cbct_dir: Path) -> tuple[PlanInput, Series, Array | None, list[str]]:
    """Return the plan, the CBCT, the couch match, and the reasons for review that the files give."""
    planned = read_folder(plan_dir)
    scanned = planned if cbct_dir == plan_dir else read_folder(cbct_dir)
    cbct = read_cbct(scanned)
    today = cbct.headers[0]
    objects = [*planned, *(p for p in scanned if p[1].kind in (Kind.TREATMENT_PLAN, Kind.REGISTRATION))]
    source = read_plan(objects, today)
    first = source.ct.headers[0]
    start = couch_match((loaded(s) for s, h in objects if h.kind is Kind.REGISTRATION), today, first)
    reasons = plan_reasons(source.header, source.ct.headers) + match_reasons(objects, today, first)
    return source, cbct, start, reasons


def adapt_series(
    plan: Plan,
    plan_slice: Header,
    cbct: Series,
    models: Models,
    options: Options,
    seconds: dict[str, float],
    reasons: Sequence[str],
    revision: int = 1,
    start: Array | None = None,
    plan_slices: Sequence[Header] = (),
) -> Adaptation:
    """Adapt a prepared plan. `reasons` are those for review that the inputs have already given.

    A `revision` above 1 shows in the label, to tell this set from one that was sent before. `start`
    is a known CBCT-to-plan matrix. `plan_slices` are all the planning CT's, for the REGs to list.
    """
    today = cbct.headers[0]
    if start is None and today.frame_uid == plan_slice.frame_uid:
        start = np.eye(4)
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
        structures, shapes = [], {}
        for planned in plan.structures:
            entry, contour = report.structures[planned.name], outcome.contours.get(planned.name)
            if entry.exported_as is not None:
                loops = []
                if contour:
                    shape = shapes[entry.exported_as] = contour.shown
                    loops = trace_on(shape.distance.numpy(), shape.distance.grid, cbct.volume.grid)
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
        label = " ".join(filter(None, [when[4:8], when[8:], status]))
        description = " ".join(
            ["Made by Couchside, which is research software.", SCORE_NOTICE, *report.reasons]
        )
        rtstruct = write_structures(structures, cbct, label, description)
    writer = RegistrationWriter(cbct, plan_slices or [plan_slice], label, generate_uid(None), datetime.now())
    return Adaptation(report, rtstruct, shapes, outcome.registration.transform, writer)


def _summary(entry: StructureReport) -> str:
    parts = [f"Rule: {entry.rule}"]
    if entry.predicted_dice is not None:
        parts.append(
            f"uncommissioned Dice estimate {entry.predicted_dice:.2f}, at least {entry.dice_lower_bound:.2f}"
        )
    if entry.partial:
        parts.append(f"partial, {entry.seen:.1%} seen")
    return "; ".join([*parts, *entry.reasons, *entry.notes])
