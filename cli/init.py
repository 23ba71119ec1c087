"""Write a settings file, from the descriptions in `couchside.settings`."""

import json
import os
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, get_origin

import click

from cli.options import examples
from couchside.errors import InputError

if TYPE_CHECKING:
    from pydantic import BaseModel

_PREAMBLE = """\
## Couchside's settings. To change one, remove the # before it, and before its [table] if it has one.
## A path is relative to this file. A variable such as COUCHSIDE_DICOM_PORT overrides the file."""


def _comment(text: str | None) -> str:
    return textwrap.fill(text or "", 100, initial_indent="## ", subsequent_indent="## ")


def _entries(model: type["BaseModel"]) -> list[str]:
    """Tables come last, since TOML gives a key to the table above it."""
    from couchside.settings import table_of

    keys, tables = [], []
    for key, field in model.model_fields.items():
        if table := table_of(field.annotation):
            name = f"{key}.example" if get_origin(field.annotation) is dict else key
            tables += [f"\n{_comment(field.description)}\n# [{name}]", *_entries(table)]
        else:
            value, mark = (field.examples[0], " For example:") if field.examples else (field.default, "")
            keys.append(
                f"{_comment(f'{field.description}{mark}')}\n# {key} = {json.dumps(value, default=str)}"
            )
    return keys + tables


@click.command(epilog=examples("couchside init", "couchside init /etc/couchside.toml"))
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path), default="couchside.toml")
def init(file: Path) -> None:
    """Write a commented settings file. It is couchside.toml, unless FILE is given."""
    from couchside.settings import Settings

    try:  # private, since it may come to hold a password
        with open(file, "x", encoding="utf-8", opener=lambda path, flags: os.open(path, flags, 0o600)) as out:
            out.write("\n\n".join([_PREAMBLE, *_entries(Settings)]) + "\n")
    except FileExistsError:
        raise InputError(f"{file} exists already, and was left as it is") from None
    click.echo(f"Wrote {file}. Edit it, then run: couchside serve --config {file}")


COMMANDS = (init,)
