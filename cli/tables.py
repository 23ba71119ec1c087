"""Tables for the terminal. They are laid out here, since rich takes a fifth of the queue's time for it."""

import shutil
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

from cli.output import printable, say
from couchside.times import readable_time

_LEAST_ROOM = 30
_FIGURES = ("rule", "plan_volume_cc", "volume_cc", "predicted_dice", "dice_lower_bound", "threshold")


def _text(value: Any) -> str:
    return f"{value:.2f}" if isinstance(value, float) else "" if value is None else printable(str(value))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """A row's last cell may be a list of lines. A terminal wraps it, under the row if there is no room."""
    table = [columns, *rows]
    cells = [[_text(value) for value in row[:-1]] for row in table]
    widths = [max(map(len, column)) + 2 for column in zip(*cells, strict=True)]
    screen = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize  # whole, for grep
    for row, start in zip(table, cells, strict=True):
        last = [_text(line) for line in (row[-1] if isinstance(row[-1], list) else [row[-1]])]
        beside = screen - sum(widths) >= min(_LEAST_ROOM, max(map(len, last), default=0))
        indent = sum(widths) if beside else 4
        lines = [part for line in last for part in textwrap.wrap(line, max(screen - indent, 1))]
        first = lines.pop(0) if beside and lines else ""
        print(("".join(map(str.ljust, start, widths)) + first).rstrip())
        for line in lines:
            print(" " * indent + line)
    print()


def print_report(report: Mapping[str, Any]) -> None:
    """Print a `report.json`."""
    print_table(
        ["Structure", "Rule", "Plan cc", "Today cc", "Dice", "At least", "Threshold", "Remarks"],
        (
            [entry["exported_as"] or name, *(entry[key] for key in _FIGURES), _remarks(entry)]
            for name, entry in report["structures"].items()
        ),
    )
    say(f"Status: {report['status']}")
    for reason in report["reasons"]:
        say(f"  {reason}")
    say(report["notice"])


def _remarks(entry: Mapping[str, Any]) -> list[str]:
    seen = [f"{entry['seen']:.0%} seen"] if entry["partial"] else []
    return [*["FLAGGED"] * entry["flagged"], *seen, *entry["notes"]]


def print_plans(plans: Sequence[Mapping[str, Any]]) -> None:
    print_table(
        ["Plan", "Label", "Name", "CT", "Received", "State", "Active", "Reasons"],
        (
            [
                *(plan[key] for key in ("id", "label", "patient_name")),
                readable_time(plan["ct_scanned"] or ""),
                _local(plan["received"]),
                plan["state"],
                "active" * plan["active"],
                plan["reasons"],
            ]
            for plan in plans
        ),
    )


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
                    readable_time(case["scanned"]),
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
