"""What the stacks without containers share: processes on this machine, and a restart policy."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
from sqlalchemy import select
from sqlalchemy.exc import SQLAlchemyError

from couchside.settings import Settings
from db.database import Database
from db.models import Heartbeat, now
from tests import servers
from tests.helpers import program
from tests.integration.stack import Stack, children_of

COUCHSIDE = str(Path(sys.executable).with_name("couchside"))
PLANNING_SYSTEM = str(Path(__file__).with_name("planning_system.py"))


def outer_environment():
    """Without the variables that could point a test at a clinic's database."""
    return {key: value for key, value in os.environ.items() if not key.upper().startswith("COUCHSIDE_")}


class Program:
    """Restarted as Docker would: after 0.1 s, then twice as long each time, unless it lasted 10 s."""

    def __init__(self, command, environment, log, stop_signal=signal.SIGTERM, **options):
        self.command, self.environment, self.log = command, environment, log
        self.stop_signal, self.options = stop_signal, options
        self.popen, self._keeper = None, None
        self._stopping, self._lock = threading.Event(), threading.Lock()

    def _launch(self):
        with self.log.open("a") as log:
            self.popen = subprocess.Popen(
                self.command,
                env=outer_environment() | self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **self.options,
            )

    def _keep(self):
        pause = 0.05
        while True:
            began = time.monotonic()
            self.popen.wait()
            pause = 0.1 if time.monotonic() - began > 10 else min(2 * pause, 5)
            self._stopping.wait(pause)
            with self._lock:
                if self._stopping.is_set():
                    return
                self._launch()

    def start(self):
        if self._keeper is None:
            self._stopping.clear()
            self._launch()
            self._keeper = threading.Thread(target=self._keep, daemon=True)
            self._keeper.start()

    @property
    def process(self):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self.popen.pid) if self.popen and self.popen.returncode is None else None

    def ask_to_stop(self):
        with self._lock:
            self._stopping.set()
        if self._keeper:
            self.popen.send_signal(self.stop_signal)

    def stop(self, grace_seconds):
        """Return the exit status."""
        if self._keeper:
            self._keeper.join(grace_seconds)
            if process := self.process:
                send_signal([process, *children_of(process)], signal.SIGKILL)
            self._keeper.join()
            self._keeper = None
        return self.popen and self.popen.returncode


def send_signal(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


class LocalStack(Stack):
    """`programs` has what is started, by name, and `database` is there for a test that must look inside."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.programs, self.ports = {}, {"planning": servers.free_port()}
        self.address = "127.0.0.1"  # of PostgreSQL and Redis

    def _add(self, name, command, environment, **options):
        self.programs[name] = Program(command, environment, self.folder / f"{name}.log", **options)
        self.cleanup.callback(self._end, name)

    def _end(self, name):
        """Only PostgreSQL leaves something behind, its shared memory, if it is killed."""
        if process := self.programs[name].process:
            send_signal([process, *children_of(process)], signal.SIGCONT)
        self.programs[name].ask_to_stop()
        self.programs[name].stop(30 if name == "postgres" else 0)

    def _open_database(self, url):
        self.database = Database(Settings(data=self.data, database_url=url))
        self.cleanup.callback(self.database.engine.dispose)

    def stop(self, *names):
        for name in names:
            self.programs[name].ask_to_stop()
        return [self.programs[name].stop(60) for name in names]

    def start(self, *names):
        for name in names:
            self.programs[name].start()

    def logs(self, *names):
        paths = (self.folder / f"{name}.log" for name in names or self.services)
        return "".join(path.read_text(errors="replace") for path in paths if path.exists())

    def _is_up(self, name):
        if (main := self._main(name)) is None:
            return False
        if name in ("planning", "redis"):
            return servers.listens(self.ports[name], self.address if name == "redis" else "127.0.0.1")
        with suppress(SQLAlchemyError), self.database.read() as session:
            beating = set(session.scalars(select(Heartbeat.pid).where(Heartbeat.expires_at > now())))
            return name == "postgres" or any(each.pid in beating for each in [main, *children_of(main)])
        return False

    def _main(self, name):
        return self.programs[name].process

    def _signal(self, name, processes, number):
        send_signal(processes, number)

    def _storescu(self):
        return [program("storescu"), "127.0.0.1", str(self.dicom_port)]

    def _run(self, command, environment):
        environment = outer_environment() | environment
        return subprocess.run(command, env=environment, input="", capture_output=True, text=True)
