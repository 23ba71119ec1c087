"""Run every service on one machine, and restart any that dies."""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

from sqlalchemy.exc import SQLAlchemyError

from cli.serve import SERVICES
from cli.service import begin, reach_broker
from couchside.errors import CouchsideError
from couchside.settings import Settings
from db.database import Database
from db.heartbeats import Service, forget, missing_services
from db.users import list_users

log = logging.getLogger(__name__)
_DRAIN_SECONDS = 30
_SUBCOMMANDS = {Service(service): name for name, service in SERVICES.items()}


class Supervisor:
    """A context manager: on entry every service is ready, and on exit none is left."""

    def __init__(self, settings: Settings, stop: threading.Event | None = None) -> None:
        self.settings, self.database = settings, Database(settings)
        self.stop = stop or threading.Event()
        self.children: dict[Service, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> "Supervisor":
        os.umask(0o077)
        self.database.migrate()
        reach_broker(self.settings)
        try:
            for service in Service:
                forget(self.database, service)
            for service in Service:
                self._start(service)
            while missing_services(self.database) and not self.stop.wait(0.1):
                if ended := self._ended():
                    raise CouchsideError(f"the {ended[0]} service could not start; its message is above")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        """Let running jobs finish, within reason."""
        for child in self.children.values():
            child.terminate()
        deadline = time.monotonic() + _DRAIN_SECONDS
        for child in self.children.values():
            with suppress(subprocess.TimeoutExpired):
                child.wait(max(deadline - time.monotonic(), 0))
            _clear_away(child)
        self.database.engine.dispose()

    def watch(self) -> None:
        while not self.stop.wait(1):
            for service in self._ended():
                log.warning(
                    "the %s service ended with status %s; restarting it",
                    service,
                    self.children[service].returncode,
                )
                _clear_away(self.children[service])
                with suppress(SQLAlchemyError):  # then its heartbeat expires by itself
                    forget(self.database, service)
                self._start(service)

    def _ended(self) -> list[Service]:
        return [service for service, child in self.children.items() if child.poll() is not None]

    def _start(self, service: Service) -> None:
        inherited = {
            key: value for key, value in os.environ.items() if not key.upper().startswith("COUCHSIDE_")
        }
        # -P keeps a `db` or `cli` folder in the working directory from shadowing ours.
        self.children[service] = subprocess.Popen(
            [sys.executable, "-P", "-m", "cli", _SUBCOMMANDS[service], "--supervised"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,  # only Celery's banners; logs go to stderr
            env=inherited | self.settings.to_environment(),
            start_new_session=True,
        )


def _clear_away(child: subprocess.Popen[bytes]) -> None:
    """End a service together with its own children."""
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    child.communicate()


def serve(settings: Settings) -> None:
    stop = begin(settings)
    with Supervisor(settings, stop) as supervisor:
        if not stop.is_set():
            log.info(
                "ready: %s@%s:%d, results go to %s, data is in %s",
                settings.ae_title,
                settings.dicom_host,
                settings.dicom_port,
                ", ".join(
                    each.address + " (shadow mode: not sent)" * each.shadow
                    for each in settings.all_destinations.values()
                )
                or "no destination",
                settings.data,
            )
            log.info("the review page is at %s", settings.page_url)
            if not list_users(supervisor.database):
                log.warning("no one can log in yet: run `couchside users add NAME --role admin`")
        supervisor.watch()
