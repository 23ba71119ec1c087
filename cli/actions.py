"""The commands that act on a case. They record a decision, and a running `serve` carries it out."""

from typing import Any

import click

from cli.options import NUMBER, by_option, examples, open_database, store_options


@click.command(epilog=examples("couchside choose 12 187"))
@click.argument("case_id", type=NUMBER)
@click.argument("plan", type=NUMBER)
@by_option
@store_options
def choose(case_id: int, plan: int, actor: str, **overrides: Any) -> None:
    """Give a held case its plan. `couchside cases CASE_ID` lists the plans' numbers."""
    from db.choices import choose_plan

    choose_plan(open_database(overrides), case_id, plan, actor)
    click.echo(f"Case {case_id} will use plan {plan}.")


@click.command(epilog=examples("couchside activate 0012345 187", "couchside activate 0012345 --clear"))
@click.argument("patient_id")
@click.argument("plan", type=NUMBER, required=False)
@click.option("--clear", is_flag=True, help="Mark no plan as active.")
@by_option
@store_options
def activate(patient_id: str, plan: int | None, clear: bool, actor: str, **overrides: Any) -> None:
    """Mark the plan for scans that do not say which is theirs."""
    from db.choices import mark_active

    if clear == (plan is not None):
        raise click.UsageError("give either PLAN or --clear")
    mark_active(open_database(overrides), patient_id.strip(), plan, actor)
    click.echo("No plan is active." if clear else f"Plan {plan} is active until a new planning set arrives.")


@click.command(epilog=examples("couchside accept 12", "couchside accept --series 31"))
@click.argument("case_id", type=NUMBER, required=False)
@click.option(
    "--series", type=NUMBER, help="A planning CT's number, as the reason gives it, in place of CASE_ID."
)
@by_option
@store_options
def accept(case_id: int | None, series: int | None, actor: str, **overrides: Any) -> None:
    """Use an incomplete scan as it stands. Its result is flagged."""
    from db.actions import accept_series
    from db.queue import show_case

    if (case_id is None) == (series is None):
        raise click.UsageError("give either CASE_ID or --series")
    database = open_database(overrides)
    accept_series(database, show_case(database, case_id)["series"] if case_id else series, actor)  # type: ignore[arg-type]
    click.echo("The series is accepted, and its results will be flagged.")


@click.command(epilog=examples("couchside retry 12"))
@click.argument("case_id", type=NUMBER)
@by_option
@store_options
def retry(case_id: int, actor: str, **overrides: Any) -> None:
    """Try a failed case again."""
    from db.actions import retry_case

    retry_case(open_database(overrides), case_id, actor)
    click.echo(f"Case {case_id} will be tried again.")


@click.command(epilog=examples("couchside resend 12 13 --to eclipse"))
@click.argument("case_ids", type=NUMBER, nargs=-1, required=True)
@click.option("--to", metavar="NAME", help="Only this destination, as the settings name it.")
@click.option("--even-if-stale", is_flag=True, help="Although the patient was scanned again that day.")
@by_option
@store_options
def resend(
    case_ids: tuple[int, ...], to: str | None, even_if_stale: bool, actor: str, **overrides: Any
) -> None:
    """Send results again, or those of old scans that were held."""
    from db.actions import resend_case

    database = open_database(overrides)
    for case_id in case_ids:
        addresses = resend_case(database, case_id, actor, to and to.lower(), even_if_stale)
        click.echo(f"Case {case_id} is queued for {', '.join(addresses)}.")


COMMANDS = (choose, activate, accept, retry, resend)
