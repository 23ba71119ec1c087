"""Record what was received, and what was refused."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace

from sqlalchemy import select
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.orm import Session

from couchside.dicom.objects import Header, Identity, Kind
from db.database import Database
from db.models import Fetch, Instance, Patient, Refusal, Series, SeriesState, now, search_key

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


def _is_recoded(new: Arrival, old: Arrival) -> bool:
    """Whether a slice is one that we have, compressed another way, as an archive may hand it back."""
    return new.coding != old.coding and replace(new.header, content="") == replace(old.header, content="")


def record_objects(database: Database, arrivals: Sequence[Arrival], idle_seconds: float) -> None:
    """Record stored objects of one patient together. A resend changes nothing."""
    with database.write() as session:
        patient = _patient(session, arrivals[0].header.identity, database.sqlite)
        known = set(session.scalars(select(Instance.content).filter_by(patient_id=patient.id)))
        scans = {series.uid: series for series in session.scalars(select(Series).filter_by(patient=patient))}
        uids = {arrival.header.series_uid for arrival in arrivals}
        slices = select(Instance.coding, Instance.header).filter_by(patient_id=patient.id, kind=Kind.CT)
        others = slices.where(Instance.series_uid.in_(uids))
        if (
            len(codings := {arrival.coding for arrival in arrivals}) == 1
        ):  # nearly always, and then there is none
            others = others.where(Instance.coding.not_in(codings))
        earlier = {
            row.header["sop_uid"]: Arrival(Header.from_json(row.header), "", coding=row.coding)
            for row in session.execute(others)
        }
        for arrival in arrivals:
            header, series_id = arrival.header, None
            if header.content in known or _is_recoded(arrival, earlier.setdefault(header.sop_uid, arrival)):
                continue
            known.add(header.content)
            values = asdict(header)
            if header.kind is Kind.CT:
                if (series := scans.get(header.series_uid)) is None:
                    series = scans[header.series_uid] = Series(
                        patient=patient,
                        uid=header.series_uid,
                        header=values,
                        sender=arrival.sender,
                        scanned=arrival.scanned,
                    )
                    session.add(series)
                    session.flush()
                series_id, series.slices = series.id, series.slices + header.frames
                series.state, series.released, series.quiet_at = (
                    SeriesState.RECEIVING,
                    False,
                    now(idle_seconds),
                )
            session.add(
                Instance(
                    patient_id=patient.id,
                    series_id=series_id,
                    series_uid=header.series_uid,
                    kind=header.kind,
                    content=header.content,
                    coding=arrival.coding,
                    header=values,
                    file=arrival.file,
                )
            )


def record_end(
    database: Database,
    dicom_id: str,
    series_uid: str,
    carried: Collection[str],
    clean: bool,
    wait_seconds: float,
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
                series.state, series.released, series.quiet_at = (
                    SeriesState.RECEIVING,
                    clean,
                    now(wait_seconds),
                )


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
