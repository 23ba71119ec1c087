"""Record what the listener receives."""

import logging
from dataclasses import asdict

from sqlalchemy import select, update
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.orm import Session

from couchside.dicom.objects import Header, Kind
from db.database import Database
from db.files import patient_folder
from db.models import AuditEvent, Instance, Patient, Series, SeriesState, now

log = logging.getLogger(__name__)
_LOOK_AGAIN_SECONDS = 0.2  # so that a transfer is looked at a few times a second, not once a slice


def lock_patients(session: Session, dicom_id: str) -> list[Patient]:
    """Lock everyone with this ID. An object that names no issuer may belong with any of them."""
    query = select(Patient).where(Patient.dicom_id == dicom_id).order_by(Patient.id)
    return list(session.scalars(query.with_for_update(key_share=True)))


def record_object(
    database: Database, data: bytes, header: Header, sender: str, idle_seconds: float
) -> int | None:
    """Store an object durably, and return its CT series' id if it is a slice. A resend changes nothing."""
    who = header.identity
    file = database.files.put(patient_folder(who.patient_id, who.issuer), data)
    with database.write() as session:
        kin = lock_patients(session, who.patient_id)
        if not any(patient.issuer == who.issuer for patient in kin):
            insert = sqlite.insert(Patient) if database.sqlite else postgresql.insert(Patient)
            values = {"dicom_id": who.patient_id, "issuer": who.issuer, "name": who.name}
            session.execute(insert.values(values).on_conflict_do_nothing())
            kin = lock_patients(session, who.patient_id)
        if known := session.scalar(select(Instance).where(Instance.content == header.content)):
            return known.series_id
        patient = next(patient for patient in kin if patient.issuer == who.issuer)
        series, values = None, asdict(header)
        if header.kind is Kind.CT:
            series = session.scalar(select(Series).filter_by(patient_id=patient.id, uid=header.series_uid))
            if series is None:
                series = Series(
                    patient_id=patient.id, uid=header.series_uid, header=values, sender=sender, slices=0
                )
                session.add(series)
            series.slices += 1
            series.state, series.released, series.quiet_at = (SeriesState.RECEIVING, False, now(idle_seconds))
            session.flush()
        series_id = series.id if series else None
        session.add(
            Instance(
                patient_id=patient.id,
                series_id=series_id,
                kind=header.kind,
                content=header.content,
                header=values,
                file=file,
            )
        )
        soon = now(_LOOK_AGAIN_SECONDS if series else 0)
        for person in kin:
            person.due_at = min(person.due_at or soon, soon)
        return series_id


def record_end(database: Database, series_id: int, clean: bool, wait_seconds: float) -> None:
    """Note that an association which carried slices of a series has ended."""
    with database.write() as session:
        dicom_id = session.scalars(select(Patient.dicom_id).join(Series).where(Series.id == series_id)).one()
        kin = lock_patients(session, dicom_id)
        unsealed = (SeriesState.RECEIVING, SeriesState.INCOMPLETE)
        session.execute(
            update(Series)
            .where(Series.id == series_id, Series.state.in_(unsealed))
            .values(state=SeriesState.RECEIVING, released=clean, quiet_at=now(wait_seconds))
        )
        for patient in kin:
            patient.due_at = now()


def record_refusal(
    database: Database, sender: str, cause: str, data: bytes | None = None, **uids: str | None
) -> None:
    """Make a refusal visible, and keep the object's bytes if there are any."""
    log.warning("refused %s: %s", sender, cause)
    file = None if data is None else database.files.put("refused", data)
    with database.write() as session:
        session.add(
            AuditEvent(event="refused", detail={"sender": sender, "cause": cause, "file": file} | uids)
        )


def refused_slices(session: Session, series: Series) -> set[str]:
    """Return the SOP instance UIDs of this series that were ever refused."""
    own = AuditEvent.detail["series_uid"].as_string() == series.uid
    details = session.scalars(select(AuditEvent.detail).where(AuditEvent.event == "refused", own))
    return {detail["sop_uid"] for detail in details}
