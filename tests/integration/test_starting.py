"""A service on its own, when what it needs is absent or wrong."""

import json
import subprocess
from contextlib import contextmanager

import pytest
from sqlalchemy import create_engine, make_url, text

from db import schema
from db.database import Database
from tests import servers
from tests.helpers import only_on_sqlite, wait_for
from tests.integration.local import COUCHSIDE, outer_environment


def run(settings, *arguments):
    environment = outer_environment() | settings.to_environment()
    return subprocess.run(
        [COUCHSIDE, *arguments], env=environment, capture_output=True, text=True, timeout=180
    )


@contextmanager
def started(settings, command, log):
    environment = outer_environment() | settings.to_environment()
    with (
        log.open("w") as output,
        subprocess.Popen([COUCHSIDE, command], env=environment, stderr=output) as it,
    ):
        try:
            yield it
        finally:
            it.kill()


@only_on_sqlite
def test_a_database_of_another_release_is_refused(settings):
    assert "no Couchside database" in run(settings, "listener").stderr
    database = Database(settings)
    database.migrate(schema.REVISIONS[0])
    older = run(settings, "compute-worker")
    assert older.returncode == 1 and "run `couchside migrate`" in older.stderr
    assert run(settings, "migrate").returncode == 0
    database.require_tables()
    with database.write() as session:
        session.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    for command in ("review", "migrate"):
        newer = run(settings, command)
        assert newer.returncode == 1 and "from a newer Couchside" in newer.stderr


@pytest.mark.parametrize("settings", ["postgresql"], indirect=True)
def test_a_volume_that_is_not_mounted_is_refused(settings, database, tmp_path):
    (empty := tmp_path / "empty").mkdir()
    refusal = run(settings.model_copy(update={"data": empty}), "compute-worker")
    assert refusal.returncode == 1 and "is not this database's data folder" in refusal.stderr


@pytest.mark.parametrize("settings", ["postgresql"], indirect=True)
def test_it_waits_for_the_database_and_the_broker(settings, database, postgres_server, tmp_path):
    port, log = servers.free_port(), tmp_path / "log"
    settings = settings.model_copy(update={"broker_url": f"redis://127.0.0.1:{port}/0"})
    engine = create_engine(f"{postgres_server}/postgres", isolation_level="AUTOCOMMIT")
    allow = f"ALTER DATABASE {make_url(settings.database_url).database} ALLOW_CONNECTIONS"
    with engine.connect() as server:
        server.exec_driver_sql(f"{allow} false")
        with started(settings, "reconciler", log) as service:
            wait_for(lambda: "cannot open the database" in log.read_text())
            server.exec_driver_sql(f"{allow} true")
            wait_for(lambda: "cannot reach the broker" in log.read_text())
            assert run(settings, "health", "reconciler").returncode == 1
            with servers.redis(port):
                wait_for(lambda: run(settings, "health", "reconciler").returncode == 0)
                assert run(settings, "health", "listener").returncode == 1
                service.terminate()
                assert service.wait() == 0
    engine.dispose()
    assert "Traceback" not in log.read_text()


@only_on_sqlite
@pytest.mark.parametrize("command", ["reconciler", "export-worker"])
def test_it_can_be_stopped_while_it_waits(settings, database, tmp_path, command):
    broker = f"redis://:a-password@127.0.0.1:{servers.free_port()}/0"
    settings, log = settings.model_copy(update={"broker_url": broker, "log_format": "json"}), tmp_path / "log"
    with started(settings, command, log) as service:
        wait_for(log.read_text)
        service.terminate()
        assert service.wait() == 0
    assert "waiting for it" in json.loads(log.read_text())["message"] and "a-password" not in log.read_text()
