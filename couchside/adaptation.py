"""The whole job: DICOM in, and an RTSTRUCT with its report out."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from functools import cache, cached_property
from os import PathLike
from pathlib import Path
from typing import Literal

import numpy as np
from pydicom.uid import generate_uid

from couchside import pipeline
from couchside.bundle import Models, load_models
from couchside.contours.trace import trace_on
from couchside.dicom.folders import read_folder
from couchside.dicom.inputs import choose_set, match_reasons, plan_reasons, read_cbct, read_plan
from couchside.dicom.objects import Header, Kind, scan_time
from couchside.dicom.read_registration import couch_match
from couchside.dicom.series import Objects, Series, loaded
from couchside.dicom.write_registration import RegistrationWriter
from couchside.dicom.write_structures import write_structures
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
    adapter = Adapter(plan_dir, Options(registration, refine, method), device, models, rules)
    seconds: dict[str, float] = {}
    with timed(seconds, "read"):
        scanned = adapter.objects if Path(cbct_dir) == Path(plan_dir) else read_folder(Path(cbct_dir))
    return adapter(scanned, seconds)


class Adapter:
    """Adapts one scan after another to the plan in a folder, which is read and prepared once.

    Of several plans there, each scan gets the one that its own evidence points to.
    """

    def __init__(
        self,
        plan_dir: str | PathLike[str],
        options: Options,
        device: str | None = None,
        models: str | PathLike[str] | None = None,
        rules: str | PathLike[str] | None = None,
    ) -> None:
        self._plan_dir, self._options = Path(plan_dir), options
        self._rulebook, chosen = load_rulebook(Path(rules) if rules else None), choose_device(device)
        # A clinic's bundle can be trained again under the same name, so only the shipped one is kept.
        self._models = load_models(chosen, Path(models)) if models else _shipped_models(chosen)
        self._last: tuple[Header, list[Header], Plan] | None = None

    @cached_property
    def objects(self) -> Objects:
        """What the plan's folder holds."""
        return read_folder(self._plan_dir)

    def __call__(self, scanned: Objects, seconds: dict[str, float]) -> Adaptation:
        """Adapt the one CBCT among `scanned`, adding to the stage times."""
        with timed(seconds, "read"):
            cbct = read_cbct(scanned)
            today = cbct.headers[0]
            evidence = (each for each in scanned if each[1].kind in (Kind.TREATMENT_PLAN, Kind.REGISTRATION))
            objects = [*self.objects, *evidence]
        header, slices, plan = self._prepared(objects, today, seconds)
        matches = (loaded(source) for source, each in objects if each.kind is Kind.REGISTRATION)
        start = couch_match(matches, today, slices[0])
        reasons = plan_reasons(header, slices) + match_reasons(objects, today, slices[0])
        outcome = adapt_outcome(
            plan, slices, cbct, self._models, self._options, seconds, reasons, start=start
        )
        with timed(seconds, "write"):
            return write_outcome(plan, slices, cbct, outcome)

    def _prepared(
        self, objects: Objects, cbct: Header, seconds: dict[str, float]
    ) -> tuple[Header, list[Header], Plan]:
        if not self._last or self._last[0] is not choose_set(objects, cbct):
            with timed(seconds, "read"):
                source = read_plan(objects, cbct)
            plan_reasons(source.header, source.ct.headers)  # refuses a mismatched pair before the work
            ct, device = source.ct, self._models.device
            plan = prepare_plan(ct.volume, source.structures, device, seconds, self._rulebook)
            self._last = source.header, ct.headers, plan
        return self._last


def adapt_outcome(
    plan: Plan,
    plan_slices: Sequence[Header],
    cbct: Series,
    models: Models,
    options: Options,
    seconds: dict[str, float],
    reasons: Sequence[str],
    start: Array | None = None,
) -> pipeline.Outcome:
    """Adapt a prepared plan. `reasons` are those for review that the inputs have already given.

    `start` is a known CBCT-to-plan matrix.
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
    return outcome


def write_outcome(
    plan: Plan, plan_slices: Sequence[Header], cbct: Series, outcome: pipeline.Outcome, revision: int = 1
) -> Adaptation:
    """A `revision` above 1 shows in the label, to tell this set from one that was sent before."""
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
