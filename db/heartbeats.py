"""Which services are alive."""

import logging
import os
import socket
import threading
from collections.abc import Callable
from enum import StrEnum

from sqlalchemy import delete, or_, select

from db.database import Database
from db.models import Heartbeat, now

log = logging.getLogger(__name__)
_BEAT_SECONDS = 3.0


class Service(StrEnum):
    LISTENER = "listener"
    RECONCILER = "reconciler"
    COMPUTE = "compute"
    EXPORT = "export"
    WEB = "web"


def repeat(action: Callable[[], None], seconds: float, stop: threading.Event) -> None:
    """Call `action` until stopped. An error, such as a database restart, only delays the next call."""
    while not stop.is_set():
        try:
            action()
        except Exception:
            log.exception("%s failed, and will be tried again", getattr(action, "__name__", "a step"))
            stop.wait(2)
        stop.wait(seconds)


def announce(database: Database, service: Service) -> None:
    """Show this process as ready for as long as it lives."""
    me = {"service": service, "host": socket.gethostname(), "pid": os.getpid()}

    def beat() -> None:
        with database.write() as session:
            mine = (Heartbeat.host == me["host"]) & (Heartbeat.pid == me["pid"])
            session.execute(delete(Heartbeat).where(or_(mine, Heartbeat.expires_at < now())))
            session.add(Heartbeat(**me, expires_at=now(5 * _BEAT_SECONDS)))

    threading.Thread(target=repeat, args=(beat, _BEAT_SECONDS, threading.Event()), daemon=True).start()


def forget(database: Database, service: Service) -> None:
    """Drop what an earlier process of this service on this host left behind."""
    with database.write() as session:
        session.execute(delete(Heartbeat).filter_by(service=service, host=socket.gethostname()))


def missing_services(database: Database) -> list[Service]:
    with database.read() as session:
        alive = set(session.scalars(select(Heartbeat.service).where(Heartbeat.expires_at > now())))
    return [service for service in Service if service not in alive]
