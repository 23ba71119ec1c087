"""Where an object is safe between its arrival and its record.

A sender waits for each answer, so all that we do before it is one sync of a file in `incoming/`.
Objects are then filed and recorded in batches, and a listener that starts files what a crash left.
"""

import errno
import fcntl
import hashlib
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from couchside.dicom.framing import MAX_OBJECT_BYTES
from couchside.errors import InputError
from db.arrivals import Arrival, record_objects, record_refusal
from db.database import OUTAGES, Database
from db.files import checksum_of, has_room, patient_folder, sync

_PAUSE_SECONDS, _BATCH_SECONDS = 0.15, 2.0
_parsers = ThreadPoolExecutor(256, "parser")  # threads start only as they are needed


class TooLargeError(InputError):
    def __init__(self) -> None:
        super().__init__(f"the object is over the limit of {MAX_OBJECT_BYTES >> 20} MiB")


@dataclass(frozen=True)
class Spooled:
    """A file in the inbox. Its name holds its checksum and its sender."""

    path: Path

    @property
    def checksum(self) -> str:
        return self.path.name.split("-")[1]

    @property
    def sender(self) -> str:
        return bytes.fromhex(self.path.name.split("-")[2]).decode()

    def is_whole(self) -> bool:
        return "-" in self.path.name and checksum_of(self.path) == self.checksum


@dataclass(frozen=True)
class _Entry:
    file: Spooled
    arrival: Arrival
    since: float


class Inbox:
    """One process's folder in `incoming/`, which it holds a lock on for as long as it lives."""

    def __init__(self, database: Database, idle_seconds: float) -> None:
        self.database, self._idle_seconds = database, idle_seconds
        self.folder = database.files.make_folder("incoming") / uuid.uuid4().hex
        self._claim = self.folder.with_suffix(".lock").open("w")
        fcntl.flock(self._claim, fcntl.LOCK_EX)
        self.folder.mkdir(mode=0o700)
        sync(self.folder.parent)
        self._numbers = count()
        self._entries: list[_Entry] = []
        self._notes: list[Callable[[], None]] = []
        self._filing = threading.Lock()
        self.news = threading.Event()
        """Set by each note, such as that a transfer has ended."""

    def write(self, chunks: Iterable[bytes], sender: str) -> Spooled:
        """Write an object as it arrives. It is safe only after `sync`."""
        if not has_room(self.folder):
            raise OSError(errno.ENOSPC, "the disk is nearly full")
        path, digest, size = self.folder / f"{next(self._numbers):012}", hashlib.sha256(), 0
        try:
            with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                for chunk in chunks:
                    if (size := size + len(chunk)) > MAX_OBJECT_BYTES:
                        raise TooLargeError
                    file.write(chunk)
                    digest.update(chunk)
            return Spooled(path.rename(f"{path}-{digest.hexdigest()}-{sender.encode().hex()}"))
        except BaseException:
            path.unlink(missing_ok=True)
            raise

    def sync(self, file: Spooled, meanwhile: Callable[[], Arrival]) -> Arrival:
        """Wait for the disk while another thread parses.

        This way round, the sync has begun before the parser takes the interpreter's lock.
        """
        with file.path.open("rb", buffering=0) as opened:
            parsed = _parsers.submit(meanwhile)
            os.fsync(opened.fileno())
        sync(self.folder)
        return parsed.result()

    def add(self, file: Spooled, arrival: Arrival) -> None:
        self._entries.append(_Entry(file, arrival, time.monotonic()))

    def note(self, record: Callable[[], None]) -> None:
        """Have something recorded after the objects that are here now."""
        self._notes.append(record)
        self.news.set()

    def refuse(self, file: Spooled, cause: str, series_uid: str = "", sop_uid: str = "") -> None:
        """Keep an object's bytes apart, and make the refusal visible."""
        (name,) = self.database.files.adopt("refused", {file.checksum: file.path}).values()
        record_refusal(self.database, file.sender, cause, name, series_uid, sop_uid)
        file.path.unlink()

    def is_ripe(self) -> bool:
        """Whether to file now. A batch in the middle of a transfer would slow its sender down."""
        entries, moment = self._entries.copy(), time.monotonic()
        waited = entries and (
            moment > entries[-1].since + _PAUSE_SECONDS or moment > entries[0].since + _BATCH_SECONDS
        )
        return bool(waited or self._notes)

    def file_away(self) -> None:
        """File and record what is here. If the disk or the database fails, it stays for the next call."""
        with self._filing:
            notes = self._notes.copy()  # before the entries, which others may add to meanwhile
            entries = self._entries.copy()
            patients: dict[str, list[_Entry]] = {}
            for entry in entries:
                who = entry.arrival.header.identity
                patients.setdefault(patient_folder(who.patient_id, who.issuer), []).append(entry)
            for folder, own in patients.items():
                self._file(folder, own)
            for record in notes:
                record()
                self._notes.remove(record)

    def _file(self, folder: str, entries: list[_Entry]) -> None:
        names = self.database.files.adopt(folder, {entry.file.checksum: entry.file.path for entry in entries})
        arrivals = [replace(entry.arrival, file=names[entry.file.checksum]) for entry in entries]
        try:
            record_objects(self.database, arrivals, self._idle_seconds)
        except OUTAGES:
            raise
        except Exception as error:  # an object that can never be recorded must not hold up the rest
            if len(entries) > 1:
                for entry in entries:
                    self._file(folder, [entry])
                return
            header, cause = (
                entries[0].arrival.header,
                f"the object could not be recorded ({type(error).__name__})",
            )
            self.refuse(entries[0].file, cause, ascii(header.series_uid)[1:-1], ascii(header.sop_uid)[1:-1])
        for entry in entries:
            del self._entries[next(i for i, each in enumerate(self._entries) if each is entry)]
            entry.file.path.unlink(missing_ok=True)

    def take_leftovers(self) -> list[Spooled]:
        """Move here what ended processes left. A file that is not whole was never acknowledged."""
        found = []
        for folder in [
            path for path in self.folder.parent.iterdir() if path.is_dir() and path != self.folder
        ]:
            with folder.with_suffix(".lock").open("w") as claim, suppress(BlockingIOError, FileNotFoundError):
                fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
                for path in sorted(folder.iterdir()):
                    if Spooled(path).is_whole():
                        name = f"{next(self._numbers):012}-{path.name.split('-', 1)[1]}"
                        found.append(Spooled(path.rename(self.folder / name)))
                    else:
                        path.unlink()
                sync(self.folder)
                _remove(folder)
        return found

    def close(self) -> None:
        with self._claim:
            self.file_away()
            with suppress(OSError):  # an association is still writing; the next listener clears up
                _remove(self.folder)


def _remove(folder: Path) -> None:
    folder.rmdir()
    folder.with_suffix(".lock").unlink()
