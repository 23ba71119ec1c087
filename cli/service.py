"""One service in its own process: in a container, under systemd, or as a child of the supervisor."""

import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable

from sqlalchemy import select

from couchside.errors import CouchsideError, InputError, UnavailableError
from couchside.logs import configure_logging
from couchside.settings import Settings
from db.database import Database
from db.heartbeats import Service
from db.installation import require_own_folder
from db.models import Heartbeat, clock

log = logging.getLogger(__name__)
_RETRY_SECONDS = 1.0


def _end_with_supervisor() -> None:
    """Our input is a pipe that only the supervisor holds, so it closes however that ends."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def _when_told_to_stop(action: Callable[[], None]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: action())


def begin(settings: Settings) -> threading.Event:
    """Make this process a service's, and return the event that SIGINT or SIGTERM sets."""
    os.umask(0o077)
    configure_logging(settings.log_format)
    stop = threading.Event()
    _when_told_to_stop(stop.set)
    return stop


def reach_broker(settings: Settings) -> None:
    if not settings.broker_url:
        return
    from redis import Redis, RedisError

    try:
        with Redis.from_url(settings.broker_url, socket_timeout=5, retry=None) as broker:
            broker.ping()
    except RedisError as error:
        raise UnavailableError(f"cannot reach the broker: {error}") from None


def _wait_until(reach: Callable[[], None], stop: threading.Event) -> bool:
    """Return False if told to stop first. Each new cause is logged once."""
    cause = ""
    while not stop.is_set():
        try:
            reach()
        except UnavailableError as error:
            if cause != str(error):
                log.warning("%s; waiting for it", cause := str(error))
            stop.wait(_RETRY_SECONDS)
        else:
            return True
    return False


def migrate(settings: Settings) -> None:
    stop = begin(settings)
    if not _wait_until(Database(settings).migrate, stop):
        raise UnavailableError("stopped before the database answered")
    log.info("the database is migrated to this release")


def _is_ready_for(service: Service, settings: Settings, stop: threading.Event) -> bool:
    database = Database(settings)
    if not _wait_until(database.require_tables, stop):
        return False
    require_own_folder(database)  # a worker with a folder of its own would fail every case that it took
    database.engine.dispose()
    if not os.access(settings.data, os.W_OK):
        raise InputError(f"this user cannot write to the data folder {settings.data}")
    return service in (Service.LISTENER, Service.WEB) or _wait_until(lambda: reach_broker(settings), stop)


def run(service: Service, settings: Settings, supervised: bool) -> None:
    stop = begin(settings)
    if supervised:
        threading.Thread(target=_end_with_supervisor, daemon=True).start()
    if service not in (Service.LISTENER, Service.RECONCILER):
        # uvicorn and Celery take the signals over, and would miss one that came before.
        _when_told_to_stop(sys.exit)
    if not _is_ready_for(service, settings, stop):
        return
    if service is Service.LISTENER:
        from dicom_listener.server import listen

        listen(settings, stop)
    elif service is Service.RECONCILER:
        from workers.reconciler import run_reconciler

        run_reconciler(settings, stop)
    elif service is Service.WEB:
        from review.app import serve_web

        serve_web(settings)
    else:
        from workers.app import work

        os.environ.update(settings.to_environment())  # the worker's child sees no options
        # Torch's threads otherwise spin for long while they wait, on cores that the listener needs too.
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")
        work(settings, service)


def check_health(service: Service, settings: Settings) -> None:
    database = Database(settings)
    database.require_tables()
    beating = select(Heartbeat.pid).filter_by(service=service, host=socket.gethostname())
    with database.read() as session:
        if session.scalar(beating.where(Heartbeat.expires_at > clock())) is None:
            raise CouchsideError(f"no {service} service is ready on this host")
