"""Delete a patient: every row, file and refused object, and what the audit trail says of them.

A patient's folder goes before the rows are committed. So after a crash they are still listed, and
deleting them again does the rest. Notes in `deleted/` tell `finish_deletions` what is left after the
commit: refused objects, the database's free space, and a day's watch on the folder, in case a worker
that was cut off still writes there.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sqlalchemy import ColumnElement, delete, or_, select, update
from sqlalchemy.orm import Session

from couchside.errors import InputError
from db import models as m
from db import unrecorded
from db.actions import note
from db.database import Database
from db.files import FileStore, patient_folder, sync
from db.installation import BusyError, alone, require_own_folder
from db.scrub import scrub

EVENT = "patient_deleted"
"""The triggers let a row of the trail, or a decision, go only if the newest such event lists it."""
_NOTES, _UNSCRUBBED = "deleted", "unscrubbed"
_WATCH_SECONDS = 86400


@dataclass(frozen=True)
class Holdings:
    """All that is stored under one patient ID."""

    patients: Sequence[m.Patient]
    cases: Sequence[int]
    objects: int
    refused: Sequence[unrecorded.Loose]


class Rows:
    """Queries for the numbers of some patients' rows."""

    def __init__(self, patients: Iterable[m.Patient]) -> None:
        self.patients = [patient.id for patient in patients]
        self.series, self.instances, self.cases = (
            select(table.id).where(table.patient_id.in_(self.patients))
            for table in (m.Series, m.Instance, m.Case)
        )
        self.plans = select(m.Plan.id).where(m.Plan.structure_set_id.in_(self.instances))
        self.exports = select(m.Export.id).where(m.Export.case_id.in_(self.cases))

    @property
    def jobs(self) -> ColumnElement[bool]:
        others = {m.JobKind.PREPARE: self.plans, m.JobKind.EXPORT: self.exports, m.JobKind.EARLY: self.series}
        return or_(*((m.Job.kind == k) & m.Job.subject_id.in_(others.get(k, self.cases)) for k in m.JobKind))

    def events(self, session: Session) -> list[int]:
        event, detail = m.AuditEvent, m.AuditEvent.detail
        subjects = (
            ([f"plan_{state}" for state in m.PlanState], "plan", self.plans),
            (["plan_marked_active"], "patient", self.patients),
            (["series_accepted"], "series", self.series),
        )
        parts: list[ColumnElement[bool]] = [event.case_id.in_(self.cases)]
        parts += [event.event.in_(names) & detail[key].as_integer().in_(ids) for names, key, ids in subjects]
        return sorted({key for part in parts for key in session.scalars(select(event.id).where(part))})


def _choose(kin: Sequence[m.Patient], issuer: str | None) -> list[m.Patient]:
    """Objects that name no issuer belong with the only one that others name, as they do for intake."""
    named = sorted(patient.issuer for patient in kin if patient.issuer)
    if issuer is None and len(named) > 1:
        raise InputError(f"several issuers use that ID ({', '.join(named)}): give --issuer or --all-issuers")
    if issuer in (None, "*") or named == [issuer]:
        return list(kin)
    if issuer in named and len(named) < len(kin):
        raise InputError("some objects with that ID name no issuer, and may be anyone's: give --all-issuers")
    return [patient for patient in kin if patient.issuer == issuer]


def find(session: Session, files: FileStore, dicom_id: str, issuer: str | None = None) -> Holdings:
    """`issuer` is needed where several use the ID, and `*` means all of them."""
    kin = session.scalars(select(m.Patient).filter_by(dicom_id=dicom_id).order_by(m.Patient.id)).all()
    patients = _choose(kin, issuer)
    rows, everyone = Rows(patients), issuer in (None, "*")
    uids = session.scalars(select(m.Instance.series_uid).where(m.Instance.id.in_(rows.instances))).all()
    clues = {*uids, *[dicom_id] * (len(patients) == len(kin))}

    def is_theirs(each: unrecorded.Loose) -> bool:
        if not each.patient_id:
            return each.mentions(clues)
        return each.patient_id == dicom_id and (everyone or each.issuer in ("", issuer))

    refused = list(filter(is_theirs, unrecorded.refused(files)))
    return Holdings(patients, session.scalars(rows.cases.order_by(m.Case.id)).all(), len(uids), refused)


def _delete_jobs(session: Session, rows: Rows) -> None:
    """A job that ends meanwhile can start another, hence the loop."""
    running = (m.Job.state == m.JobState.RUNNING) & (m.Job.due_at > m.clock())
    while were_running := session.scalars(delete(m.Job).where(rows.jobs).returning(running)).all():
        if any(were_running):
            raise BusyError("a job of this patient is running")


def _delete_rows(session: Session, found: Holdings, actor: str) -> None:
    rows = Rows(found.patients)

    def remove(table: Any, *where: ColumnElement[bool]) -> None:
        session.execute(delete(table).where(*where).execution_options(synchronize_session=False))

    _delete_jobs(session, rows)
    session.execute(rows.cases.with_for_update())  # so that no event is added to them
    events = rows.events(session)
    decisions = session.scalars(select(m.Decision.id).where(m.Decision.case_id.in_(rows.cases))).all()
    note(session, EVENT, actor, cases=found.cases, audit_events=events, decisions=decisions)
    session.flush()
    remove(m.AuditEvent, m.AuditEvent.id.in_(events))
    for table in (m.Decision, m.ExpectedChange, m.Alert, m.Export, m.StructureResult, m.Result):
        remove(table, table.case_id.in_(rows.cases))

    uids = set(session.scalars(select(m.Instance.series_uid).where(m.Instance.id.in_(rows.instances))))
    uids |= {each.series_uid for each in found.refused}
    # A scan that was first sent under the wrong ID has the same UID under the right one.
    shared = select(m.Series.uid).where(m.Series.uid.in_(uids), m.Series.id.not_in(rows.series))
    uids -= {"", *session.scalars(shared)}
    remove(m.Fetch, m.Fetch.series_uid.in_(uids))
    remove(m.Refusal, m.Refusal.series_uid.in_(uids))
    for each in found.refused:
        name = f"refused/{each.path.name}"
        if each.series_uid in ("", *uids):
            remove(m.Refusal, m.Refusal.file == name)
        session.execute(update(m.Refusal).filter_by(file=name).values(file=None))

    remove(m.Choice, m.Choice.structure_set_id.in_(rows.instances))
    if found.patients:  # choices are kept under the first patient with an ID, whatever their issuer
        kin = select(m.Patient.id).filter_by(dicom_id=found.patients[0].dicom_id)
        theirs = m.Choice.patient_id.in_(rows.patients)
        if heir := session.scalar(kin.where(m.Patient.id.not_in(rows.patients))):
            session.execute(update(m.Choice).where(theirs).values(patient_id=heir))
        remove(m.Choice, theirs)
    for owner, ids in (
        (m.Case, rows.cases),
        (m.Plan, rows.plans),
        (m.Instance, rows.instances),
        (m.Series, rows.series),
        (m.Patient, rows.patients),
    ):
        remove(owner, owner.id.in_(ids))


def _remove(folder: Path, paths: Iterable[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)
    with suppress(FileNotFoundError):
        sync(folder)
    with suppress(OSError):  # something new is in it
        folder.rmdir()


def _delete_files(files: FileStore, folders: set[str], found: Holdings) -> None:
    notes = files.make_folder(_NOTES)
    for name in (*folders, *(each.path.name for each in found.refused), _UNSCRUBBED):
        (notes / name).touch()
    sync(notes)
    for folder in folders:
        _remove(files.root / folder, list((files.root / folder).glob("*")))
    # The listener may have filed an object this moment. It waits for our lock, and then records it anew.
    for each in unrecorded.incoming(files):
        if each.folder in folders and "-" in each.path.name:  # else it is still being written
            with suppress(FileNotFoundError):
                files.put(each.folder, each.path.read_bytes())


def delete_patient(
    database: Database,
    dicom_id: str,
    actor: str,
    issuer: str | None = None,
    only_if: Callable[[Session], bool] = lambda _: True,
) -> Holdings | None:
    """Return what was deleted, if anything. Call `finish_deletions` afterwards.

    A `BusyError` means that nothing was changed. `only_if` is asked once the patient is locked.
    """
    require_own_folder(database)
    files = database.files
    with alone(files), database.write(slow=True) as session:
        session.execute(select(m.Patient.id).filter_by(dicom_id=dicom_id).order_by("id").with_for_update())
        found = find(session, files, dicom_id, issuer)
        if not (found.patients or found.refused) or not only_if(session):
            return None
        folders = {patient_folder(dicom_id, patient.issuer) for patient in found.patients}
        if any(each.folder in folders for each in unrecorded.incoming(files)):
            raise BusyError("objects of this patient are arriving")
        _delete_rows(session, found, actor)
        _delete_files(files, folders | {each.folder for each in found.refused if each.patient_id}, found)
    return found


def has_come_back(database: Database, gone: Holdings) -> bool:
    folders = {patient_folder(patient.dicom_id, patient.issuer) for patient in gone.patients}
    arriving = {each.folder for each in unrecorded.incoming(database.files)}
    return any(folder in arriving or (database.files.root / folder).exists() for folder in folders)


def _remove_late_files(database: Database, folder: str) -> None:
    # In this order: a received file is in the inbox until its patient is in the database.
    late = list((database.files.root / folder).glob("*"))
    if late and not any(each.folder == folder for each in unrecorded.incoming(database.files)):
        with database.read() as session:
            patients = session.execute(select(m.Patient.dicom_id, m.Patient.issuer)).all()
        if folder not in (patient_folder(*each) for each in patients):
            _remove(database.files.root / folder, late)


def _remove_refused(database: Database, name: str) -> None:
    """Only its bytes tell whose its refusal is, so it stays until that row has gone."""
    with database.read() as session:
        if not session.scalar(select(m.Refusal.id).filter_by(file=name)):
            database.files.remove(name)
            sync(database.files.make_folder("refused"))


def finish_deletions(database: Database) -> None:
    """Do what the notes of deletions ask."""
    notes = database.files.root / _NOTES
    if not any(notes.glob("*")):
        return
    require_own_folder(database)
    with alone(database.files):
        for mark in notes.glob("patient-*"):
            _remove_late_files(database, mark.name)
            if mark.stat().st_mtime < time.time() - _WATCH_SECONDS:
                mark.unlink()
        for mark in notes.glob("*.dcm"):
            _remove_refused(database, f"refused/{mark.name}")
            mark.unlink()
        if (notes / _UNSCRUBBED).exists():
            scrub(database)
            (notes / _UNSCRUBBED).unlink()
