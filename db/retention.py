"""Delete the patients whose course is long over, if `retention_days` is set."""

import logging
from contextlib import suppress
from datetime import UTC
from functools import partial
from typing import Any

from sqlalchemy import Select, delete, func, select
from sqlalchemy.orm import Session

from couchside.dicom.objects import Kind
from couchside.settings import Settings
from db.attention import OPEN_IDS
from db.database import Database
from db.deletion import Rows, delete_patient, finish_deletions
from db.installation import BusyError, alone, require_own_folder
from db.models import (
    AuditEvent,
    Case,
    Instance,
    Job,
    JobState,
    Patient,
    Plan,
    PlanState,
    Refusal,
    Series,
    SeriesRole,
    now,
)

log = logging.getLogger(__name__)

COURSE_DAYS = 90
"""Nothing tells us when a course ends, so a plan is kept this long at least."""
MOST_AT_ONCE = 10  # so that a wrong setting or clock is noticed before it has taken everyone
_DAY, _LULL_SECONDS = 86400, 1800


def _exists(session: Session, query: Select[Any]) -> bool:
    return session.scalar(query.limit(1)) is not None


def has_expired(session: Session, dicom_id: str, days: int) -> bool:
    rows = Rows(session.scalars(select(Patient).filter_by(dicom_id=dicom_id)))
    planning = (
        rows.plans,
        rows.instances.where(Instance.kind == Kind.TREATMENT_PLAN),
        rows.series.where(Series.role != SeriesRole.CBCT),
    )
    planned = any(_exists(session, query) for query in planning)
    since = now(-_DAY * max(days, COURSE_DAYS * planned))
    treated = select(Case.plan_id).where(Case.id.in_(rows.cases), Case.plan_id.is_not(None))
    last_scan = session.scalar(select(func.max(Case.created_at)).where(Case.id.in_(rows.cases)))
    unstarted = rows.plans.where(
        Plan.state != PlanState.SUPERSEDED, ~Plan.verification, Plan.id.not_in(treated)
    )
    if last_scan and _exists(session, treated):  # an earlier plan that no scan used was a draft
        unstarted = unstarted.where(Plan.structure_set.has(Instance.received_at > last_scan))
    reasons_to_keep = (
        unstarted,
        rows.instances.where(Instance.received_at > since),
        select(AuditEvent.id).where(AuditEvent.case_id.in_(rows.cases), AuditEvent.at > since),
        select(Job.id).where(Job.state.in_([JobState.DUE, JobState.RUNNING]), rows.jobs),
        rows.cases.where(Case.id.in_(OPEN_IDS)),
    )
    return not any(_exists(session, query) for query in reasons_to_keep)


def expired_patients(database: Database, days: int) -> list[str]:
    active = select(Case.patient_id).where((Case.created_at > now(-_DAY * days)) | Case.id.in_(OPEN_IDS))
    found: list[str] = []
    with database.read() as session:
        idle = select(Patient.dicom_id).where(Patient.id.not_in(active)).order_by(Patient.id)
        for dicom_id in dict.fromkeys(session.scalars(idle)):
            if len(found) < MOST_AT_ONCE and has_expired(session, dicom_id, days):
                found.append(dicom_id)
    return found


def _expire_refused(database: Database, days: int) -> None:
    """The refusal of a slice stays for as long as its series, which it marks as incomplete."""
    require_own_folder(database)
    with alone(database.files), database.write(slow=True) as session:
        since = now(-_DAY * days)
        session.execute(
            delete(Refusal).where(Refusal.at < since, Refusal.series_uid.not_in(select(Series.uid)))
        )
        kept = set(session.scalars(select(Refusal.file)))
        for path in database.files.root.glob("refused/*"):
            old = path.stat().st_mtime < since.replace(tzinfo=UTC).timestamp()
            if old and f"refused/{path.name}" not in kept:
                path.unlink()


def _in_a_lull(database: Database) -> bool:
    with database.read() as session:
        last = session.scalar(select(Instance.received_at).order_by(Instance.id.desc()).limit(1))
    return last is None or last < now(-_LULL_SECONDS)


def tidy(settings: Settings, database: Database) -> None:
    """Call this now and then. SQLite holds up other writers meanwhile, so there it waits for a lull."""
    if database.sqlite and not _in_a_lull(database):
        return
    with suppress(BusyError):
        if days := settings.retention_days:
            for dicom_id in expired_patients(database, days):
                still = partial(has_expired, dicom_id=dicom_id, days=days)
                if gone := delete_patient(database, dicom_id, "retention", "*", still):
                    log.info("retention deleted a patient with %d cases", len(gone.cases))
            _expire_refused(database, days)
        finish_deletions(database)
