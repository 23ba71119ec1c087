"""The commands that show the queue and the plans."""

import getpass
import json
from pathlib import Path
from typing import Any

import click

from cli.options import FOLDER, NUMBER, examples, json_option, open_database, require_writable, store_options
from cli.output import print_json, track
from cli.startup import loading
from couchside.errors import InputError


@click.command(epilog=examples("couchside cases", "couchside cases 12 --out review/"))
@click.argument("case_id", type=NUMBER, required=False)
@store_options
@click.option(
    "--limit", type=click.IntRange(1), default=50, show_default=True, help="Of open, and of finished, cases."
)
@click.option("--out", type=FOLDER, help="Copy the case's RS.dcm and report.json here.")
@json_option
def cases(case_id: int | None, limit: int, out: Path | None, as_json: bool, **overrides: Any) -> None:
    """List the queue with its reasons, or show one case."""
    with loading():
        from cli import tables
        from db import queue

    database = open_database(overrides)
    if case_id is None:
        if out:
            raise click.UsageError("--out needs a CASE_ID")
        listing = {
            "cases": queue.list_cases(database, limit),
            "problems": queue.list_problems(database, limit),
        }
        if as_json:
            print_json(listing)
        else:
            tables.print_queue(**listing)
        return
    case = queue.show_case(database, case_id)
    if out:
        if not case["report"] or case["state"] in ("superseded", "rejected"):
            raise InputError(f"case {case_id} has no current contours: it is {case['state']}")
        out.mkdir(parents=True, exist_ok=True)
        (out / "RS.dcm").write_bytes(database.files.get(case["rtstruct"]))
        (out / "report.json").write_text(json.dumps(case["report"], indent=1))
    if as_json:
        print_json(case)
    else:
        tables.print_queue([case], [])
        if case["report"]:
            tables.print_report(case["report"])
        if case["state"] == "waiting_for_plan":
            from db.choices import list_plans  # slow to import

            if found := list_plans(database, case["patient_id"]):
                tables.print_plans(found)


@click.command(epilog=examples("couchside plans 0012345"))
@click.argument("patient_id")
@store_options
@json_option
def plans(patient_id: str, as_json: bool, **overrides: Any) -> None:
    """List a patient's plans. `choose` and `activate` take their numbers."""
    from cli import tables
    from db import choices

    found = choices.list_plans(open_database(overrides), patient_id.strip())
    if as_json:
        print_json(found)
    elif found:
        tables.print_plans(found)
    else:
        click.echo("No plan has been received under that patient ID.")


@click.command(epilog=examples("couchside corrections cases/", "couchside evaluate cases/ --out report/"))
@click.argument("out", type=FOLDER)
@store_options
def corrections(out: Path, **overrides: Any) -> None:
    """Copy out the cases whose contours came back edited.

    OUT is a new folder. It gets the form that `evaluate`, `calibrate` and `train` read.
    """
    from db.actions import note
    from db.corrections import training_files

    database, folders = open_database(overrides), set()
    if out.exists() and any(out.iterdir()):
        raise InputError(f"{out} is not empty: give a new folder")
    require_writable(out)
    with database.write() as session:
        note(session, "corrections_exported", getpass.getuser())
    for name, data in track(training_files(database), "Copying files"):
        (path := out / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        folders.add(path.parent.name)
    click.echo(f"Cases copied: {len(folders - {'plan'})}. They are not anonymised.")


COMMANDS = (cases, plans, corrections)
