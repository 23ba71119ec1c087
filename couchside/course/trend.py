"""What became of each scan of a course, as values and as tables."""

import json
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from couchside.report import Report, StructureReport
from couchside.spreadsheet import csv_line

Status = Literal["passed", "needs_review", "doubtful_identity", "failed", "skipped"]
_OF_SCAN = ("fraction", "scanned", "status", "folder")
_OF_STRUCTURE = (
    *("role", "rule", "plan_volume_cc", "volume_cc", "volume_change", "seen"),
    *("predicted_dice", "dice_lower_bound", "threshold", "flagged"),
)
_SHIFTS = ("shift_mm", "shift_left_mm", "shift_posterior_mm", "shift_superior_mm")
_ORIGIN = ("source", "series_uid")


@dataclass(frozen=True)
class ScanResult:
    """One scan, or something in a scan's place that could not be read."""

    status: Status
    reasons: list[str]
    source: str
    """The folder or zip that it was found in."""
    series_uid: str = ""
    scanned: str = ""
    """As much of `YYYY-MM-DD HH:MM`, in the scanner's time, as the scan tells."""
    fraction: int | None = None
    """Counts the days on which the patient has a CBCT here, from 1."""
    folder: str | None = None
    """The name of the folder with its contours, if it has any."""
    report: Report | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Trend:
    """A course's scans, in the order of their time."""

    scans: list[ScanResult]

    @property
    def problems(self) -> list[ScanResult]:
        """Those that failed, or that may be another patient's."""
        return [scan for scan in self.scans if scan.status in ("failed", "doubtful_identity")]

    def rows(self) -> Iterator[dict[str, Any]]:
        """Yield a row for each structure of each scan, and one for each scan without contours."""
        for scan in self.scans:
            entries = scan.report.structures if scan.report else {}
            for name in [name for name, entry in entries.items() if entry.rule != "leave_out"] or [""]:
                yield {
                    **{key: getattr(scan, key) for key in _OF_SCAN},
                    "structure": name,
                    **_figures(entries.get(name)),
                    "reasons": " ".join(scan.reasons),
                    **{key: getattr(scan, key) for key in _ORIGIN},
                }

    def to_csv(self) -> str:
        rows = list(self.rows())
        return "".join(map(csv_line, [rows[0], *(row.values() for row in rows)]))

    def to_json(self) -> str:
        return json.dumps({"scans": list(map(_plain, self.scans))}, indent=1, ensure_ascii=False)


def _figures(entry: StructureReport | None) -> dict[str, Any]:
    if entry is None:
        return dict.fromkeys((*_OF_STRUCTURE, *_SHIFTS))
    shifts = [math.hypot(*entry.shift_mm), *entry.shift_mm] if entry.shift_mm else [None] * len(_SHIFTS)
    return {key: getattr(entry, key) for key in _OF_STRUCTURE} | dict(zip(_SHIFTS, shifts, strict=True))


def _plain(scan: ScanResult) -> dict[str, Any]:
    return asdict(scan) | {"report": scan.report and json.loads(scan.report.to_json())}
