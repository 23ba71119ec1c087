"""A worker that stops hearing the broker would look ready and do nothing. Have it restarted."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from db.database import Database
from db.heartbeats import BROKER, Service, missing_services, repeat
from db.schedule import next_job

log = logging.getLogger(__name__)
_LOOKS, _LOOK_SECONDS = 10, 4


class Watch:
    def __init__(self) -> None:
        self._awake: set[int] = set()
        self._missed = 0

    @contextmanager
    def awake(self) -> Iterator[None]:
        self._awake.add(thread := threading.get_ident())
        try:
            yield
        finally:
            self._missed = 0
            self._awake.remove(thread)

    def is_deaf(self, database: Database, service: Service) -> bool:
        """Look once more whether this worker sleeps through a job that it should have been woken for."""
        called = (
            not self._awake
            and next_job(database, service)
            and {Service.RECONCILER, BROKER}.isdisjoint(missing_services(database))
        )
        self._missed = self._missed + 1 if called else 0
        return self._missed >= _LOOKS

    def start(self, database: Database, service: Service, worker_pid: int) -> None:
        ended = threading.Event()

        def look() -> None:
            if self.is_deaf(database, service):
                log.error("the %s worker no longer hears the broker; ending it", service)
                os.kill(worker_pid, signal.SIGTERM)
                ended.set()

        threading.Thread(target=repeat, args=(look, _LOOK_SECONDS, ended), daemon=True).start()
