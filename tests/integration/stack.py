"""A running Couchside, with a scanner and a planning system, however it was started."""

import json
import os
import re
import shutil
import signal
import ssl
import subprocess
import time
import uuid
from abc import ABC, abstractmethod
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import psutil

from cli.demo import free_ports
from couchside.simulation.course import save_files
from tests.helpers import dataset_of, wait_for

ROOT = Path(__file__).parents[2]
SERVICES = ("listener", "reconciler", "compute", "export", "review")
SCANNERS = ("SCANNER", *(f"LINAC{number}" for number in range(1, 11)))
PATIENCE = 180


def children_of(process, recursive=True):
    with suppress(psutil.NoSuchProcess):
        return process.children(recursive)
    return []


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def command_of(process):
    with suppress(psutil.NoSuchProcess):
        return process.cmdline()
    return []


class Stack(ABC):
    """A context manager: on entry everything is ready, and on exit nothing is left.

    A service's name is that in docker-compose.yml. Further compute workers are `compute-2` and so on.
    `settings` go into the settings file, and `environment` to Couchside's own processes.
    """

    servers = ("postgres", "redis")
    scheme = "https"

    def __init__(self, folder, workers=1, data=None, environment=None, **settings):
        self.folder, self.settings, self.environment = Path(folder), settings, environment or {}
        self.data, self.exchange = Path(data or self.folder / "data"), self.folder / "exchange"
        self.site = self.folder / "site" / "etc"
        self.workers = ["compute", *(f"compute-{number}" for number in range(2, workers + 1))]
        self.services = [*SERVICES, *self.workers[1:]]
        self.dicom_port, self.http_port = free_ports(2)
        self.cleanup = ExitStack()

    def __enter__(self):
        with ExitStack() as undo:
            undo.callback(self.cleanup.close)
            (self.exchange / "received").mkdir(parents=True)
            setup = [ROOT / "deploy" / "setup.sh", "localhost", "UTC"]
            subprocess.run(setup, cwd=self.folder, check=True, capture_output=True)
            self.http = self.cleanup.enter_context(
                httpx.Client(
                    base_url=f"{self.scheme}://127.0.0.1:{self.http_port}",
                    verify=ssl.create_default_context(cafile=self.site / "page.crt"),
                    timeout=60,
                    trust_env=False,
                )
            )
            self._bring_up()
            self.wait_ready()
            self.couchside("users", "add", "tester", "--role", "admin", "--no-password")
            token = self.couchside("users", "token", "tester", "tests").strip()
            self.http.headers["Authorization"] = f"Bearer {token}"
            undo.pop_all()
        return self

    def __exit__(self, *_):
        self.cleanup.close()

    def _write_settings(self, scanner_addresses, planning_address):
        usual = {
            "allowed_senders": [f"{title}@{address}" for title in SCANNERS for address in scanner_addresses],
            "send_to": f"TPS@{planning_address}",
        }
        self.settings = usual | self.settings
        self.configure()

    def configure(self, **changes):
        """Change the settings file. A service reads it when it starts. A table's key is `"table.key"`."""
        self.settings = {k: v for k, v in (self.settings | changes).items() if v is not None}
        lines = (f"{key} = {json.dumps(value, default=str)}\n" for key, value in self.settings.items())
        (self.site / "couchside.toml").write_text("".join(lines))

    # The scanner

    def send(self, files, scanner="SCANNER"):
        """Send over one association with DCMTK, and return each status. They end where the link broke."""
        folder = save_files(files, self.exchange / "outgoing" / uuid.uuid4().hex)
        names = [str(path.relative_to(self.exchange)) for path in sorted(folder.iterdir())]
        options = ["--debug", "--no-halt", "--required", "-aet", scanner, "-aec", "COUCHSIDE"]
        done = subprocess.run(
            [*self._storescu(), *options, *names],
            cwd=self.exchange,
            env=os.environ | {"TCP_NODELAY": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        shutil.rmtree(folder)
        return [int(status, 16) for status in re.findall(rb"DIMSE Status +: 0x(\w{4})", done.stdout)]

    def store(self, files, scanner="SCANNER"):
        assert self.send(files, scanner) == [0] * len(files), self.logs()

    # The planning system

    def answer(self, status=0, delay=0):
        """Set its answer to a C-STORE. It keeps the object first, and a new call cuts a delay short."""
        part = self.exchange / "answer.part"
        part.write_text(json.dumps({"status": status, "delay": delay}))
        part.rename(part.with_suffix(".json"))

    def received_files(self):
        return sorted((self.exchange / "received").glob("*.dcm"))

    def received(self, patient_id=None):
        """Return what it has accepted, in order, repeats included."""
        datasets = (dataset_of(path.read_bytes()) for path in self.received_files())
        return [each for each in datasets if patient_id in (None, each.PatientID)]

    # The API

    def get(self, path, **query):
        return self.http.get(path, params=query).raise_for_status().json()

    def cases(self, patient_id=None):
        """Return the queue's rows, oldest first."""
        search, found = {"q": patient_id} if patient_id else {}, []
        while True:
            page = self.get("/api/cases", list="all", limit=500, offset=len(found), **search)
            found += page["cases"]
            if not page["more"]:
                return found[::-1]

    def case(self, patient_id=None, **wanted):
        """Wait, through any outage, for a row that has these values, and return it."""

        def found():
            with suppress(httpx.HTTPError):
                return next((row for row in self.cases(patient_id) if row | wanted == row), None)

        return self.wait(found)

    def wait(self, condition, seconds=PATIENCE, pause=0.1):
        """Return the condition's first true value. Giving up shows the logs."""
        try:
            return wait_for(lambda: condition() or time.sleep(pause), seconds)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.logs()[-20_000:]}") from None

    def is_ready(self):
        with suppress(httpx.TransportError):
            return self.http.get("/readyz").status_code == 200
        return False

    def wait_ready(self, *names):
        """Wait for these services' present processes, or for all: /readyz can outlast a killed one."""
        for name in names or (*self.servers, "planning", *self.services):
            self.wait(lambda name=name: self._is_up(name))
        if not names:
            self.wait(self.is_ready)

    # Processes

    def process(self, name, child=False):
        """Return a service's main process, or the child in which a worker runs its jobs."""

        def found():
            main = self._main(name)
            if main is None or not child:
                return main
            return next((p for p in children_of(main) if "spawn_main" in " ".join(command_of(p))), None)

        return self.wait(found)

    def signal(self, name, number, child=False, alone=False):
        """Signal all of a service's processes, only a worker's `child`, or its main process `alone`."""
        main = self.process(name, child)
        processes = [main] if child or alone else [main, *children_of(main)]
        self._signal(name, processes, number)
        return processes

    def kill(self, *names, child=False, alone=False):
        """SIGKILL. The restart policy, or the worker's parent, brings back what died."""
        for process in [each for name in names for each in self.signal(name, signal.SIGKILL, child, alone)]:
            self.wait(lambda process=process: is_gone(process), pause=0)

    def pause(self, name, child=False):
        self.signal(name, signal.SIGSTOP, child)

    def resume(self, name):
        self.signal(name, signal.SIGCONT)

    def restart(self, *names):
        self.stop(*names)
        self.start(*names)

    def couchside(self, *arguments, check=True):
        """Run a command with the services' settings. Return its output, or without `check` its process."""
        done = self._couchside([str(each) for each in arguments])
        assert not (check and done.returncode), done.stderr
        return done.stdout if check else done

    @abstractmethod
    def stop(self, *names):
        """Stop in good order, until `start`, and return the exit statuses."""

    @abstractmethod
    def start(self, *names):
        """Start without waiting: see `wait_ready`."""

    @abstractmethod
    def flush_broker(self):
        """Lose every message."""

    @abstractmethod
    def logs(self, *names):
        """Return all that these services have written, or all of Couchside's own."""

    @abstractmethod
    def _bring_up(self): ...

    @abstractmethod
    def _is_up(self, name): ...

    @abstractmethod
    def _main(self, name): ...

    @abstractmethod
    def _signal(self, name, processes, number): ...

    @abstractmethod
    def _storescu(self): ...

    @abstractmethod
    def _couchside(self, arguments): ...
