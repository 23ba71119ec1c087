"""The one Celery task: claim a job, keep its lease, and run it."""

import logging
import os
import signal
import threading
from functools import cache
from typing import Any

from celery import shared_task
from celery.signals import setup_logging, worker_process_init

from couchside.errors import CouchsideError
from couchside.logs import configure_logging
from couchside.settings import Settings, load_settings
from db import jobs
from db.database import Database
from db.heartbeats import Service, announce, repeat
from db.models import JobKind
from workers.app import SERVICE_VARIABLE, TASK
from workers.calling import PeerError
from workers.compare import compare
from workers.export import export

log = logging.getLogger(__name__)


@cache
def _context() -> tuple[Settings, Database]:
    settings = load_settings()
    return settings, Database(settings)


@setup_logging.connect
def _keep_our_logging(**_: Any) -> None:
    configure_logging()


@worker_process_init.connect
def _warm_up(**_: Any) -> None:
    configure_logging()
    settings, database = _context()
    service = Service(os.environ[SERVICE_VARIABLE])
    if service is Service.COMPUTE:
        try:
            from workers import compute

            compute.warm(settings)
        except Exception as error:  # Celery would carry on, and fail every case
            log.error("%s", error, exc_info=not isinstance(error, CouchsideError))
            os.kill(os.getppid(), signal.SIGTERM)
            return
    announce(database, service)


@shared_task(name=TASK)
def run_job(job_id: int) -> None:
    perform(*_context(), job_id)


def perform(settings: Settings, database: Database, job_id: int) -> None:
    with database.write() as session:
        lease = jobs.claim(session, job_id, settings.lease_seconds)
    if lease is None:
        return

    def renew() -> None:
        with database.write() as session:
            jobs.renew(session, lease, settings.lease_seconds)

    done = threading.Event()
    threading.Thread(target=repeat, args=(renew, settings.lease_seconds / 4, done), daemon=True).start()
    try:
        if lease.kind is JobKind.EXPORT:
            export(settings, database, lease)
        elif lease.kind is JobKind.COMPARE:
            compare(settings, database, lease)
        else:
            from workers import compute

            work = {
                JobKind.PREPARE: compute.prepare,
                JobKind.ADAPT: compute.adapt,
                JobKind.VIEW: compute.view,
            }
            work[lease.kind](settings, database, lease)
    except Exception as error:
        explained = isinstance(error, CouchsideError | PeerError)
        if not explained:
            log.exception("job %d (%s %d) failed", job_id, lease.kind, lease.subject_id)
        cause = str(error) if explained else f"an internal error ({type(error).__name__}); see the log"
        with database.write() as session:
            jobs.fail(session, lease, cause, retry=not isinstance(error, CouchsideError))
    finally:
        done.set()
