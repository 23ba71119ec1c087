"""Every change to the state of a plan, a case or an export, each with its audit event."""

import json
import logging
from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from couchside.report import Report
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
)

log = logging.getLogger(__name__)

HELD = frozenset({CaseState.WAITING_FOR_SCAN, CaseState.WAITING_FOR_PLAN})
_NEXT = {
    CaseState.WAITING_FOR_SCAN: {*HELD, CaseState.QUEUED, CaseState.FAILED},
    CaseState.WAITING_FOR_PLAN: {*HELD, CaseState.QUEUED, CaseState.FAILED},
    CaseState.QUEUED: {CaseState.RUNNING},
    CaseState.RUNNING: {CaseState.QUEUED, CaseState.PASSED, CaseState.NEEDS_REVIEW, CaseState.FAILED},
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


def queue_case(session: Session, case: Case, plan: Plan) -> None:
    case.plan = plan
    move_case(session, case, CaseState.QUEUED)
    session.add(Job(kind=JobKind.ADAPT, subject_id=case.id))


def finish_case(session: Session, case: Case, report: Report, file: str, destination: str | None) -> None:
    """Record a result and, if it passed, its export."""
    move_case(session, case, CaseState(report.status), report.reasons)
    case.report, case.rtstruct_file = json.loads(report.to_json()), file
    copied = ("role", "rule", "predicted_dice", "dice_lower_bound", "volume_cc", "flagged")
    case.structures = [
        StructureResult(name=name, **{key: getattr(entry, key) for key in copied})
        for name, entry in report.structures.items()
    ]
    if case.state is CaseState.PASSED and destination:
        export = Export(case=case, destination=destination)
        session.add(export)
        session.flush()
        session.add(Job(kind=JobKind.EXPORT, subject_id=export.id))


def supersede_case(session: Session, case: Case, cause: str) -> None:
    """Withdraw a case. What was sent cannot be recalled, so that raises an alert."""
    move_case(session, case, CaseState.SUPERSEDED, [cause])
    exports = select(Export).filter_by(case_id=case.id).with_for_update(key_share=True)
    for export in session.scalars(exports.execution_options(populate_existing=True)):
        if export.state in (ExportState.SENDING, ExportState.SENT):
            cause = f"{cause} The earlier contours went to {export.destination}: do not use them."
            session.add(AuditEvent(event="alert", case_id=case.id, detail={"cause": cause}))
            log.warning("case %d: superseded after it was sent", case.id)
        if export.state is not ExportState.SENT:
            move_export(session, export, ExportState.CANCELLED)


def move_export(session: Session, export: Export, state: ExportState, remark: str | None = None) -> None:
    export.state, export.remark = state, remark
    detail = {"destination": export.destination, "remark": remark}
    session.add(AuditEvent(event=f"export_{state}", case_id=export.case_id, detail=detail))
    log.info("case %d: export %s%s", export.case_id, state, f" ({remark})" if remark else "")


def move_plan(session: Session, plan: Plan, state: PlanState, reasons: Sequence[str] = ()) -> None:
    """Change a plan's state. One that becomes ready is prepared at once."""
    if (plan.state, plan.reasons) == (state, list(reasons)):
        return
    plan.state, plan.reasons = state, list(reasons)
    session.add(AuditEvent(event=f"plan_{state}", detail={"plan": plan.id, "reasons": plan.reasons}))
    if state is PlanState.READY:
        session.add(Job(kind=JobKind.PREPARE, subject_id=plan.id))
