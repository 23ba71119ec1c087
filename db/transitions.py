"""Every change to the state of a plan, a case or an export, each with its audit event."""

import json
import logging
from collections.abc import Sequence
from statistics import fmean

from sqlalchemy import select
from sqlalchemy.orm import Session

from couchside.report import Report
from couchside.settings import Settings
from db import early
from db.models import (
    Alert,
    AuditEvent,
    Case,
    CaseState,
    Export,
    ExportState,
    Job,
    JobKind,
    JobState,
    Plan,
    PlanState,
    Result,
    Series,
    StructureResult,
    now,
)

log = logging.getLogger(__name__)

SHADOW_REMARK = "nothing is sent in shadow mode"
HELD = frozenset({CaseState.WAITING_FOR_SCAN, CaseState.WAITING_FOR_PLAN})
RELEASED = frozenset({CaseState.APPROVED, CaseState.RELEASED_FOR_EDITING})
NEEDS_PERSON = frozenset({*HELD, CaseState.NEEDS_REVIEW, CaseState.FAILED})
_GRACE_SECONDS = 20  # what a held case lacks is often on its way
_NEXT = {
    CaseState.WAITING_FOR_SCAN: {*HELD, CaseState.QUEUED, CaseState.FAILED},
    CaseState.WAITING_FOR_PLAN: {*HELD, CaseState.QUEUED, CaseState.FAILED},
    CaseState.QUEUED: {CaseState.RUNNING},
    CaseState.RUNNING: {CaseState.QUEUED, CaseState.PASSED, CaseState.NEEDS_REVIEW, CaseState.FAILED},
    CaseState.FAILED: {CaseState.WAITING_FOR_PLAN},
    CaseState.NEEDS_REVIEW: {*RELEASED, CaseState.REJECTED},
    CaseState.PASSED: {CaseState.REJECTED},
    CaseState.APPROVED: {CaseState.REJECTED},
    CaseState.RELEASED_FOR_EDITING: {CaseState.REJECTED},
    CaseState.REJECTED: {*RELEASED},
}


def can_move(case: Case, state: CaseState) -> bool:
    return state is CaseState.SUPERSEDED or state in _NEXT.get(case.state, ())


def call_for_a_person(session: Session, case: Case) -> None:
    if not case.historic:
        session.add(Alert(case_id=case.id, due_at=now(_GRACE_SECONDS * (case.state in HELD))))


def raise_alert(session: Session, cause: str, case_id: int | None = None) -> None:
    """List something among the problems."""
    session.add(AuditEvent(event="alert", case_id=case_id, detail={"cause": cause}))


def move_case(session: Session, case: Case, state: CaseState, reasons: Sequence[str] = ()) -> None:
    """Change a locked case's state. Any case can be superseded; other moves follow `_NEXT`."""
    if (case.state, case.reasons) == (state, list(reasons)):
        return
    if not can_move(case, state):
        raise ValueError(f"a case cannot go from {case.state} to {state}")
    is_news = state is not case.state or not case.reasons or case.dismissed
    case.state, case.reasons, case.dismissed = state, list(reasons), False
    case.revision += 1
    if is_news and state in NEEDS_PERSON:
        call_for_a_person(session, case)
    session.add(AuditEvent(event=f"case_{state}", case_id=case.id, detail={"reasons": case.reasons}))
    log.info("%s", state, extra={"case": case.id})


def open_case(session: Session, series: Series) -> Case:
    case = Case(series=series, slices=series.slices, state=CaseState.WAITING_FOR_SCAN, reasons=[])
    case.patient_id, case.machine = series.patient_id, series.sender
    session.add(case)
    session.flush()
    return case


def mark_planless(session: Session, case: Case, planless: bool) -> None:
    """Move a case that has no plan yet to the quiet list, or back."""
    if case.planless and not planless:
        call_for_a_person(session, case)
    case.planless = planless


def queue_case(session: Session, case: Case, plan: Plan, historic: bool) -> None:
    case.plan, case.historic, case.matched_at = plan, historic, now()
    move_case(session, case, CaseState.QUEUED)
    job = early.job_of(session, case.series) or Job()
    job.kind, job.subject_id, job.background = JobKind.ADAPT, case.id, historic
    session.add(job)
    if job.state is JobState.RUNNING:
        move_case(session, case, CaseState.RUNNING)


def finish_case(session: Session, case: Case, report: Report, settings: Settings) -> None:
    """Record the report and the exports of a case whose files are set."""
    move_case(session, case, CaseState(report.status), report.reasons)
    case.result = Result(report=json.loads(report.to_json()))
    case.flagged, case.finished_at = bool(report.reasons), now()
    scored = [
        (entry.dice_lower_bound, name, entry.predicted_dice or 0)
        for name, entry in report.structures.items()
        if entry.role in ("organ", "target") and entry.dice_lower_bound is not None
    ]
    if scored:
        case.lowest_bound, case.lowest_structure, _ = min(scored)
        case.mean_dice = fmean(dice for *_, dice in scored)
    copied = ("role", "rule", "predicted_dice", "dice_lower_bound", "threshold", "volume_cc", "flagged")
    case.structures = [
        StructureResult(name=name, **{key: getattr(entry, key) for key in copied})
        for name, entry in report.structures.items()
    ]
    create_exports(session, case, settings)


def create_exports(session: Session, case: Case, settings: Settings) -> None:
    """Give a locked, finished case an export for each destination of its sender that lacks one.

    While the case needs review, a destination that holds flagged cases gets none. So call this
    again once it has left that state.
    """
    done = {export.destination for export in case.final_exports}
    for name, destination in settings.routes(case.series.sender).items():
        if name in done or (case.state is CaseState.NEEDS_REVIEW and destination.flagged == "hold"):
            continue
        export = Export(case=case, destination=name, address=destination.address, file=case.final_file)
        session.add(export)
        session.flush()
        if destination.shadow:
            move_export(session, export, ExportState.SHADOW, SHADOW_REMARK)
        elif case.historic:
            why = "the scan is an old one that was imported, pulled or restored; resend it to send it"
            move_export(session, export, ExportState.HELD, why)
        else:
            start_export(session, export)


def start_export(session: Session, export: Export) -> None:
    export.failing = False
    move_export(session, export, ExportState.PENDING)
    session.add(Job(kind=JobKind.EXPORT, subject_id=export.id, background=export.case.historic))


def supersede_case(session: Session, case: Case, cause: str) -> None:
    move_case(session, case, CaseState.SUPERSEDED, [cause])
    withdraw_exports(session, case, cause)


def lock_exports(session: Session, case: Case) -> list[Export]:
    exports = select(Export).filter_by(case_id=case.id).order_by(Export.id).with_for_update(key_share=True)
    return list(session.scalars(exports.execution_options(populate_existing=True)))


def may_have_left(export: Export) -> bool:
    return export.delivered or export.state is ExportState.SENDING


def withdraw_exports(session: Session, case: Case, cause: str | None) -> None:
    """Cancel a locked case's exports. What was sent cannot be recalled, so a cause raises an alert."""
    exports = lock_exports(session, case)
    if cause and (reached := sorted({export.address for export in exports if may_have_left(export)})):
        alert = f"{cause} The earlier contours went to {', '.join(reached)}: do not use them."
        raise_alert(session, alert, case.id)
        log.warning("%s after it was sent", case.state, extra={"case": case.id})
    for export in exports:
        export.delivered = may_have_left(export)
        if export.state not in (ExportState.SENT, ExportState.CANCELLED):
            move_export(session, export, ExportState.CANCELLED)


def move_export(session: Session, export: Export, state: ExportState, remark: str | None = None) -> None:
    export.state, export.remark = state, remark
    export.delivered |= state is ExportState.SENT
    export.failing &= state in (ExportState.PENDING, ExportState.SENDING, ExportState.FAILED)
    detail = {"destination": export.address, "remark": remark, "file": export.file}
    session.add(AuditEvent(event=f"export_{state}", case_id=export.case_id, detail=detail))
    why = f" ({remark})" if remark else ""
    log.info("export %s%s", state, why, extra={"case": export.case_id})


def move_plan(session: Session, plan: Plan, state: PlanState, reasons: Sequence[str] = ()) -> None:
    """Change a plan's state. One that becomes ready is prepared at once."""
    if (plan.state, plan.reasons) == (state, list(reasons)):
        return
    plan.state, plan.reasons = state, list(reasons)
    session.add(AuditEvent(event=f"plan_{state}", detail={"plan": plan.id, "reasons": plan.reasons}))
    if state is PlanState.READY:
        session.add(Job(kind=JobKind.PREPARE, subject_id=plan.id, background=True))
