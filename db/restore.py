"""Bring a backup into an empty installation, without sending any of its contours again."""

import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, compress
from pathlib import Path

from sqlalchemy import delete, func, select, update
from sqlalchemy.orm import Session

from couchside.errors import InputError
from db import schema, snapshot
from db.actions import note
from db.backup import THREADS, Manifest, Tally, by_folder, copy_files, read_manifest, store_of
from db.database import Database
from db.files import FileStore, sync
from db.heartbeats import Service, missing_services
from db.installation import MARK, RESTORING, Installation, alone, write_whole
from db.models import Case, CaseState, Credential, CredentialKind, Export, ExportState, Series
from db.transitions import move_export, raise_alert

SKIPPED_NUMBERS = 10_000
"""Links and structure sets name the cases that were lost, so no new case may get their numbers."""


def check_backup(folder: Path) -> tuple[Manifest, Tally]:
    """Read every file of a backup against its checksum."""
    manifest, store, tally = read_manifest(folder), store_of(folder), Tally()
    with snapshot.opened(store.root / manifest.database) as rows, ThreadPoolExecutor(THREADS) as pool:
        schema.revision_of(rows)
        for _, some in by_folder(chain(manifest.incoming.values(), snapshot.file_names(rows))):
            tally.files += len(some)
            tally.damaged += compress(some, pool.map(lambda name: not store.is_sound(name), some))
    return manifest, tally


def _begin(database: Database, manifest: Manifest) -> None:
    """Set up an empty installation that no service will start on, or find one that this backup left."""
    root = database.files.root
    if (unfinished := root / RESTORING).exists():
        with database.read() as session:
            ours = session.scalars(select(Installation.name)).one() == (root / MARK).read_text()
        if not ours or unfinished.read_text() != manifest.database:
            raise InputError(f"{root} holds part of another restore: give an empty folder and database")
        return
    if any(chain(*map(root.glob, ("patient-*", "refused/*", "incoming/*/*")))):
        raise InputError(f"the data folder {root} holds data: give an empty one")
    with database.read() as session:
        if snapshot.has_rows(session.connection()):
            raise InputError(f"the database {database.engine.url} holds data: give an empty one")
    database.migrate()
    if set(Service) - set(missing_services(database)):
        raise InputError("Couchside is running on this database: stop it first")
    write_whole(unfinished, manifest.database)


def _copy_rows(database: Database, original: Path) -> None:
    part = shutil.copyfile(original, database.files.root / "restoring.db")
    with snapshot.opened(part) as rows, database.write(slow=True) as session:
        if not snapshot.has_rows(target := session.connection()):
            schema.upgrade(rows)
            snapshot.copy_rows(rows, target)
            snapshot.skip_numbers(target, SKIPPED_NUMBERS)
    part.unlink()


def _hold_everything(session: Session) -> None:
    """Any of it may have been sent, rejected or replaced after the backup was made."""
    last = session.scalar(select(func.max(Series.id))) or 0
    session.execute(update(Installation).values(restored_series=last))
    computing = Case.state.in_([CaseState.QUEUED, CaseState.RUNNING])
    session.execute(update(Case).where(computing).values(historic=True))
    leaving = select(Export).where(Export.state.in_([ExportState.PENDING, ExportState.SENDING]))
    for export in session.scalars(leaving).all():
        export.delivered = True
        why = "it was restored from a backup, and may have been sent since; resend it to send it"
        move_export(session, export, ExportState.HELD, why)


def restore(
    database: Database, folder: Path, actor: str, record_incoming: Callable[[], None], skip_damaged: bool
) -> tuple[Manifest, Tally]:
    """A restore that broke off goes on when it is run again. `record_incoming` empties the inbox."""
    manifest, store, files = read_manifest(folder), store_of(folder), database.files
    files.root.mkdir(mode=0o700, parents=True, exist_ok=True)
    with alone(files), snapshot.opened(store.root / manifest.database) as rows:
        schema.revision_of(rows)
        _begin(database, manifest)
        tally = copy_files(store, files, snapshot.file_names(rows), verify=True)
        inbox = FileStore(files.make_folder("incoming")).make_folder("restored")
        for name, stored in manifest.incoming.items():
            if store.is_sound(stored):
                sync(shutil.copyfile(store.root / stored, inbox / Path(name).name))
            else:
                tally.damaged.append(stored)
        if (spoilt := set(tally.damaged) - set(manifest.lacking)) and not skip_damaged:
            raise InputError(
                f"{len(spoilt)} of the backup's files are missing or damaged, such as {min(spoilt)}:"
                " add --skip-damaged to restore the rest"
            )
        _copy_rows(database, store.root / manifest.database)
        record_incoming()
        with database.write(slow=True) as session:
            _hold_everything(session)
            session.execute(delete(Credential).where(Credential.kind != CredentialKind.TOKEN))
            note(session, "restored", actor, made=manifest.made.isoformat(), damaged=len(tally.damaged))
            cause = (
                f"The backup of {manifest.made.astimezone():%Y-%m-%d %H:%M %Z} was restored. Later plans,"
                " scans and decisions are gone, and its own results leave only by a person's act."
            )
            raise_alert(session, cause)
        (files.root / RESTORING).unlink()
        sync(files.root)
    return manifest, tally
