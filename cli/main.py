"""The commands. Each imports what it needs only when it runs, so that `--help` is quick."""

import json
import sys
from pathlib import Path
from typing import Any

import click

from couchside.errors import CouchsideError, InputError
from couchside.logs import configure_logging

_FOLDER = click.Path(file_okay=False, path_type=Path)
_data = click.option(
    "--data", type=_FOLDER, help="The folder for the database and files.  [default: couchside-data]"
)
_device = click.option(
    "--device", type=click.Choice(["cpu", "cuda"]), help="[default: a GPU if there is one]"
)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="couchside")
def commands() -> None:
    """Adapt a plan's contours to the day's cone-beam CT. Research software, not a medical device."""


@commands.command(epilog="Example: couchside serve --send-to TPS@planning.example:104")
@_data
@click.option("--dicom-port", type=int, help="[default: 11112]")
@click.option("--http-port", type=int, help="[default: 8080]")
@click.option("--send-to", metavar="AET@HOST:PORT", help="Where results that pass are sent.")
@click.option("--database-url", metavar="URL", help="postgresql://...  [default: SQLite in the data folder]")
@click.option("--broker-url", metavar="URL", help="redis://...  [default: files in the data folder]")
@_device
def serve(**overrides: Any) -> None:
    """Run the DICOM listener, the workers and the health routes.

    Every setting can also be given as a COUCHSIDE_* environment variable.
    """
    from cli import supervisor
    from couchside.settings import load_settings

    supervisor.serve(load_settings(**overrides))


@commands.command(epilog="Example: couchside adapt plan/ cbct/ --out today/")
@click.argument("plan_dir", type=_FOLDER)
@click.argument("cbct_dir", type=_FOLDER)
@click.option("--out", type=_FOLDER, required=True, help="The folder for RS.dcm and report.json.")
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
@_device
def adapt(plan_dir: Path, cbct_dir: Path, out: Path, **options: Any) -> None:
    """Adapt one plan to one CBCT, with no services. Exits 0 whenever it made contours."""
    import couchside
    from cli.tables import print_report

    result = couchside.adapt(plan_dir, cbct_dir, **options)
    result.save(out)
    print_report(json.loads(result.report.to_json()))


@commands.command(epilog="Example: couchside cases 12 --out review/")
@click.argument("case_id", type=click.IntRange(1, 2**31 - 1), required=False)
@_data
@click.option("--database-url", metavar="URL", help="As given to `serve`.")
@click.option(
    "--limit", type=click.IntRange(1), default=50, show_default=True, help="Of open, and of finished, cases."
)
@click.option("--out", type=_FOLDER, help="Copy the case's RS.dcm and report.json here.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def cases(case_id: int | None, limit: int, out: Path | None, as_json: bool, **overrides: Any) -> None:
    """List the queue with its reasons, or show one case."""
    from cli import tables
    from couchside.settings import load_settings
    from db import queue
    from db.database import Database

    database = Database(load_settings(**overrides))
    database.require_tables()
    if case_id is None:
        if out:
            raise click.UsageError("--out needs a CASE_ID")
        listing = {
            "cases": queue.list_cases(database, limit),
            "problems": queue.list_problems(database, limit),
        }
        if as_json:
            click.echo(json.dumps(listing, indent=1))
        else:
            tables.print_queue(**listing)
        return
    case = queue.show_case(database, case_id)
    if out:
        if not case["report"] or case["state"] == "superseded":
            raise InputError(f"case {case_id} has no current contours: it is {case['state']}")
        out.mkdir(parents=True, exist_ok=True)
        (out / "RS.dcm").write_bytes(database.files.get(case["rtstruct"]))
        (out / "report.json").write_text(json.dumps(case["report"], indent=1))
    if as_json:
        click.echo(json.dumps(case, indent=1))
    else:
        tables.print_queue([case], [])
        if case["report"]:
            tables.print_report(case["report"])


@commands.command()
@click.option(
    "--out",
    type=_FOLDER,
    default="couchside-demo",
    show_default=True,
    help="The folder for the picture and the RTSTRUCT.",
)
def demo(out: Path) -> None:
    """Send a phantom's plan, a good CBCT and a bad one through the real services."""
    from cli.demo import run_demo

    run_demo(out)


def main() -> None:
    configure_logging()
    try:
        commands()
    except (CouchsideError, OSError) as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(1)
