"""What an operator should see: the cases, and everything else that waits or went wrong."""

from typing import Any, NamedTuple

from sqlalchemy import func, select, union_all
from sqlalchemy.orm import Session, joinedload

from couchside.errors import InputError
from db.database import Database
from db.models import (
    AuditEvent,
    Case,
    CaseState,
    Export,
    ExportState,
    Instance,
    Patient,
    Plan,
    PlanState,
    Refusal,
    Series,
    SeriesRole,
    SeriesState,
    now,
)
from db.transitions import RELEASED

_RECENT_SECONDS = 7 * 24 * 3600
_FINISHED = {CaseState.PASSED, *RELEASED, CaseState.REJECTED, CaseState.SUPERSEDED}
_UNDELIVERED = [ExportState.FAILED, ExportState.HELD, ExportState.PENDING, ExportState.SENDING]
_WORST_FIRST: list[str] = [*_UNDELIVERED, ExportState.SENT, ExportState.SHADOW, ExportState.CANCELLED]


class Problem(NamedTuple):
    kind: str
    about: str
    reason: str
    case: int | None = None
    series: int | None = None


def delivery(case: Case) -> str | None:
    """Return the worst state of the final set's exports."""
    return min((str(export.state) for export in case.final_exports), key=_WORST_FIRST.index, default=None)


def reasons(case: Case) -> list[str]:
    remarks = [f"Export to {e.address} {e.state}: {e.remark}" for e in case.final_exports if e.remark]
    if case.state in (CaseState.PASSED, *RELEASED) and not case.final_exports:
        remarks.append("Not sent: no destination is set for its sender.")
    return case.reasons + remarks


def _describe(case: Case) -> dict[str, Any]:
    return {
        "id": case.id,
        "received": f"{case.created_at:%Y-%m-%dT%H:%M:%S}Z",
        "patient_id": case.series.patient.dicom_id,
        "sender": case.series.sender,
        "series": case.series_id,
        "scanned": case.series.scanned,
        "plan": case.plan.structure_set_id if case.plan else None,
        "state": str(case.state),
        "export": delivery(case),
        "exports": {export.destination: str(export.state) for export in case.final_exports},
        "lowest_bound": case.lowest_bound,
        "reasons": reasons(case),
        "rtstruct": case.final_file,
    }


def show_case(database: Database, case_id: int) -> dict[str, Any]:
    with database.read() as session:
        if (case := session.get(Case, case_id)) is None:
            raise InputError(f"there is no case {case_id}")
        return _describe(case) | {"report": case.report}


def list_cases(database: Database, limit: int) -> list[dict[str, Any]]:
    """Return the newest cases that need a person or are under way, then the newest finished ones."""
    unfinished = union_all(  # each half has an index, so finished cases cost nothing
        select(Case.id).where(Case.state.in_([state for state in CaseState if state not in _FINISHED])),
        select(Export.case_id).where(Export.state.in_(_UNDELIVERED)),
    )
    newest = select(Case.id).order_by(Case.id.desc()).limit(limit)
    parts = newest.where(Case.id.in_(unfinished)), newest.where(Case.id.not_in(unfinished))
    query = select(Case).options(
        joinedload(Case.series).joinedload(Series.patient), joinedload(Case.plan), joinedload(Case.exports)
    )
    with database.read() as session:
        return [
            _describe(case)
            for part in parts
            for case in session.scalars(query.where(Case.id.in_(part)).order_by(Case.id.desc())).unique()
        ]


def list_problems(database: Database, limit: int) -> list[dict[str, Any]]:
    """Return alerts and refusals of the last week, and the plans and CTs that cannot be used yet."""
    with database.read() as session:
        parts = (_alerts, _refusals, _plans, _incomplete, _series)
        return [problem._asdict() for part in parts for problem in part(session, limit)]


def _alerts(session: Session, limit: int) -> list[Problem]:
    recent = select(AuditEvent).where(AuditEvent.event == "alert", AuditEvent.at > now(-_RECENT_SECONDS))
    return [
        Problem(
            "alert",
            f"case {event.case_id}" if event.case_id else "intake",
            event.detail["cause"],
            event.case_id,
        )
        for event in session.scalars(recent.order_by(AuditEvent.id.desc()).limit(limit))
    ]


def _refusals(session: Session, limit: int) -> list[Problem]:
    query = select(Refusal.sender, Refusal.cause, func.sum(Refusal.times)).group_by(
        Refusal.sender, Refusal.cause
    )
    query = query.where(Refusal.at > now(-_RECENT_SECONDS)).order_by(func.max(Refusal.at).desc())
    return [
        Problem("refused", f"sender {sender}", cause if times == 1 else f"{cause} ({times} times)")
        for sender, cause, times in session.execute(query.limit(limit))
    ]


def _plans(session: Session, limit: int) -> list[Problem]:
    query = select(Plan, Patient.dicom_id).join(Instance, Plan.structure_set).join(Patient)
    query = query.where(Plan.state.in_([PlanState.WAITING_FOR_CT, PlanState.UNUSABLE]), ~Plan.verification)
    return [
        Problem("plan", f"patient {dicom_id}", "; ".join(plan.reasons))
        for plan, dicom_id in session.execute(query.order_by(Plan.id.desc()).limit(limit))
    ]


def _incomplete(session: Session, limit: int) -> list[Problem]:
    query = select(Series).filter_by(role=SeriesRole.PLANNING, state=SeriesState.INCOMPLETE)
    return [
        Problem(
            "ct",
            f"patient {series.patient.dicom_id}",
            f"The planning CT is incomplete: {series.reason}.",
            series=series.id,
        )
        for series in session.scalars(query.order_by(Series.id.desc()).limit(limit))
    ]


def _series(session: Session, limit: int) -> list[Problem]:
    query = select(Series).where(Series.role == SeriesRole.UNKNOWN, Series.state != SeriesState.RECEIVING)
    why = "No structure set refers to this CT, and nothing marks it as a CBCT (see cbct_senders)."
    return [
        Problem(
            "ct",
            f"patient {series.patient.dicom_id}",
            f"{why} Also, {series.reason}." if series.reason else why,
        )
        for series in session.scalars(query.order_by(Series.id.desc()).limit(limit))
    ]
