"""The mark that ties a data folder to its database, so that neither is used with another's."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from sqlalchemy import inspect, select
from sqlalchemy.orm import Session

from couchside.errors import InputError
from db.files import PART, FileStore, sync
from db.models import Installation

if TYPE_CHECKING:
    from db.database import Database

MARK, RESTORING, _LOCK = "installation", "restoring", "maintenance.lock"


def was_restored(session: Session, series_id: int) -> bool:
    """Its contours may have been sent after the backup was made."""
    return series_id <= session.scalars(select(Installation.restored_series)).one()


def _require_mark(own: Installation, files: FileStore) -> None:
    if (files.root / RESTORING).exists():
        raise InputError(f"a restore into {files.root} has not finished: run it again")
    if not (mark := files.root / MARK).exists():
        raise InputError(
            f"{files.root} is not this database's data folder: mount that, or give the settings of `serve`"
        )
    if mark.read_text() != own.name:
        raise InputError(
            f"the data folder {files.root} belongs to another database: give the settings of `serve`"
        )


def write_whole(path: Path, text: str) -> None:
    """After a crash, the file is as it was or has all of the text."""
    (part := path.with_suffix(PART)).write_text(text)
    sync(part)
    sync(part.replace(path).parent)


def pair(session: Session, files: FileStore) -> None:
    """Give a new database this folder, or check that it is the one that it has."""
    if not inspect(session.connection()).has_table(Installation.__tablename__):
        return
    own = session.scalars(select(Installation)).one()
    if not own.marked and not (files.root / MARK).exists():
        write_whole(files.root / MARK, own.name)
    _require_mark(own, files)
    (files.root / _LOCK).touch()  # or a backup that root makes would own it
    own.marked = True


def require_own_folder(database: "Database") -> str:
    """Return the installation's name, which is empty if the tables are older than that."""
    with database.read() as session:
        if not inspect(session.connection()).has_table(Installation.__tablename__):
            return ""
        _require_mark(own := session.scalars(select(Installation)).one(), database.files)
        return own.name


class BusyError(InputError):
    """It can be done in a moment."""


@contextmanager
def alone(files: FileStore) -> Iterator[None]:
    """Keep backups, restores and deletions in one folder apart."""
    with (files.root / _LOCK).open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BusyError(f"a backup, a restore or a deletion is under way in {files.root}") from None
        yield
