"""A kombu transport with no server. Kombu's own lets a reader see a half-written message."""

import time
import uuid
from pathlib import Path
from queue import Empty
from typing import Any

from kombu.transport import virtual
from kombu.utils.json import dumps, loads

POLL_SECONDS = 0.02


class Channel(virtual.Channel):
    """One folder per queue, and one file per message. A rename both publishes and takes a message."""

    def _folder(self, queue: str) -> Path:
        folder = Path(self.connection.client.transport_options["folder"], queue)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def _put(self, queue: str, message: Any, **_: Any) -> None:
        path = self._folder(queue) / f"{time.time_ns()}-{uuid.uuid4().hex}.part"
        try:
            path.write_text(dumps(message))
            path.rename(path.with_suffix(".json"))
        finally:
            path.unlink(missing_ok=True)

    def _get(self, queue: str, timeout: float | None = None) -> Any:
        for path in sorted(self._folder(queue).glob("*.json")):
            try:
                taken = path.rename(path.with_suffix(".taken"))
                text = taken.read_text()
                taken.unlink()
                return loads(text)
            except (FileNotFoundError, ValueError):  # another reader won, or a power cut emptied it
                continue
        raise Empty

    def _size(self, queue: str) -> int:
        return len(list(self._folder(queue).glob("*.json")))


class Transport(virtual.Transport):
    Channel = Channel
    polling_interval = POLL_SECONDS
    default_port = 0
    driver_type = driver_name = "folder"

    def drain_events(self, connection: Any, timeout: float | None = None) -> Any:
        # Celery acknowledges a task, and so takes the next, only between calls; it asks for 2 s.
        return super().drain_events(connection, min(timeout or POLL_SECONDS, POLL_SECONDS))
