"""The commands that bring in scans which no one sends."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import date, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cli.failures import PartlyDone
from cli.options import examples, store_options
from cli.output import say, track, working
from couchside.errors import InputError

if TYPE_CHECKING:
    from couchside.settings import Settings
    from dicom_listener.inbox import Inbox

_OLD_SCANS = "Results of scans over 12 hours old are held until `couchside resend`."


@contextmanager
def _inbox(settings: "Settings") -> Iterator["Inbox"]:
    """Works with or without `serve`. Without it, cases are made but wait to be computed."""
    from db.database import Database
    from db.heartbeats import Service, missing_services
    from dicom_listener.inbox import Inbox
    from dicom_listener.intake import look_at_due_patients

    database = Database(settings)
    database.migrate()
    with closing(Inbox(database, settings.idle_seconds)) as inbox:
        yield inbox
    if Service.LISTENER in missing_services(database):
        look_at_due_patients(database, settings)
        say(f"No service is running on {settings.data}: cases wait there for `couchside serve`.")


@click.command("import", epilog=f"{_OLD_SCANS}\n\n{examples('couchside import export.zip --sender LINAC1')}")
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--sender", metavar="AET", default="IMPORT", show_default=True, help="For routes and cbct_senders."
)
@store_options
def import_(folder: Path, sender: str, **overrides: Any) -> None:
    """Take in a folder or a zip of DICOM files."""
    from couchside.settings import check_ae_title, load_settings
    from dicom_listener.importing import import_files

    settings, stored, refused = load_settings(**overrides), 0, 0
    try:
        check_ae_title(sender)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--sender") from None
    if settings.data.is_relative_to(folder.resolve()):
        raise InputError(f"{folder} holds the data folder itself: name a folder with only the scans")
    with _inbox(settings) as inbox:
        for name, outcome in track(import_files(inbox, folder, sender), "Importing"):
            if outcome.cause:
                say(f"Refused {name}: {outcome.cause}", err=True)
            stored, refused = stored + (not outcome.cause), refused + bool(outcome.cause)
        if not stored + refused:
            raise InputError(f"there is no DICOM file in {folder}")
        say(f"Stored {stored} objects. {_OLD_SCANS}")
    if refused:
        raise (PartlyDone if stored else InputError)(f"{refused} of {stored + refused} objects were refused")


@click.command(epilog=examples("couchside pull 0012345 --from ARIA@archive.example:104", "couchside pull"))
@click.argument("patient_ids", nargs=-1)
@click.option("--from", "address", metavar="AET@HOST:PORT", help="[default: the [archive] of the settings]")
@click.option(
    "--retrieve", type=click.Choice(["get", "move"]), help="C-GET, or C-MOVE to `serve`.  [default: get]"
)
@click.option(
    "--since", type=click.DateTime(["%Y-%m-%d"]), help="The first day of the scans.  [default: today]"
)
@store_options
def pull(
    patient_ids: tuple[str, ...],
    address: str | None,
    retrieve: str | None,
    since: datetime | None,
    **overrides: Any,
) -> None:
    """Fetch patients' scans and plans from an archive.

    With no patient, fetch the plans that held cases are waiting for.
    """
    from cli.archive import Puller
    from couchside.settings import load_settings
    from db.heartbeats import Service, missing_services
    from db.holdings import patients_waiting_for_a_plan

    if since and not patient_ids:
        raise click.UsageError("--since needs a patient ID")
    given = {key: value for key, value in (("address", address), ("retrieve", retrieve)) if value}
    settings = load_settings(archive=given or None, **overrides)
    if settings.archive is None:
        raise InputError("no archive is set: give --from, or an [archive] table in the settings")
    first_day = (since.date() if since else date.today()) if patient_ids else None
    fetched = failed = 0
    with _inbox(settings) as inbox, working("Fetching"):
        if settings.archive.retrieve == "move" and Service.LISTENER in missing_services(inbox.database):
            raise InputError("C-MOVE sends to our listener, and `couchside serve` is not running")
        puller = Puller(settings, settings.archive, inbox)
        for patient_id in patient_ids or patients_waiting_for_a_plan(inbox.database):
            try:
                for series, cause in puller.pull(patient_id.strip(), first_day):
                    say(
                        f"{patient_id}: {series.modality} of {series.date or '?'}: {cause or 'fetched'}",
                        bool(cause),
                    )
                    fetched, failed = fetched + (not cause), failed + bool(cause)
            except InputError as error:  # the next patient may fare better
                say(f"{patient_id}: {error}", err=True)
                failed += 1
        say(f"Fetched {fetched} series. {_OLD_SCANS}" if fetched else "Fetched nothing new.")
    if failed:
        raise (PartlyDone if fetched else InputError)("not everything could be fetched")


COMMANDS = (import_, pull)
