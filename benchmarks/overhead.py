"""What the queue, the database and the broker cost a case, from the times that its jobs keep."""

from sqlalchemy import func, select

from db.database import Database
from db.models import Case, Instance, Job, JobKind


def overhead_seconds(database: Database, case_id: int) -> float:
    """Return the time until a case's first delivery is recorded, less that of computing and sending.

    It counts from the record of the last slice if the case started during its settle time, and
    otherwise from the seal. It is meant for a case that had the worker to itself.
    """
    with database.read() as session:
        case = session.get_one(Case, case_id)
        adapt = session.scalars(select(Job).filter_by(kind=JobKind.ADAPT, subject_id=case.id)).one()
        export = session.scalars(
            select(Job).filter_by(kind=JobKind.EXPORT, subject_id=case.exports[0].id)
        ).one()
        recorded = session.scalar(select(func.max(Instance.received_at)).filter_by(series_id=case.series_id))
    assert export.ended_at and export.work_seconds and adapt.work_seconds and recorded
    began = recorded if adapt.plan_id else adapt.queued_at
    return (export.ended_at - began).total_seconds() - adapt.work_seconds - export.work_seconds
