"""The command group. Each command imports what it needs only when it runs, so that `--help` is quick."""

import sys

import click

from cli import actions, adapt, cases, fetch, init, models, operate, serve, users
from couchside.errors import CouchsideError
from couchside.logs import configure_logging


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="couchside")
def commands() -> None:
    """Adapt a plan's contours to the day's cone-beam CT. Research software, not a medical device."""


for command in (
    *(
        adapt.adapt,
        init.init,
        *serve.COMMANDS,
        *operate.COMMANDS,
        fetch.import_,
        fetch.pull,
        cases.cases,
        cases.plans,
    ),
    *(
        actions.choose,
        actions.activate,
        actions.accept,
        actions.retry,
        actions.resend,
        cases.corrections,
        users.users,
    ),
    *(models.train, models.calibrate, models.evaluate),
):
    commands.add_command(command)


def main() -> None:
    configure_logging()
    try:
        commands()
    except (CouchsideError, OSError) as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(1)
