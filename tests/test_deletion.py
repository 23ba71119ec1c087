"""Deleting a patient, by hand and by retention."""

import json
import os
import threading

import pytest
from click.testing import CliRunner
from sqlalchemy import delete, update
from sqlalchemy.exc import DBAPIError

from cli.main import commands
from couchside.errors import InputError
from db import deletion, jobs, retention
from db.files import patient_folder
from db.installation import BusyError
from db.models import AuditEvent, Job, now
from dicom_listener import inbox
from dicom_listener.transfer import Transfer
from tests.clinic import run
from tests.desk import scan
from tests.helpers import only_on_sqlite, tiny_plan
from tests.stored import adapt, files, rows, traces, treat

ID = "SECRET-77"


def patients(desk):
    return sorted(each["dicom_id"] for each in desk.get("/patients"))


def test_deleting_leaves_no_byte_of_the_patient_and_all_of_another(desk):
    database = desk.database
    desk.configure(send_to="TPS@127.0.0.1:1")
    kept, others = treat(desk, "SECRET-777", "Stays")
    before, stored = rows(database), files(database.files.root / patient_folder("SECRET-777", ""))
    case, secrets = treat(desk, ID, "Goes-Away")
    secrets = secrets - {ID} | {f"{ID} ", f'{ID}"', f"{ID}\t"}  # the other's ID starts with it
    if not database.sqlite:
        with database.write() as session:
            session.connection().exec_driver_sql("ANALYZE")
    assert traces(database, secrets) >= secrets - {f"{ID}\t"}

    def answer(words):
        given = {"input": words, "env": desk.clinic.settings.to_environment()}
        return CliRunner().invoke(commands, ["delete", ID, "--by", "ann", "--json"], **given)

    for wrong in ("y\n", ""):
        assert answer(wrong).exit_code == 1 and ID in patients(desk)
    done = answer(f"{ID}\n")
    assert "Goes-Away^Sam" in done.stderr
    assert json.loads(done.stdout[done.stdout.index("{") :]) == {"cases": [case], "objects": 18, "refused": 3}

    assert traces(database, secrets) == set() and traces(database, others) == others
    after = rows(database)
    record = after["audit_events"].pop()
    assert (record["event"], record["detail"]["actor"]) == ("patient_deleted", "ann")
    assert [each["event"] for each in after["audit_events"][len(before["audit_events"]) :]] == [
        "login_failed"
    ]
    del after["audit_events"][-1], after["login_attempts"][-1], before["refusals"][-1]
    assert after | {"refusals": after["refusals"][:1]} == before
    assert files(database.files.root / patient_folder("SECRET-777", "")) == stored
    assert len(files(database.files.root / "refused")) == 3
    assert desk.get(f"/cases/{kept}") and desk.get("/problems") and desk.get("/audit", "admin")
    with pytest.raises(InputError, match="no patient with that ID"):
        run(desk.clinic, "delete", ID, "--yes")
    run(desk.clinic, "delete", "SECRET-777", "--yes")  # which leaves the tables empty
    assert not traces(database, others)

    desk.plan(patient_id="P2")  # a page that is still open must not act on this patient
    assert adapt(desk, scan(patient_id="P2")) > case and desk.call("GET", f"/cases/{case}").status_code == 404


def test_the_trail_gives_way_only_to_a_recorded_deletion(desk):
    treat(desk, "P1", "Stays")
    desk.plan(patient_id=ID)
    run(desk.clinic, "delete", ID, "--yes")
    record = rows(desk.database)["audit_events"][-1]["id"]
    for statement in (
        "DELETE FROM decisions",
        "DELETE FROM audit_events WHERE id = 1",
        f"DELETE FROM audit_events WHERE id = {record}",
        "UPDATE audit_events SET event = 'patient_deleted' WHERE id = 1",
        "UPDATE decisions SET comment = ''",
    ):
        with pytest.raises(DBAPIError, match="append-only"), desk.database.write() as session:
            session.connection().exec_driver_sql(statement)
    with pytest.raises(DBAPIError, match="append-only"), desk.database.write() as session:
        session.add(AuditEvent(event="patient_deleted", detail={"audit_events": [record]}))
        session.execute(delete(AuditEvent).filter_by(id=record))


def test_a_running_job_holds_a_deletion_up_and_a_lost_worker_leaves_nothing(desk):
    database, folder = desk.database, patient_folder(ID, "")
    desk.plan(patient_id=ID)
    desk.clinic.bring(scan(patient_id=ID))
    with database.write() as session:
        lease = jobs.claim(session, desk.clinic.due_jobs("adapt")[0], 600)
    before = rows(database), files(database.files.root / folder)
    with pytest.raises(BusyError, match="is running"):
        deletion.delete_patient(database, ID, "ann")
    assert (rows(database), files(database.files.root / folder)) == before

    desk.clinic.let_time_pass()
    assert deletion.delete_patient(database, ID, "ann")
    desk.plan(patient_id="P2")
    desk.clinic.bring(scan(patient_id="P2"))
    with database.write() as session:
        assert jobs.claim(session, desk.clinic.due_jobs("adapt")[0], 600).job_id != lease.job_id
        assert jobs.finish(session, lease) is None
    database.files.put(folder, f"contours of {ID}".encode())
    deletion.finish_deletions(database)
    assert not traces(database, [ID])

    desk.plan(patient_id=ID)  # they come back, and the note must not take their new files
    os.utime(database.files.root / "deleted" / folder, (0, 0))
    deletion.finish_deletions(database)
    assert len(files(database.files.root / folder)) == 11 and not files(database.files.root / "deleted")


def test_an_object_that_arrives_during_a_deletion_is_kept_whole(desk, monkeypatch):
    database, box = desk.database, desk.clinic.server.inbox
    first, second, *_ = scan(patient_id=ID)
    desk.plan(patient_id=ID)
    Transfer(box, "SCANNER").store([first])
    with pytest.raises(BusyError, match="arriving"):
        deletion.delete_patient(database, ID, "ann")
    box.file_away()

    filed, listener = threading.Event(), threading.Thread(target=box.file_away)
    record, delete_rows = inbox.record_objects, deletion._delete_rows

    def meanwhile(*arguments):
        delete_rows(*arguments)
        assert Transfer(box, "SCANNER").store([second]).status == 0
        listener.start()
        filed.wait()

    monkeypatch.setattr(inbox, "record_objects", lambda *arguments: (filed.set(), record(*arguments)))
    monkeypatch.setattr(deletion, "_delete_rows", meanwhile)
    with pytest.raises(InputError, match="more objects of this patient have arrived"):
        run(desk.clinic, "delete", ID, "--yes")
    listener.join()
    (instance,) = rows(database)["instances"]
    assert database.files.get(instance["file"]) == second
    assert len(files(database.files.root / patient_folder(ID, ""))) == 1


@only_on_sqlite
@pytest.mark.parametrize("step", ["_remove", "scrub"])
def test_deleting_again_finishes_what_a_crash_left(desk, monkeypatch, step):
    _, secrets = treat(desk, ID, "Goes-Away")
    with monkeypatch.context() as crash, pytest.raises(ZeroDivisionError):
        crash.setattr(deletion, step, lambda *_: 1 / 0)
        run(desk.clinic, "delete", ID, "--yes")
    assert traces(desk.database, secrets) and patients(desk) == [ID] * (step == "_remove")
    CliRunner().invoke(commands, ["delete", ID, "--yes"], env=desk.clinic.settings.to_environment())
    assert not traces(desk.database, secrets)


@only_on_sqlite
def test_an_id_that_two_issuers_use_needs_its_issuer(desk):
    def held():
        return [patient["issuer"] for patient in rows(desk.database)["patients"]]

    for issuer in ("North", "South", "West"):
        desk.plan(IssuerOfPatientID=issuer)
    south = desk.get("/patients/2")["plans"][1]["id"]
    run(desk.clinic, "activate", "P1", south)
    with pytest.raises(InputError, match=r"several issuers use that ID \(North, South, West\)"):
        run(desk.clinic, "delete", "P1", "--yes")
    run(desk.clinic, "delete", "P1", "--yes", "--issuer", "North")
    assert held() == ["South", "West"]
    assert [choice["structure_set_id"] for choice in rows(desk.database)["choices"]] == [south]
    desk.clinic.bring(scan())
    with pytest.raises(InputError, match="may be anyone's"):
        run(desk.clinic, "delete", "P1", "--yes", "--issuer", "West")
    run(desk.clinic, "delete", "P1", "--yes", "--all-issuers")
    assert held() == [] and not any(desk.database.files.root.glob("patient-*"))


def test_retention_takes_only_courses_that_are_long_over(desk, monkeypatch):
    database, clinic = desk.database, desk.clinic
    for name in ("done", "replanned", "flagged", "undelivered", "computing"):
        desk.configure(send_to="TPS@127.0.0.1:1" if name == "undelivered" else None)
        desk.plan(patient_id=name, slices=8)
        adapt(desk, scan(patient_id=name, slices=8), 0.3 * (name == "flagged"))
    clinic.age_cases()
    for name in ("unstarted", "replanned"):
        desk.plan(patient_id=name, slices=8)
    clinic.bring(tiny_plan("only-a-ct", slices=8)[:-1])
    clinic.bring(scan(patient_id="never-planned", slices=8))
    clinic.bring([b"no DICOM"])
    with database.write() as session:
        session.execute(update(Job).where((Job.kind != "view") | (Job.subject_id != 5)).values(state="done"))
    everyone = patients(desk)

    def gone_after(days, retention_days=7):
        desk.configure(retention_days=retention_days)
        monkeypatch.setattr(retention, "now", lambda seconds=0: now(seconds + days * 86400))
        retention.tidy(clinic.settings, database)
        return set(everyone) - set(patients(desk))

    assert gone_after(9999, None) == gone_after(6) == set() and rows(database)["refusals"]
    assert gone_after(8) == gone_after(89) == {"never-planned"}
    assert not rows(database)["refusals"] and not files(database.files.root / "refused")
    assert gone_after(91, 92) == {"never-planned"}
    assert gone_after(91) == gone_after(9999) == {"never-planned", "only-a-ct", "done"}
    assert not traces(database, ["never-planned", "only-a-ct"])
    assert rows(database)["audit_events"][-1]["detail"]["actor"] == "retention"


@only_on_sqlite
def test_retention_looks_again_once_the_patient_is_locked(desk, monkeypatch):
    desk.clinic.bring(scan())
    desk.configure(retention_days=1)
    monkeypatch.setattr(retention, "expired_patients", lambda *_: ["P1"])
    monkeypatch.setattr(retention, "_in_a_lull", lambda _: True)
    retention.tidy(desk.clinic.settings, desk.database)
    assert patients(desk) == ["P1"]
