"""Leases. Whoever holds a job's current attempt number may finish it, and no one else."""

from dataclasses import dataclass
from typing import cast

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from db.models import Case, CaseState, Export, ExportState, Job, JobKind, JobState, Plan, PlanState, now
from db.transitions import move_case, move_export, move_plan

MAX_ATTEMPTS = {JobKind.PREPARE: 3, JobKind.ADAPT: 3, JobKind.EXPORT: 120}
_MAX_BACKOFF_SECONDS = 60
Subject = Plan | Case | Export
_SUBJECTS: dict[JobKind, type[Subject]] = {JobKind.PREPARE: Plan, JobKind.ADAPT: Case, JobKind.EXPORT: Export}


@dataclass(frozen=True)
class Lease:
    job_id: int
    attempt: int
    kind: JobKind
    subject_id: int


def _lock_subject(session: Session, lease: Lease) -> Subject:
    row = session.get_one(_SUBJECTS[lease.kind], lease.subject_id, with_for_update={"key_share": True})
    return cast(Subject, row)


def _change(session: Session, lease: Lease, **values: object) -> bool:
    held = update(Job).filter_by(id=lease.job_id, attempt=lease.attempt, state=JobState.RUNNING)
    return session.scalar(held.values(**values).returning(Job.id)) is not None


def claim(session: Session, job_id: int, lease_seconds: float) -> Lease | None:
    """Start a job, unless it is taken, done, not yet due or no longer wanted."""
    job = session.scalar(
        update(Job)
        .where(Job.id == job_id, Job.state == JobState.DUE, Job.due_at <= now())
        .values(state=JobState.RUNNING, attempt=Job.attempt + 1, due_at=now(lease_seconds))
        .returning(Job)
    )
    if job is None:
        return None
    lease = Lease(job.id, job.attempt, job.kind, job.subject_id)
    match _lock_subject(session, lease):
        case Case(state=CaseState.QUEUED) as case:
            move_case(session, case, CaseState.RUNNING)
        case Export(state=ExportState.PENDING) as export:
            move_export(session, export, ExportState.SENDING)
        case Plan(state=PlanState.READY):
            pass
        case _:
            job.state = JobState.DONE
            return None
    return lease


def renew(session: Session, lease: Lease, lease_seconds: float) -> None:
    _change(session, lease, due_at=now(lease_seconds))


def finish(session: Session, lease: Lease) -> Subject | None:
    """End the job, and return its subject, locked, if the result is still wanted from this attempt."""
    if not _change(session, lease, state=JobState.DONE):
        return None
    subject = _lock_subject(session, lease)
    return subject if subject.state in (PlanState.READY, CaseState.RUNNING, ExportState.SENDING) else None


def fail(session: Session, lease: Lease, cause: str, retry: bool) -> None:
    """End an attempt. The job runs again after a pause, until its attempts are spent."""
    subject = finish(session, lease)
    again = retry and lease.attempt < MAX_ATTEMPTS[lease.kind]
    if retry and not again:
        cause = f"{cause}; gave up after {lease.attempt} attempts"
    if subject is not None and again:
        job = session.get_one(Job, lease.job_id)
        pause = min(2 ** (lease.attempt - 1), _MAX_BACKOFF_SECONDS)
        job.state, job.due_at, job.published_at = JobState.DUE, now(pause), None
    match subject:
        case Case():
            move_case(session, subject, CaseState.QUEUED if again else CaseState.FAILED, [cause])
        case Export():
            move_export(session, subject, ExportState.PENDING if again else ExportState.FAILED, cause)
        case Plan() if not again:
            move_plan(session, subject, PlanState.UNUSABLE, [cause])


def needing_attention(session: Session, republish_seconds: float) -> list[Job]:
    """Return the jobs whose lease has ended, or whose message was never sent or may be lost.

    Plans and historic scans are worked on one at a time and only while no other case is open, so
    that no patient waits behind a pile of them.
    """
    unfinished = select(Job).where(Job.state.in_([JobState.DUE, JobState.RUNNING])).order_by(Job.id)
    found, moment = [], now()
    open_jobs = list(session.scalars(unfinished))
    busy = any(job.kind is JobKind.ADAPT and not job.background for job in open_jobs)
    for job in open_jobs:
        running, held_back = job.state is JobState.RUNNING, busy and job.background
        unsent = job.published_at is None or job.published_at <= now(-republish_seconds)
        if job.due_at <= moment and (running or (unsent and not held_back)):
            found.append(job)
        busy |= job.background
    return found


def expire(session: Session, job_id: int) -> None:
    """Take a job from a worker whose lease has ended."""
    job = session.get_one(Job, job_id, with_for_update=True)
    if job.state is JobState.RUNNING and job.due_at <= now():
        fail(
            session,
            Lease(job.id, job.attempt, job.kind, job.subject_id),
            "its worker stopped answering",
            retry=True,
        )


def mark_published(session: Session, job: Job) -> None:
    session.execute(update(Job).filter_by(id=job.id, attempt=job.attempt).values(published_at=now()))
