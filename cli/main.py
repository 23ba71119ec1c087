"""The command group. Each command imports what it needs only when it runs, so that all start quickly."""

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from traceback import print_exception

import click

from cli.failures import MEANINGS, Exit, explain
from cli.options import examples
from cli.output import say
from couchside.logs import configure_logging

_SECTIONS = {
    "Adapt files, with no services": ("adapt",),
    "Run the service": ("init", "serve"),
    "Work on its cases": ("cases", "actions", "fetch"),
    "Look after it": ("users", "operate"),
    "Commission the models": ("models",),
}
"""The modules of this package, each with its `COMMANDS`."""


def _commands_of(modules: tuple[str, ...]) -> Iterator[click.Command]:
    for module in modules:
        yield from import_module(f"cli.{module}").COMMANDS


class _Sections(click.Group):
    """Lists its commands by their job, and imports no more of them than it must."""

    def _all(self) -> Iterator[click.Command]:
        return _commands_of(sum(_SECTIONS.values(), ()))

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [str(command.name) for command in self._all()]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for command in self._all():
            self.add_command(command)  # for click to suggest after a typing mistake
            if command.name == cmd_name:
                return command
        return None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.list_commands(ctx)))
        for title, modules in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl(
                    (f"{each.name:{width}}", each.get_short_help_str(120)) for each in _commands_of(modules)
                )
        with formatter.section("Exit codes"):
            formatter.write_dl((str(code), meaning) for code, meaning in MEANINGS.items())


@click.group(
    "couchside",
    cls=_Sections,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=examples("couchside demo", "couchside adapt plan/ cbct/ --out today/"),
)
@click.version_option(package_name="couchside")
@click.option("--traceback", is_flag=True, help="Show where an error arose.")
def commands(traceback: bool) -> None:
    """Adapt a plan's contours to the day's cone-beam CT. Research software, not a medical device."""


def run(arguments: list[str]) -> int:
    """Run a command line, and return its exit code. An error becomes one line on the standard error."""
    details = False
    try:
        with commands.make_context("couchside", arguments) as context:
            details = context.params["traceback"]
            commands.invoke(context)
        sys.stdout.flush()
    except click.exceptions.Exit as end:
        return end.exit_code
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except BrokenPipeError:
        return Exit.CLOSED_PIPE
    except (Exception, KeyboardInterrupt) as error:
        if details:
            print_exception(error)
        code, cause = explain(KeyboardInterrupt() if isinstance(error, click.Abort) else error)
        say(f"Error: {cause}", err=True)
        return code
    return Exit.DONE


def main() -> None:
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # or it reads every package's entry points
    code: int | None = None

    @atexit.register  # first, so it runs last
    def leave() -> None:
        """Skip taking the modules apart, which is slow once torch or SQLAlchemy is among them."""
        if code is not None:
            with suppress(OSError):
                sys.stdout.flush()
            os._exit(code)

    configure_logging()
    code = run(sys.argv[1:])
    sys.exit(code)
