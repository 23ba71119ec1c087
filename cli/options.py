"""Parameter types and options that several commands share."""

import getpass
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cli.startup import loading

if TYPE_CHECKING:
    from db.database import Database

FOLDER = click.Path(file_okay=False, path_type=Path)
NUMBER = click.IntRange(1, 2**31 - 1)
device_option = click.option(
    "--device", type=click.Choice(["cpu", "cuda"]), help="[default: a GPU if there is one]"
)
models_option = click.option("--models", type=FOLDER, help="A model bundle.  [default: the shipped one]")
rules_option = click.option(
    "--rules",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A TOML file with your own aliases and rules.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
by_option = click.option(
    "--by",
    "actor",
    metavar="NAME",
    default=getpass.getuser,
    help="For the audit trail.  [default: your login]",
)


def examples(*lines: str) -> str:
    """Return an epilog that click does not wrap, so that each line can be copied."""
    return "\n  ".join([f"\b\nExample{'s' * (len(lines) > 1)}:", *lines])


def store_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that say where the settings and the data are, as `load_settings` takes them."""
    for option in (
        click.option(
            "--database-url", metavar="URL", help="postgresql://...  [default: SQLite in the data folder]"
        ),
        click.option(
            "--data", type=FOLDER, help="The folder for the database and files.  [default: couchside-data]"
        ),
        click.option(
            "--config",
            type=click.Path(path_type=Path),
            help="The settings file.  [default: couchside.toml, if it exists]",
        ),
    ):
        command = option(command)
    return command


def require_writable(folder: Path) -> None:
    """Fail now, and not after the work, if results cannot go there. Nothing is left behind."""
    from tempfile import TemporaryFile

    there = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    try:
        TemporaryFile(dir=there).close()
    except OSError as error:
        raise OSError(error.errno, f"cannot write there: {error.strerror}", str(folder)) from None


def open_database(overrides: dict[str, Any]) -> "Database":
    with loading():
        from couchside.settings import load_settings
        from db.database import Database

    database = Database(load_settings(**overrides))
    click.get_current_context().call_on_close(database.engine.dispose)
    database.require_tables()
    return database
