"""Parameter types and options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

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


def open_database(overrides: dict[str, Any]) -> "Database":
    from couchside.settings import load_settings
    from db.database import Database

    database = Database(load_settings(**overrides))
    click.get_current_context().call_on_close(database.engine.dispose)
    database.require_tables()
    return database
