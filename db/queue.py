"""What an operator should see: the cases, and everything else that waits or went wrong."""

from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session, joinedload, selectinload

from couchside.errors import InputError
from db.database import Database
from db.models import (
    AuditEvent,
    Case,
    CaseState,
    ExportState,
    Instance,
    Patient,
    Plan,
    PlanState,
    Series,
    SeriesRole,
    SeriesState,
    now,
)

_RECENT_SECONDS = 7 * 24 * 3600


def _describe(case: Case) -> dict[str, Any]:
    scored = [
        s.dice_lower_bound
        for s in case.structures
        if s.role in ("organ", "target") and s.dice_lower_bound is not None
    ]
    remarks = [f"Export to {e.destination} {e.state}: {e.remark}" for e in case.exports if e.remark]
    if case.state is CaseState.PASSED and not case.exports:
        remarks.append("Not sent: no destination is set.")
    return {
        "id": case.id,
        "received": f"{case.created_at:%Y-%m-%dT%H:%M:%S}Z",
        "patient_id": case.series.patient.dicom_id,
        "sender": case.series.sender,
        "state": str(case.state),
        "export": str(case.exports[-1].state) if case.exports else None,
        "lowest_bound": min(scored, default=None),
        "reasons": case.reasons + remarks,
        "rtstruct": case.rtstruct_file,
    }


def show_case(database: Database, case_id: int) -> dict[str, Any]:
    with database.read() as session:
        if (case := session.get(Case, case_id)) is None:
            raise InputError(f"there is no case {case_id}")
        return _describe(case) | {"report": case.report}


def list_cases(database: Database, limit: int) -> list[dict[str, Any]]:
    """Return the newest cases that need a person or are under way, then the newest finished ones."""
    query = select(Case).order_by(Case.id.desc()).limit(limit)
    query = query.options(
        joinedload(Case.series).joinedload(Series.patient),
        selectinload(Case.structures),
        selectinload(Case.exports),
    )
    undelivered = Case.exports.any(state=ExportState.PENDING) | Case.exports.any(state=ExportState.FAILED)
    finished = Case.state.in_([CaseState.PASSED, CaseState.SUPERSEDED]) & ~undelivered
    with database.read() as session:
        return [
            _describe(case) for part in (~finished, finished) for case in session.scalars(query.where(part))
        ]


def list_problems(database: Database, limit: int) -> list[dict[str, Any]]:
    """Return alerts and refusals of the last week, and the plans and CTs that cannot be used yet."""
    with database.read() as session:
        found = [*_events(session, limit), *_plans(session, limit), *_unclaimed_series(session, limit)]
    return [dict(zip(("kind", "about", "reason"), problem, strict=True)) for problem in found]


def _events(session: Session, limit: int) -> list[tuple[str, str, str]]:
    recent = (
        select(AuditEvent)
        .where(AuditEvent.at > now(-_RECENT_SECONDS))
        .order_by(AuditEvent.id.desc())
        .limit(limit)
    )
    return [
        (
            kind,
            f"case {event.case_id}" if event.case_id else f"sender {event.detail['sender']}",
            event.detail["cause"],
        )
        for kind in ("alert", "refused")
        for event in session.scalars(recent.where(AuditEvent.event == kind))
    ]


def _plans(session: Session, limit: int) -> list[tuple[str, str, str]]:
    query = select(Plan, Patient.dicom_id).join(Instance, Plan.structure_set).join(Patient)
    query = query.where(Plan.state.in_([PlanState.WAITING_FOR_CT, PlanState.UNUSABLE]))
    return [
        ("plan", f"patient {dicom_id}", "; ".join(plan.reasons))
        for plan, dicom_id in session.execute(query.order_by(Plan.id.desc()).limit(limit))
    ]


def _unclaimed_series(session: Session, limit: int) -> list[tuple[str, str, str]]:
    query = select(Series).where(Series.role == SeriesRole.UNKNOWN, Series.state != SeriesState.RECEIVING)
    why = "No structure set refers to this CT, and nothing marks it as a CBCT (see cbct_senders)."
    return [
        (
            "ct",
            f"patient {series.patient.dicom_id}",
            f"{why} Also, {series.reason}." if series.reason else why,
        )
        for series in session.scalars(query.order_by(Series.id.desc()).limit(limit))
    ]
