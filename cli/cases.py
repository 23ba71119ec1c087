"""The commands that show the queue and act on it."""

import json
from pathlib import Path
from typing import Any

import click

from cli.options import FOLDER, data_option
from couchside.errors import InputError


@click.command(epilog="Example: couchside cases 12 --out review/")
@click.argument("case_id", type=click.IntRange(1, 2**31 - 1), required=False)
@data_option
@click.option("--database-url", metavar="URL", help="As given to `serve`.")
@click.option(
    "--limit", type=click.IntRange(1), default=50, show_default=True, help="Of open, and of finished, cases."
)
@click.option("--out", type=FOLDER, help="Copy the case's RS.dcm and report.json here.")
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
