"""The commands that back up, restore and delete what is stored."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from cli.failures import PartlyDone
from cli.options import FOLDER, by_option, examples, json_option, store_options
from cli.output import print_json, say, working
from couchside.errors import InputError

if TYPE_CHECKING:
    from couchside.settings import Settings
    from db.backup import Tally
    from db.database import Database
    from db.deletion import Holdings

T = TypeVar("T")
_PATIENCE_SECONDS = 60


def _patiently(work: Callable[[], T]) -> T:
    from db.installation import BusyError

    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return work()
        except BusyError as error:
            if time.monotonic() > deadline:
                raise InputError(f"{error}: run this again later") from None
            time.sleep(0.5)


def _open_unchecked(overrides: dict[str, Any]) -> tuple["Database", "Settings"]:
    from couchside.settings import load_settings
    from db.database import Database

    database = Database(settings := load_settings(**overrides))
    click.get_current_context().call_on_close(database.engine.dispose)
    return database, settings


def _record_incoming(database: "Database", settings: "Settings") -> None:
    """Record what a listener that has ended left in its inbox."""
    from dicom_listener.inbox import Inbox
    from dicom_listener.transfer import recover

    with closing(Inbox(database, settings.idle_seconds)) as inbox:
        recover(inbox)


def _report(tally: "Tally", as_json: bool, done: str, damage: str) -> None:
    if as_json:
        print_json(asdict(tally))
    else:
        say(done)
        for name in tally.damaged:
            say(f"Missing or damaged: {name}")
    if tally.damaged:
        raise PartlyDone(f"{len(tally.damaged)} of {tally.files} files are missing or damaged {damage}")


@click.command(epilog=examples("couchside backup /mnt/backup/couchside"))
@click.argument("folder", type=FOLDER)
@click.option("--verify", is_flag=True, help="Also read the files of earlier runs, and repair them.")
@json_option
@by_option
@store_options
def backup(folder: Path, verify: bool, as_json: bool, actor: str, **overrides: Any) -> None:
    """Back up the database and files, also while serving.

    A later run into the same FOLDER copies only new files, and replaces the earlier backup once it is whole.
    """
    from db.backup import back_up

    database, _ = _open_unchecked(overrides)
    database.require_tables(current=False)  # before an upgrade, they are the last release's
    with working("Backing up"):
        tally = _patiently(lambda: back_up(database, folder, actor, verify))
    done = f"{folder} holds the database and {tally.files - len(tally.damaged)} files, {tally.copied} new."
    _report(tally, as_json, done, "in the data folder, and the backup lacks them")


@click.command(
    epilog=examples(
        "couchside restore /mnt/backup/couchside", "couchside restore /mnt/backup/couchside --check"
    )
)
@click.argument("folder", type=FOLDER)
@click.option("--check", is_flag=True, help="Only read the backup against its checksums.")
@click.option("--skip-damaged", is_flag=True, help="Restore a backup although some of its files are damaged.")
@json_option
@by_option
@store_options
def restore(
    folder: Path, check: bool, skip_damaged: bool, as_json: bool, actor: str, **overrides: Any
) -> None:
    """Restore a backup to an empty data folder and database.

    No result from the backup is sent until it is resent.
    """
    from db import restore as restoring

    with working("Checking" if check else "Restoring"):
        if check:
            manifest, tally = restoring.check_backup(folder)
            done = "was read"
        else:
            database, settings = _open_unchecked(overrides)
            manifest, tally = restoring.restore(
                database, folder, actor, lambda: _record_incoming(database, settings), skip_damaged
            )
            done = f"is restored to {settings.data}"
    made = f"{manifest.made.astimezone():%Y-%m-%d %H:%M}"
    _report(tally, as_json, f"The backup of {made}, with {tally.files} files, {done}.", "in the backup")


def _confirm(found: "Holdings", patient_id: str) -> None:
    for patient in found.patients:
        issuer = f" from {patient.issuer}" * bool(patient.issuer)
        say(f"{patient.name or 'No name'}, ID {patient.dicom_id!r}{issuer}", err=True)
    say(f"Cases: {len(found.cases)}. Objects: {found.objects}. Refused: {len(found.refused)}.", err=True)
    question = "Deleting cannot be undone. Type the patient's ID to go on"
    if click.prompt(question, default=None if patient_id else "", show_default=False, err=True) != patient_id:
        raise InputError("that is not the ID, so nothing was deleted")


@click.command(epilog=examples("couchside delete 0012345"))
@click.argument("patient_id")
@click.option("--issuer", help="The issuer of the ID, where several use it.")
@click.option("--all-issuers", is_flag=True, help="Everyone with this ID.")
@click.option("--yes", is_flag=True, help="Do not ask.")
@json_option
@by_option
@store_options
def delete(
    patient_id: str,
    issuer: str | None,
    all_issuers: bool,
    yes: bool,
    as_json: bool,
    actor: str,
    **overrides: Any,
) -> None:
    """Delete all that is stored of a patient.

    The audit trail keeps who did it and the cases' numbers, and nothing of the patient.
    """
    from db import deletion
    from db.installation import require_own_folder

    if all_issuers and issuer is not None:
        raise click.UsageError("give either --issuer or --all-issuers")
    patient_id, issuer = patient_id.strip(), "*" if all_issuers else issuer
    database, settings = _open_unchecked(overrides)
    database.require_tables()
    require_own_folder(database)
    _record_incoming(database, settings)
    with database.read() as session:
        found = deletion.find(session, database.files, patient_id, issuer)
    if (found.patients or found.refused) and not yes:
        _confirm(found, patient_id)
    with working("Deleting"):
        gone = _patiently(lambda: deletion.delete_patient(database, patient_id, actor, issuer))
        _patiently(lambda: deletion.finish_deletions(database))  # an earlier one's too, if it broke off
    if gone is None:
        raise InputError("there is no patient with that ID")
    if as_json:
        print_json({"cases": gone.cases, "objects": gone.objects, "refused": len(gone.refused)})
    else:
        say(f"Deleted. Cases: {len(gone.cases)}. Objects: {gone.objects + len(gone.refused)}.")
        say("A backup holds the patient until its next run.")
    if deletion.has_come_back(database, gone):
        raise PartlyDone("more objects of this patient have arrived meanwhile: stop their sender, and repeat")
