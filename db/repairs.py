"""A stored object that is damaged or missing is cured by sending it again."""

from collections.abc import Collection, Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from db.models import Case, CaseState, Instance, Patient, Plan, PlanState
from db.transitions import move_case, move_plan


def try_again(session: Session, plans: Sequence[Plan], cases: Sequence[Case]) -> None:
    """Have intake take up locked plans and cases that failed, once it looks at their patient."""
    for plan in plans:
        move_plan(session, plan, PlanState.WAITING_FOR_CT, ["it is being tried again"])
    for case in cases:
        case.plan = None
        move_case(session, case, CaseState.WAITING_FOR_PLAN, ["It is being tried again."])


def retry_what_lacked(session: Session, dicom_id: str, files: Collection[str]) -> None:
    """Try again what failed for want of one of these files, which are now sound."""

    def lacked(row: Plan | Case) -> bool:
        return any(file in reason for reason in row.reasons for file in files)

    own = Patient.dicom_id == dicom_id
    plans = select(Plan).join(Instance, Plan.structure_set).join(Patient)
    plans = plans.where(own, Plan.state == PlanState.UNUSABLE).with_for_update(key_share=True, of=Plan)
    cases = select(Case).join(Patient).where(own, Case.state == CaseState.FAILED)
    try_again(
        session,
        [*filter(lacked, session.scalars(plans))],
        [*filter(lacked, session.scalars(cases.with_for_update(key_share=True, of=Case)))],
    )
