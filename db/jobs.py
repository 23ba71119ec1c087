"""Leases. Whoever holds a job's current attempt number may finish it, and no one else."""

from dataclasses import dataclass
from typing import cast

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from db.models import (
    Case,
    CaseState,
    Export,
    ExportState,
    Job,
    JobKind,
    JobState,
    Plan,
    PlanState,
    Series,
    ViewState,
    clock,
)
from db.transitions import call_for_a_person, move_case, move_export, move_plan, raise_alert

MAX_FAILURES = 3
MAX_ATTEMPTS = 120
"""With outages, and any failure of an export, a job is tried for about two hours."""
_MAX_PAUSE_SECONDS = 60
Subject = Plan | Series | Case | Export
_SUBJECTS: dict[JobKind, type[Subject]] = {JobKind.PREPARE: Plan, JobKind.EXPORT: Export}
_AFTER_RESULT = (JobKind.VIEW, JobKind.COMPARE)
"""These add to a finished case, whatever its state, and never change that."""


@dataclass(frozen=True)
class Lease:
    job_id: int
    attempt: int
    kind: JobKind
    subject_id: int


def _subject(session: Session, job: Job) -> Subject:
    if job.kind is JobKind.EARLY:  # not locked, since intake locks a series before its job
        return session.get_one(Series, job.subject_id)
    row = session.get_one(_SUBJECTS.get(job.kind, Case), job.subject_id, with_for_update={"key_share": True})
    return cast(Subject, row)


def held(session: Session, lease: Lease, lock: bool = False) -> Job | None:
    """Return the job, unless it has ended or another attempt has it."""
    query = select(Job).filter_by(id=lease.job_id, attempt=lease.attempt, state=JobState.RUNNING)
    return session.scalar(query.with_for_update() if lock else query)


def claim(session: Session, job_id: int, lease_seconds: float) -> Lease | None:
    """Start a job, unless it is taken, done, not yet due or no longer wanted."""
    job = session.scalar(
        update(Job)
        .where(Job.id == job_id, Job.state == JobState.DUE, Job.due_at <= clock())
        .values(state=JobState.RUNNING, attempt=Job.attempt + 1, due_at=clock(lease_seconds))
        .returning(Job)
    )
    if job is None:
        return None
    match _subject(session, job):
        case Case() if job.kind in _AFTER_RESULT:
            pass
        case Case(state=CaseState.QUEUED) as case:
            move_case(session, case, CaseState.RUNNING)
        case Export(state=ExportState.PENDING) as export:
            move_export(session, export, ExportState.SENDING)
        case Plan(state=PlanState.READY) | Series():
            pass
        case _:
            job.state = JobState.DONE
            return None
    return Lease(job.id, job.attempt, job.kind, job.subject_id)


def renew(session: Session, lease: Lease, lease_seconds: float) -> None:
    if job := held(session, lease, lock=True):
        job.due_at = clock(lease_seconds)


def wanted(session: Session, lease: Lease) -> Subject | None:
    """Lock the job and its subject, and return that if a result is still wanted from this attempt."""
    if (job := held(session, lease, lock=True)) is None:
        return None
    subject = _subject(session, job)
    waits = subject.state in (PlanState.READY, CaseState.RUNNING, ExportState.SENDING)
    return subject if waits or job.kind in _AFTER_RESULT else None


def finish(session: Session, lease: Lease, work_seconds: float | None = None) -> Subject | None:
    """End the job, and return what `wanted` does."""
    subject = wanted(session, lease)
    if job := held(session, lease):
        job.state, job.ended_at, job.work_seconds = JobState.DONE, clock(), work_seconds
    return subject


def fail(
    session: Session, lease: Lease, cause: str, retry: bool, outage: bool = False, unsent: bool = False
) -> None:
    """End an attempt. With `retry` the job runs again after a pause, until its attempts are spent.

    An `outage` is the fault of a disk or a server, and not of the job. `unsent` says that an export
    is known not to have arrived.
    """
    if (subject := finish(session, lease)) is None:
        return
    job = session.get_one(Job, lease.job_id)
    job.failures += not outage and job.kind is not JobKind.EXPORT
    again = retry and job.failures < MAX_FAILURES and job.attempt < MAX_ATTEMPTS
    if again:
        job.state, job.due_at = JobState.DUE, clock(min(2 ** (job.attempt - 1), _MAX_PAUSE_SECONDS))
    elif retry:
        cause = f"{cause}; gave up after {job.attempt} attempts"
    match subject:
        case Case() if job.kind in _AFTER_RESULT:
            if not again:
                _give_up_on(session, subject, job.kind, cause)
        case Case():
            move_case(session, subject, CaseState.QUEUED if again else CaseState.FAILED, [cause])
            if outage and job.attempt - job.failures == 2:  # one may be no more than a restart
                raise_alert(session, f"It is held up, and will be tried again: {cause}.", subject.id)
        case Export():
            if not subject.failing:
                call_for_a_person(session, subject.case)
            subject.failing, subject.delivered = True, subject.delivered or not unsent
            move_export(session, subject, ExportState.PENDING if again else ExportState.FAILED, cause)
        case Plan() if not again:
            move_plan(session, subject, PlanState.UNUSABLE, [cause])


def _give_up_on(session: Session, case: Case, kind: JobKind, cause: str) -> None:
    assert case.result
    if kind is JobKind.VIEW:
        case.result.view = ViewState.FAILED
    what = (
        "Its view could not be made" if kind is JobKind.VIEW else "The contours that came back were not used"
    )
    raise_alert(session, f"{what}: {cause}.", case.id)


def expire(session: Session, job_id: int) -> None:
    """Take a job from a worker whose lease has ended. It has waited enough, and keeps its place in line."""
    ended = select(Job).where(Job.id == job_id, Job.state == JobState.RUNNING, Job.due_at <= clock())
    if job := session.scalar(ended.with_for_update(skip_locked=True)):
        fail(
            session,
            Lease(job.id, job.attempt, job.kind, job.subject_id),
            "its worker stopped answering",
            True,
        )
        job.due_at = job.queued_at
