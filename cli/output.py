"""What commands print. Text from DICOM objects is never read as markup or control codes."""

import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import click

T = TypeVar("T")


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def say(text: str, err: bool = False) -> None:
    click.echo(printable(text), err=err)


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=1))


def track(items: Iterable[T], title: str, total: int | None = None) -> Iterator[T]:
    """Yield the items, and count them on the standard error if that is a terminal."""
    if not sys.stderr.isatty():
        yield from items
        return
    from rich.progress import BarColumn, MofNCompleteColumn

    with _display(BarColumn(), MofNCompleteColumn()) as progress:
        yield from progress.track(items, total, description=title)


@contextmanager
def working(title: str) -> Iterator[None]:
    """Show on a terminal that the block is running, and for how long."""
    if not sys.stderr.isatty():
        yield
        return
    with _display() as progress:
        progress.add_task(title, total=None)
        yield


def _display(*columns: Any) -> Any:
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    return Progress(
        *(SpinnerColumn(), TextColumn("{task.description}", markup=False), *columns, TimeElapsedColumn()),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=4,
        redirect_stdout=sys.stdout.isatty(),  # or what a pipe should get would go to the terminal
    )
