"""Every change to the state of a plan, a case or an export, each with its audit event."""

import json
import logging
from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from couchside.report import Report
from couchside.settings import Settings
from db.models import (
    AuditEvent,
    Case,
    CaseState,
    Export,
    ExportState,
    Job,
    JobKind,
    Plan,
    PlanState,
    Series,
    StructureResult,
    now,
)

log = logging.getLogger(__name__)

SHADOW_REMARK = "nothing is sent in shadow mode"
HELD = frozenset({CaseState.WAITING_FOR_SCAN, CaseState.WAITING_FOR_PLAN})
_NEXT = {
    CaseState.WAITING_FOR_SCAN: {*HELD, CaseState.QUEUED, CaseState.FAILED},
    CaseState.WAITING_FOR_PLAN: {*HELD, CaseState.QUEUED, CaseState.FAILED},
    CaseState.QUEUED: {CaseState.RUNNING},
    CaseState.RUNNING: {CaseState.QUEUED, CaseState.PASSED, CaseState.NEEDS_REVIEW, CaseState.FAILED},
    CaseState.FAILED: {CaseState.WAITING_FOR_PLAN},
}


def move_case(session: Session, case: Case, state: CaseState, reasons: Sequence[str] = ()) -> None:
    """Change a locked case's state. Any case can be superseded; other moves follow `_NEXT`."""
    if (case.state, case.reasons) == (state, list(reasons)):
        return
    if state is not CaseState.SUPERSEDED and state not in _NEXT.get(case.state, ()):
        raise ValueError(f"a case cannot go from {case.state} to {state}")
    case.state, case.reasons = state, list(reasons)
    session.add(AuditEvent(event=f"case_{state}", case_id=case.id, detail={"reasons": case.reasons}))
    log.info("case %d: %s", case.id, state)


def open_case(session: Session, series: Series) -> Case:
    case = Case(series=series, slices=series.slices, state=CaseState.WAITING_FOR_SCAN, reasons=[])
    session.add(case)
    session.flush()
    return case


def queue_case(session: Session, case: Case, plan: Plan, historic: bool) -> None:
    case.plan, case.historic, case.matched_at = plan, historic, now()
    move_case(session, case, CaseState.QUEUED)
    session.add(Job(kind=JobKind.ADAPT, subject_id=case.id, background=historic))


def finish_case(session: Session, case: Case, report: Report, settings: Settings) -> None:
    """Record the report and the exports of a case whose files are set."""
    move_case(session, case, CaseState(report.status), report.reasons)
    case.report = json.loads(report.to_json())
    copied = ("role", "rule", "predicted_dice", "dice_lower_bound", "volume_cc", "flagged")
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
    done = {export.destination for export in case.exports}
    for name, destination in settings.routes(case.series.sender).items():
        if name in done or (case.state is CaseState.NEEDS_REVIEW and destination.flagged == "hold"):
            continue
        export = Export(case=case, destination=name, address=destination.address)
        session.add(export)
        session.flush()
        if destination.shadow:
            move_export(session, export, ExportState.SHADOW, SHADOW_REMARK)
        elif case.historic:
            why = "the scan was imported or pulled, and is not from the last hours; resend it to send it"
            move_export(session, export, ExportState.HELD, why)
        else:
            start_export(session, export)


def start_export(session: Session, export: Export) -> None:
    move_export(session, export, ExportState.PENDING)
    session.add(Job(kind=JobKind.EXPORT, subject_id=export.id))


def supersede_case(session: Session, case: Case, cause: str) -> None:
    """Withdraw a case. What was sent cannot be recalled, so that raises an alert."""
    move_case(session, case, CaseState.SUPERSEDED, [cause])
    exports = select(Export).filter_by(case_id=case.id).with_for_update(key_share=True)
    for export in session.scalars(exports.execution_options(populate_existing=True)):
        if export.delivered or export.state is ExportState.SENDING:
            alert = f"{cause} The earlier contours went to {export.address}: do not use them."
            session.add(AuditEvent(event="alert", case_id=case.id, detail={"cause": alert}))
            log.warning("case %d: superseded after it was sent", case.id)
        if export.state is not ExportState.SENT:
            move_export(session, export, ExportState.CANCELLED)


def move_export(session: Session, export: Export, state: ExportState, remark: str | None = None) -> None:
    export.state, export.remark = state, remark
    export.delivered |= state is ExportState.SENT
    detail = {"destination": export.address, "remark": remark}
    session.add(AuditEvent(event=f"export_{state}", case_id=export.case_id, detail=detail))
    log.info("case %d: export %s%s", export.case_id, state, f" ({remark})" if remark else "")


def move_plan(session: Session, plan: Plan, state: PlanState, reasons: Sequence[str] = ()) -> None:
    """Change a plan's state. One that becomes ready is prepared at once."""
    if (plan.state, plan.reasons) == (state, list(reasons)):
        return
    plan.state, plan.reasons = state, list(reasons)
    session.add(AuditEvent(event=f"plan_{state}", detail={"plan": plan.id, "reasons": plan.reasons}))
    if state is PlanState.READY:
        session.add(Job(kind=JobKind.PREPARE, subject_id=plan.id, background=True))
