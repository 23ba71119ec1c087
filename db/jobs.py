"""Leases. Whoever holds a job's current attempt number may finish it, and no one else."""

from dataclasses import dataclass
from typing import cast

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from db.models import (
    AuditEvent,
    Case,
    CaseState,
    Export,
    ExportState,
    Job,
    JobKind,
    JobState,
    Plan,
    PlanState,
    ViewState,
    now,
)
from db.transitions import call_for_a_person, move_case, move_export, move_plan

MAX_ATTEMPTS = dict.fromkeys(JobKind, 3) | {JobKind.EXPORT: 120}
_MAX_BACKOFF_SECONDS = 60
Subject = Plan | Case | Export
_SUBJECTS: dict[JobKind, type[Subject]] = {JobKind.PREPARE: Plan, JobKind.EXPORT: Export}
_AFTER_RESULT = (JobKind.VIEW, JobKind.COMPARE)
"""These add to a finished case, whatever its state, and never change that."""


@dataclass(frozen=True)
class Lease:
    job_id: int
    attempt: int
    kind: JobKind
    subject_id: int


def _lock_subject(session: Session, lease: Lease) -> Subject:
    row = session.get_one(
        _SUBJECTS.get(lease.kind, Case), lease.subject_id, with_for_update={"key_share": True}
    )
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
        case Case() if lease.kind in _AFTER_RESULT:
            pass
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
    wanted = subject.state in (PlanState.READY, CaseState.RUNNING, ExportState.SENDING)
    return subject if wanted or lease.kind in _AFTER_RESULT else None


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
        case Case() if lease.kind in _AFTER_RESULT:
            if not again:
                _give_up_on(session, subject, lease.kind, cause)
        case Case():
            move_case(session, subject, CaseState.QUEUED if again else CaseState.FAILED, [cause])
        case Export():
            if not subject.failing:
                call_for_a_person(session, subject.case)
            subject.failing = True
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
    session.add(AuditEvent(event="alert", case_id=case.id, detail={"cause": f"{what}: {cause}."}))


def _is_leaving(export: Job) -> bool:
    """Whether it is in its first attempt, which background work would slow by taking the cores."""
    return export.attempt == (1 if export.state is JobState.RUNNING else 0)


def needing_attention(session: Session, republish_seconds: float) -> list[Job]:
    """Return the jobs whose lease has ended, or whose message was never sent or may be lost.

    Plans, historic scans and views that no one waits for are worked on one at a time and only while
    no other case is open, so that no patient waits behind a pile of them. Other views too go
    one at a time, and give way to a live scan.
    """
    unfinished = select(Job).where(Job.state.in_([JobState.DUE, JobState.RUNNING])).order_by(Job.id)
    found, moment = [], now()
    open_jobs = list(session.scalars(unfinished))
    no_view = any(job.kind is JobKind.ADAPT and not job.background for job in open_jobs)
    busy = any(
        not job.background and (job.kind is not JobKind.EXPORT or _is_leaving(job)) for job in open_jobs
    )
    for job in open_jobs:
        running, held_back = job.state is JobState.RUNNING, busy and job.background
        if job.kind is JobKind.VIEW and not job.background:
            held_back, no_view = no_view, True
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
