"""Which job is next. A worker asks when it is free, so nothing waits behind a less urgent message.

Each question is a few steps in one index, however many jobs wait.
"""

from typing import NamedTuple

from sqlalchemy import ColumnElement, exists, func, select
from sqlalchemy.orm import aliased

from db.database import Database
from db.heartbeats import Service
from db.models import Export, ExportState, Job, JobKind, JobState, clock


def _first(kind: JobKind, background: bool, *conditions: ColumnElement[bool]) -> ColumnElement[int]:
    due = select(Job.id).filter_by(state=JobState.DUE, kind=kind, background=background)
    return due.where(Job.due_at <= clock(), *conditions).order_by(Job.due_at).limit(1).scalar_subquery()


def _destination_is_free() -> ColumnElement[bool]:
    """One export at a time goes to each, so that a slow destination holds up no other."""
    other = aliased(Export)
    busy = select(other.destination).where(other.state == ExportState.SENDING)
    return ~exists().where(Export.id == Job.subject_id, Export.destination.in_(busy))


_NEXT = {
    Service.COMPUTE: func.coalesce(
        _first(JobKind.ADAPT, False),
        _first(JobKind.EARLY, False),
        _first(JobKind.VIEW, False),
        _first(JobKind.VIEW, True),
        _first(JobKind.PREPARE, True),
        _first(JobKind.COMPARE, True),
        _first(JobKind.ADAPT, True),
    ),
    Service.EXPORT: func.coalesce(
        _first(JobKind.EXPORT, False, _destination_is_free()),
        _first(JobKind.EXPORT, True, _destination_is_free()),
    ),
}
_EXPIRED = select(Job.id).where(Job.state == JobState.RUNNING, Job.due_at <= clock())
_SURVEY = select(_EXPIRED.exists(), *_NEXT.values())


class Survey(NamedTuple):
    wanted: list[Service]
    """The workers for which there is a job."""
    expired: list[int]
    """The jobs whose lease has ended."""


def next_job(database: Database, service: Service) -> int | None:
    with database.read() as session:
        return session.scalar(select(_NEXT[service]))


def survey(database: Database) -> Survey:
    with database.read() as session:
        any_expired, *firsts = session.execute(_SURVEY).one()
        return Survey(
            [service for service, first in zip(_NEXT, firsts, strict=True) if first],
            list(session.scalars(_EXPIRED)) if any_expired else [],
        )
