"""A patient with a row in every table, and ways to see all that an installation holds."""

import subprocess
from unittest.mock import patch

from pydicom import uid
from sqlalchemy import MetaData, select

from couchside.simulation.course import structure_file
from db import choices, logins
from db.arrivals import record_fetch
from db.files import patient_folder
from tests.clinic import treatment_plan
from tests.desk import NAMES, discs, scan
from tests.helpers import dataset_of, tiny_plan
from tests.servers import postgres_program


def adapt(desk, slices, *arguments, **options):
    """`Desk.adapt`, with the outputs in the patient's folder as the workers put them."""
    first, put = dataset_of(slices[0]), desk.database.files.put
    folder = patient_folder(first.PatientID, first.get("IssuerOfPatientID", ""))
    with patch.object(desk.database.files, "put", lambda _, *rest: put(folder, *rest)):
        return desk.adapt(slices, *arguments, **options)


def treat(desk, patient_id, name):
    """Return the patient's case, which is released, and the texts that would give them away."""
    who = {"patient_id": patient_id, "PatientName": f"{name}^Sam", "StudyInstanceUID": uid.generate_uid()}
    *ct, _ = tiny_plan(slices=8, **who)
    structures, slices = structure_file(discs(5, NAMES), ct, name), scan(slices=8, **who)
    sent = [structures, *ct, treatment_plan(structures)]
    desk.clinic.bring(sent)
    choices.mark_active(
        desk.database, patient_id, choices.list_plans(desk.database, patient_id)[0]["id"], "me"
    )
    case = adapt(desk, slices, 0.3)
    assert desk.decide(case, comment=f"Mr {name} has lost weight", expected=["Parotid_L"]).is_success
    record_fetch(desk.database, dataset_of(slices[0]).SeriesInstanceUID)
    cut = scan(slices=2, **who)
    for broken in (
        cut[0][:-99],
        cut[0][:-98],
        b"junk" * 50 + cut[1][140:],
    ):  # the second replaces the first's row
        assert desk.clinic.bring([broken]) != [0]
    logins.check_password(desk.database, "nobody", "", "127.0.0.1")
    keywords = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID", "FrameOfReferenceUID")
    uids = {each.get(key) for each in map(dataset_of, [*sent, *slices, *cut]) for key in keywords} - {None}
    return case, {patient_id, name, name.lower(), *uids}


def rows(database):
    """Every row, by table."""
    with database.engine.connect() as connection:
        (found := MetaData()).reflect(connection)
        tables = [table for table in found.sorted_tables if table.name != "alembic_version"]
        return {t.name: connection.execute(select(t).order_by(t.c.id)).mappings().all() for t in tables}


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def traces(database, secrets, *folders):
    """Return which secrets are in any byte or name of the folders, or in PostgreSQL's dump or statistics."""
    # In a process of its own: closing a file of SQLite's would drop this one's locks on it.
    command = ["tar", "--create", "--absolute-names", database.files.root, *folders]
    everything = subprocess.run(command, capture_output=True, check=True).stdout
    if not database.sqlite:
        url = database.engine.url.set(drivername="postgresql").render_as_string(False)
        everything += subprocess.run(
            [postgres_program("pg_dump"), url], capture_output=True, check=True
        ).stdout
        with database.engine.connect() as connection:
            sample = connection.exec_driver_sql("SELECT s::text FROM pg_stats s WHERE schemaname = 'public'")
            everything += repr(sample.all()).encode()
    return {secret for secret in secrets if secret.encode() in everything}
