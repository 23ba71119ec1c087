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
from couchside.report import Options, StructureReport, score_notice, timed
from couchside.result import Adaptation
from couchside.rulebook import load_rulebook
from couchside.tensors import choose_device

_shipped_models = cache(load_models)


def adapt(
    plan_dir: str | PathLike[str],
    cbct_dir: str | PathLike[str],
    *,
    registration: Literal["rigid", "deformable"] = "deformable",
    refine: bool = True,
    method: Literal["default", "published"] = "default",
    device: Literal["cpu", "cuda"] | None = None,
    models: str | PathLike[str] | None = None,
    rules: str | PathLike[str] | None = None,
) -> Adaptation:
    """Adapt a plan's contours to a CBCT. The shipped models stay loaded between calls.

    `plan_dir` holds the planning CT and its structure set, and `cbct_dir` the CBCT; each is a folder
    or a zip. The device is the GPU if there is one. `models` is a bundle's folder, and `rules` a
    clinic's file of rules.

    Raises a `CouchsideError` that names the cause if no contours can be made; doubtful contours are
    returned, with `report.status == "needs_review"`.
    """
    options = Options(registration, refine, method)
    rulebook = load_rulebook(Path(rules) if rules else None)
    # A clinic's bundle can be trained again under the same name, so only the shipped one is kept.
    chosen = choose_device(device)
    networks = load_models(chosen, Path(models)) if models else _shipped_models(chosen)
    seconds: dict[str, float] = {}
    with timed(seconds, "read"):
        source, cbct, start, reasons = _read(Path(plan_dir), Path(cbct_dir))
    plan = prepare_plan(source.ct.volume, source.structures, networks.device, seconds, rulebook)
    return adapt_series(plan, source.ct.headers, cbct, networks, options, seconds, reasons, start=start)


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
    plan_slices: Sequence[Header],
    cbct: Series,
    models: Models,
    options: Options,
    seconds: dict[str, float],
    reasons: Sequence[str],
    revision: int = 1,
    start: Array | None = None,
) -> Adaptation:
    """Adapt a prepared plan. `reasons` are those for review that the inputs have already given.

    A `revision` above 1 shows in the label, to tell this set from one that was sent before. `start`
    is a known CBCT-to-plan matrix.
    """
    today, planned = cbct.headers[0], plan_slices[0]
    if start is None and today.frame_uid == planned.frame_uid:
        start = np.eye(4)
    outcome = pipeline.run(plan, cbct.volume, models, options, seconds, start)
    report = outcome.report
    if not outcome.contours:
        raise RegistrationError(
            " ".join(["No structure of the plan is in the CBCT's field of view.", *report.reasons])
        )
    report.reasons[:0] = reasons
    if conflict := today.identity.conflict(planned.identity):
        report.reasons.insert(0, f"The CBCT and the plan differ in {conflict}.")
    with timed(seconds, "write"):
        return write_outcome(plan, plan_slices, cbct, outcome, revision)


def write_outcome(
    plan: Plan, plan_slices: Sequence[Header], cbct: Series, outcome: pipeline.Outcome, revision: int = 1
) -> Adaptation:
    report, structures = outcome.report, []
    for planned in plan.structures:
        entry, contour = report.structures[planned.name], outcome.contours.get(planned.name)
        if entry.exported_as is not None:
            distance = contour.shown.distance if contour else None
            loops = trace_on(distance.numpy(), distance.grid, cbct.volume.grid) if distance else []
            points, summary = outcome.points.get(planned.name, []), _summary(entry, report.commissioned)
            structures.append(
                replace(planned, name=entry.exported_as, loops=loops, points=points, description=summary)
            )
    when = scan_time(cbct.tags)
    status = "REVIEW" if report.reasons else f"AUTO{min(revision, 99)}" if revision > 1 else "AUTO"
    label = " ".join(filter(None, [when[4:8], when[8:], status]))
    notices = ["Made by Couchside, which is research software.", score_notice(report.commissioned)]
    rtstruct = write_structures(structures, cbct, label, " ".join([*notices, *report.reasons]))
    writer = RegistrationWriter(cbct, plan_slices, label, generate_uid(None), datetime.now())
    return Adaptation(report, rtstruct, outcome, writer)


def _summary(entry: StructureReport, commissioned: bool) -> str:
    parts = [f"Rule: {entry.rule}"]
    if entry.predicted_dice is not None:
        kind = "Dice estimate" if commissioned else "uncommissioned Dice estimate"
        parts.append(f"{kind} {entry.predicted_dice:.2f}, at least {entry.dice_lower_bound:.2f}")
    if entry.partial:
        parts.append(f"partial, {entry.seen:.1%} seen")
    return "; ".join([*parts, *entry.reasons, *entry.notes])
