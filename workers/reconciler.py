"""Wake the workers when there is a job, take back expired leases, alert, and clear up."""

import logging
import threading
import time
from functools import partial

from couchside.errors import one_line
from couchside.settings import Settings
from db import jobs
from db.database import OUTAGES, Database
from db.heartbeats import BROKER, PAUSE_SECONDS, Service, announce, repeat
from db.leftovers import sweep
from db.retention import tidy
from db.schedule import survey
from workers.alerts import send_alerts
from workers.app import TASK, make_app

log = logging.getLogger(__name__)
_POLL_SECONDS = 0.025


class Broker:
    """A message only wakes a worker, which then takes the most urgent job in the database.

    So one waiting message is enough, and if it is lost, or taken by a worker that dies, the queue is
    empty and gets another.
    """

    def __init__(self, settings: Settings) -> None:
        self._app = make_app(settings)
        self._connection = self._app.connection_for_write()
        self._next_ping = 0.0
        self.error: str | None = None

    def wake(self, services: list[Service]) -> None:
        """Even with no one to wake, ask the broker now and then, to know whether it is there."""
        if time.monotonic() < self._next_ping and (self.error or not services):
            return
        try:
            channel = self._connection.ensure_connection(max_retries=0).default_channel
            for service in services or [Service.COMPUTE]:
                if not channel.queue_declare(str(service)).message_count and services:
                    self._app.send_task(TASK, [service], queue=str(service), connection=self._connection)
        except Exception as error:  # each transport has errors of its own
            if self.error is None:
                log.warning("cannot reach the broker: %s", one_line(error))
            self.error = one_line(error)
            self._connection.collect()
            self._connection = self._app.connection_for_write()
        else:
            self.error = None
        self._next_ping = time.monotonic() + PAUSE_SECONDS


class Reconciler:
    def __init__(self, settings: Settings, database: Database) -> None:
        self.settings, self.database, self.broker = settings, database, Broker(settings)
        self._grace_ends = 0.0

    def step(self) -> None:
        try:
            wanted, expired = survey(self.database)
            for job_id in expired if time.monotonic() > self._grace_ends else []:
                with self.database.write() as session:
                    jobs.expire(session, job_id)
        except OUTAGES:
            # No worker could renew its lease meanwhile, and each gets the time to.
            self._grace_ends = time.monotonic() + PAUSE_SECONDS + self.settings.lease_seconds / 2
            raise
        self.broker.wake(wanted)


def run_reconciler(settings: Settings, stop: threading.Event) -> None:
    database = Database(settings)
    reconciler = Reconciler(settings, database)
    reconciler.broker.wake([])
    announce(database, Service.RECONCILER, lambda: reconciler.broker.error and BROKER)
    # Each in a thread of its own, so that a slow webhook or disk delays no job.
    for chore, seconds in ((send_alerts, 0.5), (tidy, 600), (sweep, 3600)):
        action = partial(chore, settings, database)
        threading.Thread(target=repeat, args=(action, seconds, stop), daemon=True).start()
    repeat(reconciler.step, _POLL_SECONDS, stop)
