"""A patient's plans, and which of them a person chose or marked active.

A plan's number, for people, is that of its structure set's instance, which outlasts revisions of its CT.
"""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import func, select
from sqlalchemy.orm import Session, contains_eager

from couchside.errors import InputError
from db.actions import lock_case, note
from db.arrivals import wake
from db.database import Database
from db.models import CaseState, Choice, Instance, Patient, Plan, PlanState

ACTIVE = ""


def candidates(session: Session, dicom_id: str) -> dict[int, Plan]:
    """Return the plans, ready or not, that a CBCT with this patient ID could be for, by number."""
    query = select(Plan).join(Instance, Plan.structure_set).join(Patient).filter_by(dicom_id=dicom_id)
    query = query.where(Plan.state != PlanState.SUPERSEDED, ~Plan.verification).order_by(Instance.id)
    return {
        plan.structure_set_id: plan
        for plan in session.scalars(query.options(contains_eager(Plan.structure_set)))
    }


def choices(session: Session, dicom_id: str, plans: dict[int, Plan]) -> dict[str, Choice]:
    """Return the choices that stand, by subject. A new planning set clears the active mark."""
    query = select(Choice).join(Patient).filter_by(dicom_id=dicom_id).order_by(Choice.id)
    newest = {choice.subject: choice for choice in session.scalars(query)}
    return {
        subject: choice
        for subject, choice in newest.items()
        if choice.structure_set_id in plans and (subject != ACTIVE or max(plans) <= choice.seen)
    }


def list_plans(database: Database, patient_id: str) -> list[dict[str, Any]]:
    with database.read() as session:
        plans = candidates(session, patient_id)
        active = choices(session, patient_id, plans).get(ACTIVE)
        return [
            {
                "id": number,
                "label": plan.structure_set.header["label"],
                "patient_name": plan.structure_set.header["identity"]["name"],
                "received": f"{plan.structure_set.received_at:%Y-%m-%dT%H:%M:%S}Z",
                "ct_scanned": plan.series.scanned if plan.series else None,
                "state": str(plan.state),
                "active": active is not None and active.structure_set_id == number,
                "reasons": plan.reasons,
            }
            for number, plan in plans.items()
        ]


def _remember(session: Session, dicom_id: str, subjects: Sequence[str], plan_id: int | None) -> None:
    kin = [patient.id for patient in wake(session, dicom_id)]
    if not kin:
        raise InputError("there is no patient with that ID")
    if plan_id is not None and plan_id not in candidates(session, dicom_id):
        raise InputError(f"the patient has no plan {plan_id}")
    seen = session.scalar(select(func.max(Instance.id)).where(Instance.patient_id.in_(kin)))
    for subject in subjects:
        session.add(Choice(patient_id=kin[0], subject=subject, structure_set_id=plan_id, seen=seen))


def choose_plan(database: Database, case_id: int, plan_id: int, actor: str) -> None:
    """Give a held case its plan. Later scans that name the same treatment plan get it too."""
    with database.write() as session:
        case = lock_case(session, case_id, CaseState.WAITING_FOR_PLAN)
        series = case.series
        if not series.patient.dicom_id:
            raise InputError("the CBCT has no patient ID, so no plan can be matched to it")
        _remember(session, series.patient.dicom_id, [series.uid, *series.header["refers_to"]], plan_id)
        issuer = session.get_one(Instance, plan_id).header["identity"]["issuer"]
        if issuer and series.patient.issuer not in ("", issuer):
            raise InputError(f"plan {plan_id} is another patient's: its ID has another issuer")
        note(session, "plan_chosen", actor, case_id, plan=plan_id)


def mark_active(database: Database, patient_id: str, plan_id: int | None, actor: str) -> None:
    """Mark the plan for scans that bring no evidence of theirs, or with None clear the mark."""
    with database.write() as session:
        _remember(session, patient_id, [ACTIVE], plan_id)
        row = session.scalar(select(Patient.id).filter_by(dicom_id=patient_id))
        note(session, "plan_marked_active", actor, patient=row, plan=plan_id)
