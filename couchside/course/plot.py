"""Draw each structure's volume, shift and score through a course."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from couchside.course.trend import ScanResult, Trend
from couchside.report import StructureReport, score_notice

MAX_STRUCTURES = 30
_ROW_INCHES, _TOP_INCHES, _BOTTOM_INCHES = 1.25, 1.25, 0.7
_BANDS = {
    "needs_review": ("#FBE9C6", "Needs review"),
    "doubtful_identity": ("#F4B6B0", "May be another patient"),
    "failed": ("#DDDDDD", "Failed"),
}
_Value = Callable[[StructureReport], float | None]


def _shift(axis: int) -> _Value:
    return lambda entry: entry.shift_mm[axis] if entry.shift_mm else None


_PANELS: dict[str, tuple[tuple[float, float], dict[str, tuple[str, str, _Value]]]] = {
    "Volume, % from the plan's": (
        (-10, 10),
        {"Volume": ("black", "o-", lambda e: None if e.volume_change is None else 100 * e.volume_change)},
    ),
    "Shift after rigid alignment, mm": (
        (-3, 3),
        {
            "Left": ("#0072B2", "o-", _shift(0)),
            "Posterior": ("#D55E00", "o-", _shift(1)),
            "Superior": ("#009E73", "o-", _shift(2)),
        },
    ),
    "Predicted Dice": (
        (0.8, 1),
        {
            "Estimate": ("#332288", "o-", lambda entry: entry.predicted_dice),
            "Lower bound": ("#CC79A7", "o-", lambda entry: entry.dice_lower_bound),
            "Its threshold": ("grey", "_--", lambda entry: entry.threshold),
        },
    ),
}
"""The least range of each column, so that noise looks like noise, and its lines."""


def draw_trend(trend: Trend, path: Path) -> None:
    """Save a row of plots for each target, organ and body. A scan in doubt is kept out of the lines."""
    scans = [scan for scan in trend.scans if scan.fraction]
    names = _structures(scans)
    shown = names[:MAX_STRUCTURES]
    height = _TOP_INCHES + _ROW_INCHES * len(shown) + _BOTTOM_INCHES
    figure = Figure(figsize=(13, height))
    margins = {
        "top": 1 - _TOP_INCHES / height,
        "bottom": _BOTTOM_INCHES / height,
        "left": 0.17,
        "right": 0.99,
    }
    grid = figure.subplots(len(shown), 3, squeeze=False, gridspec_kw=margins | {"hspace": 0.35})
    for name, row in zip(shown, grid, strict=True):
        _draw_row(row, name, scans)
    for top, bottom, title in zip(grid[0], grid[-1], _PANELS, strict=True):
        top.set_title(title, pad=22)
        top.legend(loc="lower center", bbox_to_anchor=(0.5, 0.97), ncols=3, frameon=False, fontsize=8)
        bottom.set_xlabel("Fraction")
    statuses = {scan.status for scan in scans}
    if bands := [Patch(color=c, label=label) for status, (c, label) in _BANDS.items() if status in statuses]:
        figure.legend(handles=bands, loc="upper right", ncols=3, frameon=False)
    figure.text(0.01, 1 - 0.1 / height, _caption(trend, len(names)), va="top", fontsize=9)
    figure.savefig(path, dpi=90)


def _structures(scans: Sequence[ScanResult]) -> list[str]:
    entries = [pair for scan in scans if scan.report for pair in scan.report.structures.items()]
    roles = {name: entry.role for name, entry in entries if entry.volume_cc}
    known = [name for role in ("target", "organ", "body") for name in sorted(roles) if roles[name] == role]
    return known or list(roles) or [entries[0][0]]


def _caption(trend: Trend, structures: int) -> str:
    report = next(scan.report for scan in trend.scans if scan.report)
    absent = sum(not scan.fraction for scan in trend.problems)
    remarks = [
        f"Left out as unreadable or another patient's: {absent}." if absent else "",
        f"These are {MAX_STRUCTURES} of {structures} structures." if structures > MAX_STRUCTURES else "",
        "trend.csv has every figure and reason.",
    ]
    return f"{score_notice(report.commissioned)}\n{' '.join(filter(None, remarks))}"


def _draw_row(row: Sequence[Axes], name: str, scans: Sequence[ScanResult]) -> None:
    entries = [scan.report.structures.get(name) if scan.report else None for scan in scans]
    doubted = np.array([scan.status == "doubtful_identity" for scan in scans])
    for axes, (least, lines) in zip(row, _PANELS.values(), strict=True):
        axes.update_datalim([(0, end) for end in least])
        for label, (colour, form, value) in lines.items():
            values = np.array([entry and value(entry) for entry in entries], float)
            axes.plot(
                np.where(doubted, np.nan, values), form, color=colour, label=label, markersize=3, lw=1.2
            )
            axes.plot(np.where(doubted, values, np.nan), "x", color=colour, markersize=4)
        _mark_scans(axes, scans)
    for axes in row[:2]:
        axes.axhline(0, color="grey", linewidth=0.6, zorder=1)
    partial = "\n(partly seen)" * any(entry and entry.partial for entry in entries)
    row[0].set_ylabel(name[:22] + partial, rotation=0, ha="right", va="center", parse_math=False)


def _mark_scans(axes: Axes, scans: Sequence[ScanResult]) -> None:
    """Scans stand side by side, and a day's later ones have no number of their own."""
    firsts = {scan.fraction: place for place, scan in reversed(list(enumerate(scans)))}
    numbered = sorted(firsts.items(), key=lambda pair: pair[1])[:: -(-len(firsts) // 12)]
    axes.set_xticks([place for _, place in numbered], [str(fraction) for fraction, _ in numbered])
    axes.set_xlim(-0.5, len(scans) - 0.5)
    axes.set_ymargin(0.1)
    axes.tick_params(labelsize=8)
    axes.locator_params("y", nbins=4)
    for place, scan in enumerate(scans):
        if scan.status in _BANDS:
            axes.axvspan(place - 0.5, place + 0.5, color=_BANDS[scan.status][0], linewidth=0, zorder=0)
