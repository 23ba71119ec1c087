"""Everything in the database that a result depends on. It is kept only if these are its case's."""

from dataclasses import dataclass

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from couchside.dicom.objects import Header
from db import expected, jobs
from db.inputs import Stored, registrations, slice_objects
from db.models import Case, JobKind, Plan, Series


@dataclass(frozen=True)
class Inputs:
    plan_id: int
    sender: str
    slices: Stored
    registrations: Stored
    reasons: list[str]
    revision: int
    accepted: dict[str, expected.Accepted]


def _inputs(session: Session, plan: Plan, series: Series, slices: int, doubt: str | None) -> Inputs:
    sent = select(func.count()).where(Case.series_id == series.id, Case.exports.any())
    return Inputs(
        plan.id,
        series.sender,
        slice_objects(session, series, slices),
        registrations(session, Header.from_json(series.header)),
        [*plan.reasons, *filter(None, [doubt])],
        session.scalars(sent).one() + 1,
        expected.accepted_for(session, plan.structure_set_id),
    )


def of_case(session: Session, case: Case) -> Inputs:
    assert case.plan
    return _inputs(session, case.plan, case.series, case.slices, case.series.reason)


def of_job(session: Session, lease: jobs.Lease) -> Inputs | None:
    """Return the inputs of the job's case or, before there is one, those that it is expected to have."""
    if (job := jobs.held(session, lease)) is None:
        return None
    if job.kind is JobKind.ADAPT:
        return of_case(session, session.get_one(Case, job.subject_id))
    series = session.get_one(Series, job.subject_id)
    return _inputs(session, session.get_one(Plan, job.plan_id), series, series.slices, None)
