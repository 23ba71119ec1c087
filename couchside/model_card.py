"""Say in words what a bundle's manifest holds."""

from collections.abc import Iterable
from typing import Any

from couchside.report import score_notice

_GROUPS = {"refiner": "The refiner", "predictor": "The Dice predictor", "calibration": "The lower bound"}


def _table(head: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    lines = [list(head), *rows]
    lines.insert(1, ["---"] * len(list(lines[0])))
    return "\n".join(f"| {' | '.join(str(cell).replace('|', '/') for cell in line)} |" for line in lines)


def _organs(config: dict[str, Any]) -> list[str]:
    return [*config["organs"], *config.get("met", [])]


def model_card(manifest: dict[str, Any]) -> str:
    facts = manifest["facts"]
    networks = (
        (role, entry["kind"], f"{entry['parameters']:,}", ", ".join(_organs(entry["config"])))
        for role, entry in manifest["networks"].items()
    )
    figures = facts["calibration"]
    columns = list(next(iter(figures.values())))
    parts = [
        f"# Model bundle {manifest['checksum'][:12]}",
        "These networks refine propagated head-and-neck contours on a CBCT, and estimate each one's Dice. "
        "They are for research: they are no medical device, and have no clinical validation. "
        + score_notice(bool(facts["commissioned"])),
        _table(("Network", "Kind", "Parameters", "Organs known by name"), networks),
        "## Data",
        *facts["history"],
        _table(
            ("Trained or calibrated", "Patients"),
            ((_GROUPS[g], len(ids)) for g, ids in facts["patients"].items()),
        ),
        "## Figures",
        "On the calibration patients, whom neither network was trained on, with default settings. "
        "The bound was set on these same contours, so its coverage is no independent test.",
        _table(
            ["", *(column.replace("_", " ").capitalize() for column in columns)],
            ([kind.replace("_", " ").capitalize(), *row.values()] for kind, row in figures.items()),
        ),
    ]
    return "\n\n".join(parts) + "\n"
