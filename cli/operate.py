"""The commands of whoever runs the service."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cli import stored
from cli.options import FOLDER, NUMBER, by_option, examples, json_option, open_database, store_options
from cli.output import print_json, say, working
from couchside.errors import InputError

if TYPE_CHECKING:
    from cli.constancy import Figure

_SHARE = click.FloatRange(0, 1)
_FOLDER_OR_ZIP = click.Path(path_type=Path)


@click.command(epilog=examples("couchside doctor", "couchside doctor --json"))
@json_option
@store_options
def doctor(as_json: bool, **overrides: Any) -> None:
    """Check the settings, storage, models and peers.

    It changes nothing, and sends only a C-ECHO. It exits 1 if a check fails, and not for a warning.
    """
    from cli.checks import examine
    from cli.tables import print_table

    with working("Checking"):
        found = examine(overrides)
    if as_json:
        print_json(list(map(asdict, found)))
    else:
        print_table(["Check", "Result", "Detail"], ([each.check, each.result, each.detail] for each in found))
    if failed := [each.check for each in found if each.result == "failed"]:
        raise InputError(f"these checks failed: {', '.join(failed)}")


def _print_figures(figures: list["Figure"], baseline: str | None) -> None:
    from cli.tables import print_table

    print_table(
        ["Subject", "Measure", "Found", "Wanted", "Result"],
        (
            [each.subject, each.measure, str(each.found), each.wanted, "ok" if each.within else "OUT"]
            for each in figures
        ),
    )
    say(f"The baseline is {baseline}." if baseline else "There was no baseline to compare with.")


@click.command(
    epilog=examples(
        "couchside constancy --record",
        "couchside constancy",
        "couchside constancy --case 12",
        "couchside constancy --plan plan/ --cbct cbct/ --baseline before/",
    )
)
@click.option("--case", type=NUMBER, help="A stored case. The result that it got is its baseline.")
@click.option("--plan", type=_FOLDER_OR_ZIP, help="Your own planning CT and structure set.")
@click.option("--cbct", type=_FOLDER_OR_ZIP, help="The CBCT for --plan.")
@click.option("--baseline", type=FOLDER, help="Its folder.  [default for the phantom: DATA/constancy]")
@click.option("--record", is_flag=True, help="Keep this result as the baseline.")
@click.option(
    "--dice", type=_SHARE, default=0.98, show_default=True, help="The least Dice with the baseline."
)
@click.option("--score", type=_SHARE, default=0.01, show_default=True, help="How far a score may move.")
@json_option
@by_option
@store_options
def constancy(
    case: int | None,
    plan: Path | None,
    cbct: Path | None,
    baseline: Path | None,
    record: bool,
    dice: float,
    score: float,
    as_json: bool,
    actor: str,
    **overrides: Any,
) -> None:
    """Rerun a known case, and see whether its result holds.

    Unless another is given, the case is a built-in phantom, which is also measured against its true
    contours. Nothing is sent. It exits 1 if a figure is out of tolerance.
    """
    if bool(plan) != bool(cbct) or (plan and (case or not baseline)):
        raise click.UsageError("--plan needs --cbct and --baseline, and goes without --case")
    if case and record and not baseline:
        raise click.UsageError("a stored result is never replaced: give --baseline for the new one")
    from cli import constancy as known
    from couchside.settings import load_settings
    from db.actions import note

    settings = load_settings(**overrides)
    installed = case or settings.database_url or (settings.data / "couchside.db").exists()
    database = open_database(overrides) if installed else None
    folder = baseline or (None if case else settings.data / "constancy")
    before = known.Result.load(folder) if folder and not record and (baseline or folder.exists()) else None
    source = str(folder) if before else None
    with working("Adapting"):
        if case and database:
            rerun, got = known.rerun_stored(settings, database, case)
            before, source = (before, source) if baseline else (got, f"the result of case {case}")
        else:
            rerun = (
                known.rerun_files(settings, plan, cbct) if plan and cbct else known.rerun_phantom(settings)
            )
    figures = list(known.against_truth(rerun, must_pass=not (settings.models or settings.rules)))
    figures += known.against_baseline(rerun, before, known.Tolerances(dice, score)) if before else []
    deviations = sum(not each.within for each in figures)
    if database and figures:
        with database.write() as session:
            facts = {"models": rerun.result.report["models"], "baseline": bool(before)}
            note(session, "constancy_checked", actor, figures=len(figures), deviations=deviations, **facts)
    if as_json:
        print_json({"passed": not deviations, "baseline": source, "figures": list(map(asdict, figures))})
    elif figures:
        _print_figures(figures, source)
    if deviations:
        raise InputError(f"{deviations} of {len(figures)} figures are out of tolerance")
    if record and folder:
        rerun.result.save(folder)
        say(f"The baseline is recorded in {folder}.", err=as_json)


COMMANDS = (doctor, constancy, stored.backup, stored.restore, stored.delete)
