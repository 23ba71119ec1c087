"""Backup and restore, within and between the two databases."""

import json
import stat
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from couchside.errors import InputError
from couchside.settings import Settings
from couchside.simulation.course import save_files
from db import backup, restore, snapshot
from db.database import Database
from db.files import FileStore
from db.installation import require_own_folder
from db.models import Result
from dicom_listener.transfer import Transfer
from tests.clinic import Clinic, exports, run
from tests.desk import scan
from tests.helpers import only_on_sqlite, tiny_plan
from tests.servers import Receiver, free_port
from tests.stored import adapt, files, rows, traces, treat


@pytest.fixture
def copy(tmp_path):
    return tmp_path / "backup"


@pytest.fixture
def new(tmp_path):
    """Where to restore to."""
    return SimpleNamespace(settings=Settings(data=tmp_path / "new"))


def stored(folder):
    return {name: data for name, data in files(folder).items() if name.startswith("patient-")}


@contextmanager
def served(settings):
    database = Database(settings)
    with Clinic(settings.model_copy(update={"dicom_port": free_port()}), database) as clinic:
        yield clinic
    database.engine.dispose()


def test_a_backup_restores_every_row_and_file_to_the_other_database(desk, copy, new, request):
    desk.configure(send_to="TPS@127.0.0.1:1", shadow=True)
    case, _ = treat(desk, "P1", "Müller")
    if desk.database.sqlite:
        new.settings = new.settings.model_copy(
            update={"database_url": request.getfixturevalue("postgres_url")}
        )
    before = rows(desk.database)
    assert all(found for table, found in before.items() if table != "heartbeats")
    run(desk.clinic, "backup", copy)
    desk.clinic.bring(scan("1000"))
    assert "was read" in run(new, "restore", copy, "--check") and not new.settings.data.exists()
    run(new, "restore", copy)

    with served(new.settings) as clinic:
        after = rows(clinic.database)
        assert [after["audit_events"].pop()["event"] for _ in range(2)] == ["alert", "restored"]
        assert after.pop("installation")[0]["name"] != before.pop("installation")[0]["name"]
        assert after == before and "was restored" in clinic.problems
        restored = stored(new.settings.data)
        assert restored.items() < stored(desk.database.files.root).items()
        named = [row["file"] for table in ("instances", "decisions", "exports") for row in after[table]]
        assert restored.keys() >= {*named, *after["results"][0]["parts"].values()}
        clinic.bring(scan("1100"))
        assert rows(clinic.database)["cases"][-1]["id"] > case + 1000  # not that of the case that was lost
        with pytest.raises(InputError, match="from before a restore"):
            run(clinic, "backup", copy)


@only_on_sqlite
def test_nothing_from_a_backup_is_sent_unless_it_is_resent(desk, copy, new):
    with Receiver() as tps:
        desk.configure(send_to=tps.address())
        desk.plan()
        adapt(desk, scan(day="20250301"))
        desk.clinic.bring(scan(day="20250302"))
        desk.clinic.bring(scan(patient_id="P2"))
        arriving, transfer = scan(day="20250303"), Transfer(desk.clinic.server.inbox, "SCANNER")
        assert {transfer.store([data]).status for data in arriving} == {0}
        run(desk.clinic, "backup", copy)
        new.settings = Settings(data=new.settings.data, send_to=tps.address(), settle_seconds=0.05)
        run(new, "restore", copy)
        assert set(arriving) <= set(stored(new.settings.data).values())

        with served(new.settings) as clinic:
            clinic.bring([*tiny_plan("P2"), *arriving])
            while clinic.due_jobs("adapt"):
                clinic.finish()
            cases = [case["id"] for case in rows(clinic.database)["cases"]]
            assert [exports(clinic, case) for case in cases] == [{"send_to": "held"}] * 4 and not tps.received
            clinic.bring(scan(day="20250304"))
            clinic.finish()
            run(clinic, "resend", 1)
            assert exports(clinic) == {"send_to": "sent"} and len(tps.received) == 2


def test_a_backup_is_of_one_moment_while_the_service_goes_on(desk, copy, new, monkeypatch):
    database, put, copy_rows = desk.database, FileStore.get, snapshot.copy_rows
    desk.plan()
    adapt(desk, scan())
    motion = database.files.put("results", b"motion", ".motion-1")
    with database.write() as session:
        session.get_one(Result, 1).motion_file = motion

    def view_is_made(store, name):
        if name == motion:
            with database.write() as session:
                session.get_one(Result, 1).motion_file = None
            store.remove(name)
        return put(store, name)

    def scan_arrives(*connections):
        adapt(desk, scan("1000"))
        copy_rows(*connections)

    with monkeypatch.context() as meanwhile:
        meanwhile.setattr(FileStore, "get", view_is_made)
        meanwhile.setattr(snapshot, "copy_rows", scan_arrives)
        run(desk.clinic, "backup", copy)
    run(new, "restore", copy)
    with served(new.settings) as clinic:
        assert (desk.clinic.states, clinic.states) == (["passed"] * 2, ["passed"])
        assert len(rows(clinic.database)["instances"]) == 21


@only_on_sqlite
def test_a_later_run_copies_what_is_new_and_forgets_a_deleted_patient(desk, copy):
    _, secrets = treat(desk, "SECRET-77", "Goes-Away")
    assert (first := json.loads(run(desk.clinic, "backup", copy, "--json")))["copied"] == first["files"]
    desk.plan()
    assert json.loads(run(desk.clinic, "backup", copy, "--json"))["copied"] == 11
    run(desk.clinic, "delete", "SECRET-77", "--yes")
    assert traces(desk.database, secrets, copy)
    run(desk.clinic, "backup", copy)
    assert not traces(desk.database, secrets, copy)
    assert stored(copy / "files") == stored(desk.database.files.root)


@only_on_sqlite
def test_a_run_that_breaks_off_is_no_backup_and_spoils_none(desk, copy, new, monkeypatch):
    def break_off(module, step, *command):
        with monkeypatch.context() as crash, pytest.raises(ZeroDivisionError):
            crash.setattr(module, step, lambda *_, **__: 1 / 0)
            run(*command)

    desk.plan()
    break_off(backup, "Manifest", desk.clinic, "backup", copy)
    with pytest.raises(InputError, match="no finished backup"):
        run(new, "restore", copy)
    run(desk.clinic, "backup", copy)
    whole = files(copy)
    run(desk.clinic, "delete", "P1", "--yes")
    desk.plan(patient_id="P2")
    for module, step in ((snapshot, "copy_rows"), (backup, "_put_checked"), (backup, "Manifest")):
        break_off(module, step, desk.clinic, "backup", copy)
        assert files(copy).items() >= whole.items()

    for module, step in ((backup, "_put_checked"), (snapshot, "skip_numbers"), (restore, "_hold_everything")):
        break_off(module, step, new, "restore", copy)
        with pytest.raises(InputError, match="has not finished"):
            Database(new.settings).migrate()
    run(new, "restore", copy)
    assert [patient["dicom_id"] for patient in rows(Database(new.settings))["patients"]] == ["P1"]
    assert require_own_folder(Database(new.settings))


@only_on_sqlite
def test_damage_on_either_side_is_named(desk, copy, new):
    root = desk.database.files.root
    desk.plan()
    lost, rotten, *_ = sorted(stored(root))
    (root / lost).write_bytes(b"damaged")
    with pytest.raises(InputError, match=f"(?s){lost}.*1 of 11 files are missing or damaged in the data"):
        run(desk.clinic, "backup", copy)
    (copy / "files" / rotten).write_bytes(b"damaged")
    with pytest.raises(InputError, match="2 of 11 files"):
        run(new, "restore", copy, "--check")
    with pytest.raises(InputError, match=f"such as {rotten}: add --skip-damaged"):
        run(new, "restore", copy)
    with pytest.raises(InputError, match=r"(?s)is restored.*2 of 11 files"):
        run(new, "restore", copy, "--skip-damaged")
    assert len(stored(new.settings.data)) == 9
    with pytest.raises(InputError, match="1 of 11 files"):
        run(desk.clinic, "backup", copy, "--verify")
    assert (copy / "files" / rotten).read_bytes() == (root / rotten).read_bytes()
    (tables,) = copy.glob("files/database/*")
    tables.write_bytes(tables.read_bytes().replace(b"P1", b"P2"))
    with pytest.raises(InputError, match=r"the database in the backup .* is missing or damaged"):
        run(new, "restore", copy, "--check")


def test_neither_command_touches_what_is_not_its_own(desk, copy, new, tmp_path):
    desk.plan()
    (thesis := tmp_path / "home" / "thesis.txt").parent.mkdir()
    thesis.touch()
    for folder, cause in (
        (thesis.parent, "neither empty"),
        (desk.database.files.root / "b", "outside the data"),
    ):
        with pytest.raises(InputError, match=cause):
            run(desk.clinic, "backup", folder)
    run(desk.clinic, "backup", copy)
    before = rows(desk.database), stored(desk.database.files.root)
    with pytest.raises(InputError, match=r"the data folder .* holds data"):
        run(desk.clinic, "restore", copy)
    new.settings = Settings(
        data=new.settings.data, database_url=desk.database.engine.url.render_as_string(False)
    )
    with pytest.raises(InputError, match=r"the database .* holds data"):
        run(new, "restore", copy)
    for command in (["backup", copy], ["delete", "P1", "--yes"]):  # as when the volume is not mounted
        with pytest.raises(InputError, match="is not this database's data folder"):
            run(new, *command)
    assert (rows(desk.database), stored(desk.database.files.root)) == before and thesis.exists()


def test_every_file_is_private_whichever_command_makes_it(tmp_path):
    plan = save_files([*tiny_plan(), *scan(), *scan(patient_id="P2"), scan()[0][:-99]], tmp_path / "sent")
    (root := tmp_path / "made").mkdir()
    script = f"""
import os
from cli.main import run
for command, code in [
    ("users add ann --role admin --no-password --data a", 0),
    ("import {plan} --data a", 3),
    ("delete P2 --yes --data a", 0),
    ("backup copy --data a", 0),
    ("restore copy --data b", 0),
    ("migrate --data c", 0),
]:
    os.umask(0)
    assert run(command.split()) == code, command
"""
    subprocess.run([sys.executable, "-c", script], cwd=root, check=True)
    made = {path: stat.S_IMODE(path.stat().st_mode) for path in root.rglob("*")}
    assert len(made) > 70 and {path: oct(mode) for path, mode in made.items() if mode & 0o077} == {}
