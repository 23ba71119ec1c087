"""The services of docker-compose.yml as processes on this machine, on real PostgreSQL and Redis."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psycopg
from redis import Redis

from tests import servers
from tests.helpers import program
from tests.integration.compose_file import read_services, read_variables
from tests.integration.local import COUCHSIDE, PLANNING_SYSTEM, LocalStack


class Native(LocalStack):
    """Only host names, ports and paths differ from the file.

    PostgreSQL and Redis listen on `address`. `wrappers` has a command, by service, to start it through.
    """

    def __init__(self, *arguments, address="127.0.0.1", wrappers=None, **options):
        super().__init__(*arguments, **options)
        self.address, self.wrappers = address, wrappers or {}
        self.ports |= {"postgres": servers.free_port(), "redis": servers.free_port()}

    def _mapped(self, text):
        here = {
            "@postgres:5432": f"@{self.address}:{self.ports['postgres']}",
            "@redis:6379": f"@{self.address}:{self.ports['redis']}",
            "0.0.0.0": "127.0.0.1",
            "11112": self.dicom_port,
            "11113": self.ports["planning"],
            "8080": self.http_port,
            "/var/lib/couchside": self.data,
            "/etc/couchside": self.site,
            "/exchange": self.exchange,
            "/opt/planning_system.py": PLANNING_SYSTEM,
        }
        # A password may hold a port's digits.
        keys = (rf"^{re.escape(key)}$" if key[0].isdigit() else re.escape(key) for key in here)
        return re.sub("|".join(keys), lambda found: str(here[found[0]]), text)

    def service(self, name):
        """Return a service's command and environment."""
        found = self._services[name.split("-")[0]]
        first, *arguments = map(self._mapped, found["command"])
        first = {"couchside": COUCHSIDE, "python": sys.executable}.get(first, first)
        environment = {key: self._mapped(value) for key, value in found.get("environment", {}).items()}
        return [*self.wrappers.get(name, []), first, *arguments], environment | self.environment

    def _bring_up(self):
        self._services = read_services(read_variables(self.folder / ".env"))
        self._write_settings(["127.0.0.1"], f"127.0.0.1:{self.ports['planning']}")
        self._add_postgres()
        command, environment = self.service("redis")
        place = ["--bind", self.address, "--port", str(self.ports["redis"])]
        self._add("redis", [program(command[0]), *command[1:], *place], environment, cwd=self.folder)
        for name in ("planning", *self.services):
            self._add(name, *self.service(name))
        self.start("postgres", "redis", "planning")
        self._create_database()
        self._open_database(self.service("migrate")[1]["COUCHSIDE_DATABASE_URL"])
        done = self._run(*self.service("migrate"))
        assert done.returncode == 0, done.stderr
        self.start(*self.services)

    def _add_postgres(self):
        """Do what the image's entry point does."""
        command, environment = self.service("postgres")
        folder = Path(self.cleanup.enter_context(tempfile.TemporaryDirectory()))
        options = {"cwd": folder, "user": "postgres" if os.geteuid() == 0 else None}  # it refuses root
        (folder / "password").write_text(environment["POSTGRES_PASSWORD"])
        if options["user"]:
            shutil.chown(folder, options["user"])
            shutil.chown(folder / "password", options["user"])
        initdb = [servers.postgres_program("initdb"), "-D", "data", "-E", "UTF8", "--no-sync"]
        login = ["-U", environment["POSTGRES_USER"], "--pwfile", "password"]
        subprocess.run([*initdb, *login], check=True, capture_output=True, **options)
        (folder / "data" / "pg_hba.conf").write_text("host all all all scram-sha-256\n")
        place = ["-D", "data", "-h", self.address, "-p", str(self.ports["postgres"]), "-k", ""]
        command = [servers.postgres_program(command[0]), *command[1:], *place]
        self._add("postgres", command, environment, stop_signal=signal.SIGINT, **options)

    def _create_database(self):
        given = self.service("postgres")[1]
        login = {"user": given["POSTGRES_USER"], "password": given["POSTGRES_PASSWORD"], "dbname": "postgres"}

        def connection():
            with suppress(psycopg.OperationalError):
                return psycopg.connect(
                    host=self.address, port=self.ports["postgres"], autocommit=True, **login
                )

        with self.wait(connection) as server:
            server.execute(f"CREATE DATABASE {given['POSTGRES_DB']}")

    def flush_broker(self):
        with Redis.from_url(self.service("reconciler")[1]["COUCHSIDE_BROKER_URL"]) as broker:
            broker.flushall()

    def _couchside(self, arguments):
        return self._run([COUCHSIDE, *arguments], self.service("migrate")[1])
