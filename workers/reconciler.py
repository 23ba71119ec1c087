"""Publish the jobs that are due, again if a message may be lost, take back expired leases, and alert."""

import threading
from functools import partial

from celery import Celery
from kombu.exceptions import OperationalError

from couchside.errors import InputError
from couchside.settings import Settings
from db import jobs
from db.database import Database
from db.heartbeats import Service, announce, repeat
from db.models import JobState
from workers.alerts import send_alerts
from workers.app import QUEUES, TASK, make_app


def reconcile(app: Celery, database: Database, republish_seconds: float) -> None:
    with database.read() as session:
        found = jobs.needing_attention(session, republish_seconds)
    for job in found:
        if job.state is JobState.DUE:
            app.send_task(TASK, [job.id], queue=str(QUEUES[job.kind]))
        with database.write() as session:
            if job.state is JobState.DUE:
                jobs.mark_published(session, job)
            else:
                jobs.expire(session, job.id)


def run_reconciler(settings: Settings, stop: threading.Event) -> None:
    database, app = Database(settings), make_app(settings)
    with app.connection_for_write() as connection:
        try:
            connection.ensure_connection(max_retries=2)
        except OperationalError as error:
            raise InputError(f"cannot reach the broker: {error}") from None
    announce(database, Service.RECONCILER)
    # In a thread of its own, so that a slow webhook delays no job.
    threading.Thread(
        target=repeat, args=(partial(send_alerts, settings, database), 0.5, stop), daemon=True
    ).start()
    repeat(partial(reconcile, app, database, settings.lease_seconds), 0.04, stop)
