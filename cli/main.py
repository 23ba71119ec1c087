"""The command group. Each command imports what it needs only when it runs, so that all start quickly."""

import atexit
import io
import os
import sys
from contextlib import suppress
from importlib import import_module
from traceback import print_exception

import click

from cli.failures import MEANINGS, Exit, explain
from cli.options import examples
from cli.output import say
from couchside.logs import configure_logging

_MODULES = ("cases", "adapt", "actions", "fetch", "init", "serve", "users", "operate", "models")
"""Those of this package that have `COMMANDS`."""
_SECTIONS = {
    "Start here": "demo adapt init serve",
    "Work on cases": "cases plans choose activate accept retry resend import pull",
    "Look after the service": "users doctor constancy backup restore delete migrate",
    "Run each service by itself": "listener reconciler compute-worker export-worker review health",
    "Commission the models": "corrections evaluate calibrate train",
}


class _Sections(click.Group):
    """Lists its commands by their job, and imports no more of them than it must."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        self.get_command(ctx, "")
        return list(self.commands)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for module in _MODULES:
            if cmd_name not in self.commands:
                for command in import_module(f"cli.{module}").COMMANDS:
                    self.add_command(command)
        return self.commands.get(cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.list_commands(ctx)))
        for title, names in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl(
                    (name.ljust(width), self.commands[name].get_short_help_str(120)) for name in names.split()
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
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a name that the terminal cannot spell is no failure
    code = run(sys.argv[1:])
    sys.exit(code)
