"""Parameter types and options that several commands share."""

from pathlib import Path

import click

FOLDER = click.Path(file_okay=False, path_type=Path)
data_option = click.option(
    "--data", type=FOLDER, help="The folder for the database and files.  [default: couchside-data]"
)
device_option = click.option(
    "--device", type=click.Choice(["cpu", "cuda"]), help="[default: a GPU if there is one]"
)
