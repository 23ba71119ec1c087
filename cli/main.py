"""The command group. Each command imports what it needs only when it runs, so that `--help` is quick."""

import json
import sys
from pathlib import Path
from typing import Any

import click

from cli import cases, serve
from cli.options import FOLDER, device_option
from couchside.errors import CouchsideError
from couchside.logs import configure_logging


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="couchside")
def commands() -> None:
    """Adapt a plan's contours to the day's cone-beam CT. Research software, not a medical device."""


@commands.command(epilog="Example: couchside adapt plan/ cbct/ --out today/")
@click.argument("plan_dir", type=FOLDER)
@click.argument("cbct_dir", type=FOLDER)
@click.option("--out", type=FOLDER, required=True, help="The folder for RS.dcm and report.json.")
@click.option(
    "--registration", type=click.Choice(["rigid", "deformable"]), default="deformable", show_default=True
)
@click.option("--refine/--no-refine", default=True, help="Refine the organs with the U-Net.")
@click.option(
    "--method",
    type=click.Choice(["default", "published"]),
    default="default",
    help="The published registration is Mattes, then classic Demons.",
)
@device_option
def adapt(plan_dir: Path, cbct_dir: Path, out: Path, **options: Any) -> None:
    """Adapt one plan to one CBCT, with no services. Exits 0 whenever it made contours."""
    import couchside
    from cli.tables import print_report

    result = couchside.adapt(plan_dir, cbct_dir, **options)
    result.save(out)
    print_report(json.loads(result.report.to_json()))


for command in (serve.serve, cases.cases, serve.demo):
    commands.add_command(command)


def main() -> None:
    configure_logging()
    try:
        commands()
    except (CouchsideError, OSError) as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(1)
