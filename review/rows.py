"""Turn what the tables hold into the API's models."""

from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from db import attention, decisions, expected, queue, search, views
from db.choices import list_plans
from db.database import Database
from db.models import AuditEvent, Case, CaseState, Patient
from review.access import found
from review.schemas import CaseDetail, CaseRow, Event, PatientRow


def patient_row(patient: Patient) -> PatientRow:
    return PatientRow(id=patient.id, dicom_id=patient.dicom_id, name=patient.name)


def event_row(event: AuditEvent) -> Event:
    detail = dict(event.detail)
    actor = detail.pop("actor", None)
    return Event(id=event.id, at=event.at, event=event.event, case=event.case_id, actor=actor, detail=detail)


def _summary(case: Case, rank: int) -> dict[str, Any]:
    urgency = attention.URGENCIES[rank]
    return {
        "id": case.id,
        "revision": case.revision,
        "state": case.state,
        "delivery": queue.delivery(case),
        "urgency": urgency,
        "patient": patient_row(case.patient),
        "machine": case.machine,
        "scanned": case.series.scanned,
        "received": case.created_at,
        "lowest_bound": case.lowest_bound,
        "lowest_structure": case.lowest_structure,
        "reasons": queue.reasons(case),
        "remedies": attention.remedies(case),
        "stale_by": case.stale_by,
        "opened": bool(case.alerts) and case.alerts[-1].opened,
        "alerts": sum(max(alert.times, 1) for alert in case.alerts) if urgency in ("now", "soon") else 0,
    }


def case_rows(session: Session, ids: list[int]) -> list[CaseRow]:
    rows = {
        case.id: CaseRow(**_summary(case, rank)) for case, rank in session.execute(search.with_urgency(ids))
    }
    return [rows[key] for key in ids]


def _structures(case: Case) -> list[dict[str, Any]]:
    return [
        entry
        | {
            "name": name,
            "options": views.options(case, name),
            "kept": views.kept(case, name),
            "can_expect": expected.can_expect(entry),
        }
        for name, entry in (case.report["structures"] if case.report else {}).items()
    ]


def case_detail(database: Database, case_id: int) -> CaseDetail:
    with database.read() as session:
        if not database.sqlite:  # the revision must be that of everything shown with it
            session.connection(execution_options={"isolation_level": "REPEATABLE READ"})
        case = found(session, Case, case_id)
        rank = session.scalars(select(attention.urgency()).where(Case.id == case_id)).one()
        report, plan = case.report or {}, case.plan
        current = select(Case.id).where(Case.series_id == case.series_id, Case.state != CaseState.SUPERSEDED)
        events = select(AuditEvent).filter_by(case_id=case_id).order_by(AuditEvent.id)
        held = case.state is CaseState.WAITING_FOR_PLAN and case.patient.dicom_id
        detail = _summary(case, rank) | {
            "birth_date": case.series.header["identity"]["birth_date"],
            "plan": plan and plan.structure_set_id,
            "plan_label": plan and plan.structure_set.header["label"],
            "plans": list_plans(database, case.patient.dicom_id) if held else [],
            "view": case.result.view if case.result else "none",
            "view_parts": list(case.result.parts) if case.result else [],
            "structures": _structures(case),
            "registration": report.get("registration"),
            "seconds": report.get("seconds", {}),
            "notice": report.get("notice"),
            "verdicts": decisions.verdicts(case),
            "sent": decisions.has_left(case),
            "replaced_by": session.scalar(current) if case.state is CaseState.SUPERSEDED else None,
            "exports": case.exports,
            "decisions": case.decisions,
            "events": list(map(event_row, session.scalars(events))),
        }
        return CaseDetail.model_validate(detail, from_attributes=True)
