"""What we have of a patient, and so what is left to pull from an archive."""

from sqlalchemy import distinct, func, select

from couchside.dicom.objects import Header, Kind
from db.database import Database
from db.models import Case, CaseState, Instance, Patient, Series, SeriesState


def patients_waiting_for_a_plan(database: Database) -> list[str]:
    query = select(Patient.dicom_id).join(Series).join(Case).where(Case.state == CaseState.WAITING_FOR_PLAN)
    with database.read() as session:
        return sorted(set(session.scalars(query)) - {""})


def planning_series(database: Database, patient_id: str) -> set[str]:
    """Return the UIDs of the series that the patient's planning structure sets were drawn on."""
    query = (
        select(Instance.header).filter_by(kind=Kind.STRUCTURES).join(Patient).filter_by(dicom_id=patient_id)
    )
    with database.read() as session:
        sets = list(map(Header.from_json, session.scalars(query)))
    cbcts = {uid for each in sets if each.marks_isocentre or each.ours for uid in each.refers_to}
    return {uid for each in sets if each.has_volumes for uid in each.refers_to} - cbcts


def count_objects(database: Database, series_uid: str) -> int:
    query = select(func.count(distinct(Instance.header["sop_uid"].as_string())))
    with database.read() as session:
        return session.scalars(query.where(Instance.series_uid == series_uid)).one()


def is_incomplete(database: Database, series_uid: str) -> bool:
    with database.read() as session:
        return bool(session.scalar(select(Series.id).filter_by(uid=series_uid, state=SeriesState.INCOMPLETE)))
