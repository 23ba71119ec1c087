"""Tables for the terminal. Text from DICOM objects is never read as markup or control codes."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


def _plain(value: Any) -> Text:
    if isinstance(value, float):
        value = f"{value:.2f}"
    lines = value if isinstance(value, list) else ["" if value is None else str(value)]
    return Text("\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*map(_plain, row))
    console = Console()
    if not console.is_terminal:  # keep each reason on one line, for grep
        console.width = 1000
    console.print(table)
    console.print()


def print_report(report: Mapping[str, Any]) -> None:
    """Print a `report.json`."""
    print_table(
        ["Structure", "Rule", "Plan cc", "Today cc", "Dice", "At least", "Threshold", "Remarks"],
        (
            [
                entry["exported_as"] or name,
                *(
                    entry[key]
                    for key in (
                        "rule",
                        "plan_volume_cc",
                        "volume_cc",
                        "predicted_dice",
                        "dice_lower_bound",
                        "threshold",
                    )
                ),
                ["FLAGGED"] * entry["flagged"]
                + ([f"{entry['seen']:.0%} seen"] if entry["partial"] else [])
                + entry["notes"],
            ]
            for name, entry in report["structures"].items()
        ),
    )
    lines = [
        f"Status: {report['status']}",
        *(f"  {reason}" for reason in report["reasons"]),
        report["notice"],
    ]
    Console(soft_wrap=True).print(_plain(lines))


def print_plans(plans: Sequence[Mapping[str, Any]]) -> None:
    print_table(
        ["Plan", "Label", "Name", "CT", "Received", "State", "Active", "Reasons"],
        (
            [
                *(plan[key] for key in ("id", "label", "patient_name")),
                _scan_time(plan["ct_scanned"] or ""),
                _local(plan["received"]),
                plan["state"],
                "active" * plan["active"],
                plan["reasons"],
            ]
            for plan in plans
        ),
    )


def _scan_time(digits: str) -> str:
    return f"{digits[:4]}-{digits[4:6]}-{digits[6:8]} {digits[8:10]}:{digits[10:]}".strip("-: ")


def _local(moment: str) -> str:
    return f"{datetime.fromisoformat(moment).astimezone():%m-%d %H:%M}"


def print_queue(cases: Sequence[Mapping[str, Any]], problems: Sequence[Mapping[str, Any]]) -> None:
    if not cases:
        print("No cases yet.")
    else:
        print_table(
            ["Case", "Scanned", "Received", "Patient", "State", "Export", "Lowest", "Reasons"],
            (
                [
                    case["id"],
                    _scan_time(case["scanned"]),
                    _local(case["received"]),
                    *(case[key] for key in ("patient_id", "state", "export", "lowest_bound", "reasons")),
                ]
                for case in cases
            ),
        )
    if problems:
        print_table(
            ["Problem", "About", "Reason"],
            ([each[key] for key in ("kind", "about", "reason")] for each in problems),
        )
