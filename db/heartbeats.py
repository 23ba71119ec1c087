"""Which services are alive."""

import atexit
import logging
import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from enum import StrEnum

from sqlalchemy import delete, or_, select

from db.database import OUTAGES, Database, outage_cause
from db.models import Heartbeat, clock

log = logging.getLogger(__name__)
_BEAT_SECONDS = 3.0
PAUSE_SECONDS = 1.0
"""After an error."""
BROKER = "broker"


class Service(StrEnum):
    LISTENER = "listener"
    RECONCILER = "reconciler"
    COMPUTE = "compute"
    EXPORT = "export"
    WEB = "web"


def attempt(action: Callable[[], object]) -> bool:
    """Return whether an action that can be tried again went well, and log why if not."""
    try:
        action()
    except OUTAGES as error:
        log.warning("%s; trying again", outage_cause(error))
    except Exception:
        log.exception("a step failed, and will be tried again")
    else:
        return True
    return False


def repeat(action: Callable[[], object], seconds: float, stop: threading.Event) -> None:
    """Call `action` until stopped. An error, such as a database restart, only delays the next call."""
    while not stop.is_set():
        stop.wait(seconds if attempt(action) else max(seconds, PAUSE_SECONDS))


def announce(
    database: Database, service: Service, lacks: Callable[[], str | None] = lambda: None
) -> Callable[[], None]:
    """Show this process as ready until it ends, or calls what is returned.

    `lacks` names what it cannot reach.
    """
    host, pid, left = socket.gethostname(), os.getpid(), threading.Event()

    def beat() -> None:
        with database.write() as session:
            mine = (Heartbeat.host == host) & (Heartbeat.pid == pid)
            # A host that is cut off may have some of them locked.
            old = select(Heartbeat.id).where(or_(mine, Heartbeat.expires_at < clock()))
            session.execute(delete(Heartbeat).where(Heartbeat.id.in_(old.with_for_update(skip_locked=True))))
            if not left.is_set():
                until = clock(5 * _BEAT_SECONDS)
                session.add(Heartbeat(service=service, host=host, pid=pid, lacks=lacks(), expires_at=until))

    def leave() -> None:
        left.set()
        beating.join()
        with suppress(*OUTAGES):  # then it expires
            beat()

    beating = threading.Thread(target=repeat, args=(beat, _BEAT_SECONDS, left), daemon=True)
    beating.start()
    atexit.register(leave)
    return leave


def forget(database: Database, service: Service) -> None:
    """Drop what an earlier process of this service on this host left behind."""
    with database.write() as session:
        session.execute(delete(Heartbeat).filter_by(service=service, host=socket.gethostname()))


def missing_services(database: Database) -> list[str]:
    """Return the services that are not running, and then what those that are cannot reach."""
    with database.read() as session:
        beats = session.scalars(select(Heartbeat).where(Heartbeat.expires_at > clock())).all()
    alive = {beat.service for beat in beats}
    return [*(s for s in Service if s not in alive), *sorted({beat.lacks for beat in beats if beat.lacks})]
