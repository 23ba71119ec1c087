"""Upgrades of a database that has data, and the tie between it and its folder."""

from datetime import datetime
from types import SimpleNamespace

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import JSON, MetaData, text

from couchside.errors import InputError
from couchside.settings import Settings
from db import schema
from db.database import Database
from db.models import Base, Job
from tests.clinic import run
from tests.helpers import only_on_sqlite
from tests.stored import rows


@pytest.fixture
def old(settings):
    """The first release's tables, each with two rows in which every column has a value."""
    database = Database(settings)
    database.migrate("0001")
    with database.write() as session:
        (found := MetaData()).reflect(session.connection(), only=lambda name, _: name != "alembic_version")
        for table in found.sorted_tables:
            for number in (1, 2):
                session.execute(
                    table.insert(), {c.name: value(database, c, number) for c in table.columns[1:]}
                )
    yield database
    database.engine.dispose()


def value(database, column, number):
    if column.name.endswith("file") or column.name == "parts":
        file = database.files.put("patient-1", f"{column}{number}".encode())
        return {"part": file} if column.name == "parts" else file
    if isinstance(column.type, JSON):
        return {"text": f"{column} é", "number": number}
    model = Base.metadata.tables[column.table.name].columns.get(column.name, column)
    choices = getattr(model.type, "enums", None)
    values = {
        int: number,
        float: number / 3,
        bool: number == 1,
        datetime: datetime(2025, 3, number, 9, 0, 0, 5),
    }
    return choices[-number] if choices else values.get(column.type.python_type, f"{column} {number} é")


def assert_kept(before, after):
    for table, found in before.items():
        assert len(found) == 2, table
        for was, now in zip(found, after[table][:2], strict=True):
            assert {key: now.get(key, was[key]) for key in was} == was
            assert was.keys() - now.keys() <= {"published_at"}


def test_each_upgrade_keeps_every_row(old):
    before = rows(old)
    for revision in schema.REVISIONS[1:]:
        with pytest.raises(InputError, match="from an older Couchside"):
            old.require_tables()
        old.migrate(revision)
        assert_kept(before, rows(old))
    old.migrate()  # the head is the last of them
    old.require_tables()
    with old.write() as session:
        assert compare_metadata(MigrationContext.configure(session.connection()), Base.metadata) == []
        session.execute(text("DELETE FROM jobs"))
        session.add(job := Job(kind="adapt", subject_id=1))
        if old.sqlite:
            assert not session.execute(text("PRAGMA foreign_key_check")).all()
            made = session.execute(text("SELECT name, sql FROM sqlite_master WHERE type = 'table'")).all()
            assert {name for name, sql in made if "AUTOINCREMENT" in sql} == before.keys()
    assert job.id == 3


def test_an_upgrade_that_fails_changes_nothing(old, monkeypatch):
    before = rows(old)
    monkeypatch.setattr("alembic.op.bulk_insert", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        old.migrate()
    assert rows(old) == before


def test_a_backup_from_before_an_upgrade_is_made_and_restored_after_it(old, settings, tmp_path):
    before, new = rows(old), Settings(data=tmp_path / "new")
    run(SimpleNamespace(settings=settings), "backup", tmp_path / "backup")
    run(SimpleNamespace(settings=new), "restore", tmp_path / "backup")
    (restored := Database(new)).require_tables()
    changed = ("heartbeats", "credentials")  # a restore ends logins
    assert_kept({table: found for table, found in before.items() if table not in changed}, rows(restored))


def test_a_database_of_a_later_release_is_refused(database):
    with database.write() as session:
        session.execute(text("UPDATE alembic_version SET version_num = '9000'"))
    for step in (database.migrate, database.require_tables, lambda: database.require_tables(current=False)):
        with pytest.raises(InputError, match=r"from a newer Couchside \(revision 9000.*restore a backup"):
            step()


@only_on_sqlite
def test_a_folder_serves_one_database_and_a_database_has_one_folder(database, settings, tmp_path):
    url = database.engine.url.render_as_string()
    for data, other, cause in (
        (tmp_path / "not-mounted", url, "is not this database's data folder"),
        (settings.data, f"sqlite:///{tmp_path}/other.db", "belongs to another database"),
    ):
        with pytest.raises(InputError, match=cause):
            Database(Settings(data=data, database_url=other)).migrate()
    database.migrate()
