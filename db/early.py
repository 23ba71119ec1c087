"""Start on a CBCT during its settle time.

The job belongs to the series, so there is no case to show or to supersede. If the series is sealed
as expected, the job becomes its case's own, whether or not a worker has begun it.
"""

from collections.abc import Mapping

from sqlalchemy import Select, select
from sqlalchemy.orm import Session

from db.models import Job, JobKind, JobState, Plan, Series


def _open_jobs(*series_ids: int) -> Select[Job]:
    unfinished = Job.state.in_([JobState.DUE, JobState.RUNNING])
    query = select(Job).where(unfinished, Job.kind == JobKind.EARLY, Job.subject_id.in_(series_ids))
    return query.with_for_update()


def expect(session: Session, plans: Mapping[Series, Plan | None]) -> None:
    """Give each series a job for the plan that it is about to get, and end any other."""
    missing = {series.id: plan.id for series, plan in plans.items() if plan}
    for job in session.scalars(_open_jobs(*(series.id for series in plans))).all():
        if missing.get(job.subject_id) == job.plan_id:
            del missing[job.subject_id]
        else:
            job.state = JobState.DONE
    session.add_all(Job(kind=JobKind.EARLY, subject_id=key, plan_id=plan) for key, plan in missing.items())


def job_of(session: Session, series: Series) -> Job | None:
    return session.scalar(_open_jobs(series.id))
