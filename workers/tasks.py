"""The one Celery task: take the most urgent job, keep its lease, and run it."""

import logging
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any

from celery import shared_task
from celery.signals import setup_logging, worker_process_init, worker_process_shutdown, worker_ready

from couchside.errors import CouchsideError
from couchside.logs import configure_logging
from couchside.settings import Settings, load_settings
from db import jobs
from db.database import OUTAGES, Database, outage_cause
from db.heartbeats import PAUSE_SECONDS, Service, announce, attempt
from db.models import JobKind
from db.schedule import next_job
from workers.app import TASK
from workers.calling import NoAnswerError, PeerError
from workers.compare import compare
from workers.export import export
from workers.watch import Watch

log = logging.getLogger(__name__)
_OF_A_CASE = (JobKind.ADAPT, JobKind.VIEW, JobKind.COMPARE)
_watch = Watch()


class SpoiltError(Exception):
    """A job failed in a way that may have spoilt its process, as any error on a GPU does."""


@cache
def _context() -> tuple[Settings, Database]:
    settings = load_settings()
    return settings, Database(settings)


@setup_logging.connect
def _keep_our_logging(**_: Any) -> None:
    configure_logging(_context()[0].log_format)


@worker_process_init.connect
def _start_computing(**_: Any) -> None:
    """Only a compute worker has a child process."""
    settings, database = _context()
    configure_logging(settings.log_format)
    try:
        from workers import compute

        compute.warm(settings)
    except Exception as error:  # Celery would carry on, and fail every case
        log.error("%s", error, exc_info=not isinstance(error, CouchsideError))
        os.kill(os.getppid(), signal.SIGTERM)
        os._exit(1)
    _watch.start(database, Service.COMPUTE, os.getppid())
    leave = announce(database, Service.COMPUTE)
    worker_process_shutdown.connect(lambda **_: leave(), weak=False)  # the child runs no exit handlers


@worker_ready.connect
def _start_exporting(sender: Any, **_: Any) -> None:
    if Service.EXPORT in sender.app.amqp.queues.consume_from:
        _watch.start(database := _context()[1], Service.EXPORT, os.getpid())
        announce(database, Service.EXPORT)


@shared_task(name=TASK)
def run_job(service: str) -> None:
    settings, database = _context()

    def take() -> None:
        try:
            while (job_id := next_job(database, Service(service))) and not perform(
                settings, database, job_id
            ):
                pass  # another worker was quicker, or it is no longer wanted
        except SpoiltError:
            if service == Service.COMPUTE:
                os._exit(1)  # Celery starts a fresh child, so that the next case does not pay for this one

    with _watch.awake():
        if not attempt(take):
            time.sleep(PAUSE_SECONDS)


def perform(settings: Settings, database: Database, job_id: int) -> bool:
    """Make one attempt at a job, and record how it ended. Return False if it was not to be had."""
    with database.write() as session:
        lease = jobs.claim(session, job_id, settings.lease_seconds)
    if lease is None:
        return False
    fail = partial(_fail, database, lease)
    with _kept(settings, database, lease):
        try:
            _run(settings, database, lease)
        except (CouchsideError, PeerError) as error:
            fail(str(error), retry=isinstance(error, PeerError), unsent=not isinstance(error, NoAnswerError))
        except OUTAGES as error:
            fail(outage_cause(error), retry=True, outage=True)
        except Exception as error:
            log.exception("job %d (%s %d) failed", job_id, lease.kind, lease.subject_id, extra=_about(lease))
            fail(_cause(error), retry=True)
            raise SpoiltError from error
    return True


def _run(settings: Settings, database: Database, lease: jobs.Lease) -> None:
    if lease.kind is JobKind.EXPORT:
        export(settings, database, lease)
    elif lease.kind is JobKind.COMPARE:
        compare(settings, database, lease)
    else:
        from workers import compute

        compute.JOBS[lease.kind](settings, database, lease)


def _about(lease: jobs.Lease) -> dict[str, int]:
    return {"case": lease.subject_id} if lease.kind in _OF_A_CASE else {}


def _cause(error: Exception) -> str:
    """Torch's allocator for the CPU raises a plain `RuntimeError`, and CuPy's a `MemoryError`."""
    if isinstance(error, MemoryError) or any(w in str(error) for w in ("out of memory", "allocate memory")):
        return "its worker ran out of memory"
    return f"an internal error ({type(error).__name__}); see the log"


def _fail(database: Database, lease: jobs.Lease, cause: str, **how: bool) -> None:
    """Wait out an outage: a lease that ran out instead would count against the job."""
    while True:
        try:
            with database.write() as session:
                return jobs.fail(session, lease, cause, **how)
        except OUTAGES:
            time.sleep(PAUSE_SECONDS)


@contextmanager
def _kept(settings: Settings, database: Database, lease: jobs.Lease) -> Iterator[None]:
    """Renew the lease during the block, and end the process if that takes over `job_seconds`."""
    done, deadline = threading.Event(), time.monotonic() + settings.job_seconds

    def renew() -> None:
        with database.write() as session:
            jobs.renew(session, lease, settings.lease_seconds)

    def keep() -> None:
        while not done.wait(min(settings.lease_seconds / 4, deadline - time.monotonic())):
            if time.monotonic() >= deadline:
                cause = f"it took over {settings.job_seconds:g} s"
                log.error("job %d: %s; ending its worker", lease.job_id, cause, extra=_about(lease))
                with suppress(Exception), database.write() as session:  # or else its lease runs out
                    jobs.fail(session, lease, cause, retry=True)
                os._exit(1)
            attempt(renew)

    threading.Thread(target=keep, daemon=True).start()
    try:
        yield
    finally:
        done.set()
