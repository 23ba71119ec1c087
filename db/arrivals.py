"""Record what was received, and what was refused."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from datetime import datetime

from sqlalchemy import select
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.orm import Session

from couchside.dicom.objects import Header, Identity, Kind
from db.database import Database
from db.models import Fetch, Instance, Patient, Refusal, Series, SeriesState, now, search_key
from db.repairs import retry_what_lacked

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Arrival:
    header: Header
    sender: str
    scanned: str = ""
    coding: str = ""
    file: str = ""


def lock_patients(session: Session, dicom_id: str) -> list[Patient]:
    """Lock everyone with this ID. An object that names no issuer may belong with any of them."""
    query = select(Patient).where(Patient.dicom_id == dicom_id).order_by(Patient.id)
    return list(session.scalars(query.with_for_update(key_share=True)))


def wake(session: Session, dicom_id: str) -> list[Patient]:
    """Lock everyone with this ID, and have intake look at them once this transaction is committed."""
    kin = lock_patients(session, dicom_id)
    for patient in kin:
        patient.due_at = now()
    return kin


def _wake_owners(session: Session, series_uid: str) -> None:
    for dicom_id in session.scalars(select(Patient.dicom_id).join(Series).filter_by(uid=series_uid)).all():
        wake(session, dicom_id)


def _patient(session: Session, who: Identity, on_sqlite: bool) -> Patient:
    if not any(patient.issuer == who.issuer for patient in lock_patients(session, who.patient_id)):
        insert = sqlite.insert(Patient) if on_sqlite else postgresql.insert(Patient)
        values = {"dicom_id": who.patient_id, "issuer": who.issuer, "name": who.name}
        values["search"] = search_key(f"{who.name} {who.patient_id}")
        session.execute(insert.values(values).on_conflict_do_nothing())
    return next(patient for patient in wake(session, who.patient_id) if patient.issuer == who.issuer)


def _is_recoded(new: Arrival, old: Instance) -> bool:
    """Whether a slice is one that we have, compressed another way, as an archive may hand it back."""
    return new.coding != old.coding and asdict(new.header) | {"content": ""} == old.header | {"content": ""}


def _fill(instance: Instance, arrival: Arrival) -> Instance:
    instance.content, instance.coding, instance.file = arrival.header.content, arrival.coding, arrival.file
    instance.header = asdict(arrival.header)
    return instance


def _add_to_series(session: Session, patient: Patient, arrival: Arrival, scans: dict[str, Series]) -> Series:
    header = arrival.header
    if (series := scans.get(header.series_uid)) is None:
        series = scans[header.series_uid] = Series(
            patient=patient,
            uid=header.series_uid,
            header=asdict(header),
            sender=arrival.sender,
            scanned=arrival.scanned,
        )
        session.add(series)
        session.flush()
    series.slices += header.frames
    series.state, series.released = SeriesState.RECEIVING, False
    return series


def record_objects(database: Database, arrivals: Sequence[Arrival], idle_seconds: float) -> None:
    """Record stored objects of one patient together. A resend changes nothing but a damaged copy."""
    with database.write() as session:
        patient = _patient(session, arrivals[0].header.identity, database.sqlite)
        uids = {arrival.header.series_uid for arrival in arrivals}
        scans = {series.uid: series for series in session.scalars(select(Series).filter_by(patient=patient))}
        held = session.scalars(select(Instance).where(Instance.series_uid.in_(uids))).all()
        by_content = {each.content: each for each in held if each.patient_id == patient.id}
        by_uid = {each.header["sop_uid"]: each for each in by_content.values()}
        sound = set()
        for arrival in arrivals:
            header, namesake = arrival.header, by_uid.get(arrival.header.sop_uid)
            recoded = namesake if namesake and _is_recoded(arrival, namesake) else None
            if copy := by_content.get(header.content, recoded):
                sound.add(copy.file)
                if copy.file != arrival.file and not database.files.is_sound(copy.file):
                    _fill(copy, arrival)
                continue
            instance = Instance(patient_id=patient.id, series_uid=header.series_uid, kind=header.kind)
            if header.kind is Kind.CT:
                series = _add_to_series(session, patient, arrival, scans)
                instance.series_id, series.quiet_at = series.id, now(idle_seconds)
            session.add(_fill(instance, arrival))
            by_content[header.content] = by_uid[header.sop_uid] = instance
        if sound:
            retry_what_lacked(session, patient.dicom_id, sound)


def record_end(
    database: Database,
    dicom_id: str,
    series_uid: str,
    carried: Collection[str],
    clean: bool,
    singly: bool,
    quiet_at: datetime,
) -> None:
    """Note the end of a transfer that carried slices of a series, given by their contents.

    A clean end counts only if the transfer got as far as the newest slice. Otherwise a resend of
    the first few would make up for a transfer that broke off.
    """
    with database.write() as session:
        unsealed = select(Series).where(
            Series.patient_id.in_(patient.id for patient in wake(session, dicom_id)),
            Series.uid == series_uid,
            Series.state.in_([SeriesState.RECEIVING, SeriesState.INCOMPLETE]),
        )
        for series in session.scalars(unsealed).all():
            newest = select(Instance.content).filter_by(series_id=series.id).order_by(Instance.id.desc())
            if not clean or session.scalar(newest.limit(1)) in carried:
                series.state, series.quiet_at = SeriesState.RECEIVING, quiet_at
                series.released, series.singly = clean, singly


def record_fetch(database: Database, series_uid: str, objects: int | None = None) -> None:
    """Mark a series as imported or pulled. Call it before the series is recorded."""
    with database.write() as session:
        _wake_owners(session, series_uid)
        known = session.scalar(select(Fetch).filter_by(series_uid=series_uid))
        fetch = known or Fetch(series_uid=series_uid)
        fetch.objects = objects or fetch.objects
        session.add(fetch)


def record_refusal(
    database: Database,
    sender: str,
    cause: str,
    file: str | None = None,
    series_uid: str = "",
    sop_uid: str = "",
) -> None:
    """Make a refusal visible. One that names a CT series holds it until a good copy arrives."""
    log.warning("refused %s: %s", sender, cause)
    same = {"sender": sender, "cause": cause, "series_uid": series_uid, "sop_uid": sop_uid}
    with database.write() as session:
        _wake_owners(session, series_uid)
        refusal = session.scalar(select(Refusal).filter_by(**same)) or Refusal(**same, times=0)
        refusal.at, refusal.times, refusal.file = now(), refusal.times + 1, file or refusal.file
        session.add(refusal)
