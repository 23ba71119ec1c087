"""A backup: a folder with a file store of its own, and a manifest that says what in it belongs together.

A run only adds files until it replaces the manifest, so one that breaks off leaves the last as it was.
"""

import os
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import compress, count, groupby
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError
from sqlalchemy import select

from couchside.errors import InputError
from db import schema, snapshot
from db.actions import note
from db.database import Database
from db.files import FileStore, checksum_of, folder_of, sync
from db.installation import alone, require_own_folder, write_whole
from db.models import Result

THREADS = 4  # most of the time goes on waiting for the disk
_OWNER, _MANIFEST = "backup-of", "manifest.json"


class Manifest(BaseModel):
    format: Literal[1] = 1
    made: datetime
    database: str
    incoming: dict[str, str]
    """The objects that were not yet recorded, by their names in the inbox."""
    lacking: list[str]
    """The files that were already missing or damaged."""


@dataclass
class Tally:
    files: int = 0
    copied: int = 0
    damaged: list[str] = field(default_factory=list)


def _put_checked(target: FileStore, folder: str, data: bytes, suffix: str) -> str:
    if not target.is_sound(name := target.put(folder, data, suffix)):
        target.remove(name)
        raise InputError(f"a file that was written to {target.root} reads back differently: check that disk")
    return name


def by_folder(names: Iterable[str]) -> Iterator[tuple[str, list[str]]]:
    return ((folder, list(some)) for folder, some in groupby(names, folder_of))


def _listed(store: FileStore, folder: str) -> set[str]:
    path = store.root / folder
    return {f"{folder}/{entry.name}" for entry in os.scandir(path)} if path.is_dir() else set()


def copy_files(source: FileStore, target: FileStore, names: Iterable[str], verify: bool) -> Tally:
    """Copy what the target lacks or, with `verify`, holds damaged."""

    def copy(name: str) -> bool:
        try:
            data = source.get(name)
        except (InputError, FileNotFoundError):
            return False
        _put_checked(target, folder_of(name), data, Path(name).suffix)
        return True

    tally = Tally()
    with ThreadPoolExecutor(THREADS) as pool:
        for folder, some in by_folder(names):
            held = set(compress(some, pool.map(target.is_sound, some))) if verify else _listed(target, folder)
            needed = [name for name in some if name not in held]
            lost = [name for name, done in zip(needed, pool.map(copy, needed), strict=True) if not done]
            tally.files += len(some)
            tally.copied += len(needed) - len(lost)
            tally.damaged += lost
    return tally


def store_of(folder: Path) -> FileStore:
    return FileStore(folder / "files")


def read_manifest(folder: Path) -> Manifest:
    try:
        manifest = Manifest.model_validate_json((folder / _MANIFEST).read_bytes())
    except FileNotFoundError:
        raise InputError(f"{folder} holds no finished backup") from None
    except ValidationError:
        raise InputError(f"{folder / _MANIFEST} is damaged, or from a newer Couchside") from None
    if not (path := store_of(folder).root / manifest.database).is_file() or checksum_of(path) != path.stem:
        raise InputError(f"the database in the backup {folder} is missing or damaged")
    return manifest


def _claim(folder: Path, installation: str) -> None:
    """A run removes what is not its own, so it must never be given another's folder."""
    folder.mkdir(mode=0o700, exist_ok=True)
    if not (owner := folder / _OWNER).exists():
        if any(path.stem not in (_OWNER, "lost+found") for path in folder.iterdir()):
            raise InputError(f"{folder} is neither empty nor a backup: give a new folder")
        write_whole(owner, installation)
    elif owner.read_text() != installation:
        raise InputError(
            f"{folder} is the backup of another database, or from before a restore: give a new folder"
        )
    store_of(folder).root.mkdir(mode=0o700, exist_ok=True)


def _copy_incoming(source: FileStore, target: FileStore) -> dict[str, str]:
    """One that has left meanwhile is recorded, or a new listener has moved it, which a second look finds."""
    found: dict[str, str] = {}
    for _ in range(2):
        for path in source.root.glob("incoming/*/*"):
            with suppress(FileNotFoundError):
                if path.name not in found:
                    found[path.name] = _put_checked(target, "incoming", path.read_bytes(), ".dcm")
    return found


def _copy_database(database: Database, target: FileStore) -> str:
    (part := target.make_folder("database") / "new.part").unlink(missing_ok=True)
    for attempt in count():
        with snapshot.moment(database) as source:
            # Only these are removed while the service runs, so they go first.
            passing = source.scalars(select(Result.motion_file).where(Result.motion_file.is_not(None))).all()
            if copy_files(database.files, target, map(str, passing), False).damaged and attempt < 3:
                continue
            with snapshot.opened(part) as copy:
                schema.upgrade(copy, str(schema.revision_of(source)))
                snapshot.copy_rows(source, copy)
            break
    with snapshot.opened(part) as copy:
        snapshot.list_files(copy)
        if copy.exec_driver_sql("PRAGMA quick_check").scalar() != "ok":
            raise InputError(f"the database that was written to {target.root} is damaged: check that disk")
    sync(part)
    name = f"database/{checksum_of(part)}.db"
    sync(part.replace(target.root / name).parent)
    return name


def _prune(store: FileStore, manifest: Manifest, names: Iterable[str]) -> None:
    """Remove what the manifest no longer needs, such as a deleted patient."""
    unused = set(store.root.iterdir())
    for group in ([manifest.database], manifest.incoming.values(), names):
        for folder, some in by_folder(group):
            unused.discard(store.root / folder)
            for name in _listed(store, folder).difference(some):
                store.remove(name)
    for path in unused:
        shutil.rmtree(path)


def back_up(database: Database, folder: Path, actor: str, verify: bool = False) -> Tally:
    """Bring the backup in a folder up to date. `verify` reads its earlier files too, and repairs them."""
    if folder.resolve().is_relative_to(database.files.root.resolve()):
        raise InputError("a backup must lie outside the data folder, and should on another disk")
    _claim(folder, require_own_folder(database))
    store = store_of(folder)
    with alone(database.files), alone(FileStore(folder)):
        made, incoming = datetime.now(UTC), _copy_incoming(database.files, store)
        name = _copy_database(database, store)
        with snapshot.opened(store.root / name) as rows:
            tally = copy_files(database.files, store, snapshot.file_names(rows), verify)
            for lost in tally.damaged:  # or the next run would take it for whole
                store.remove(lost)
            manifest = Manifest(made=made, database=name, incoming=incoming, lacking=tally.damaged)
            write_whole(folder / _MANIFEST, manifest.model_dump_json(indent=1))
            _prune(store, manifest, snapshot.file_names(rows))
    with database.write() as session:
        note(
            session, "backup_made", actor, files=tally.files, copied=tally.copied, damaged=len(tally.damaged)
        )
    return tally
