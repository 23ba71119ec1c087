"""Adapt one scan after another, and write each one's folder and the course's trend."""

import gc
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Literal, Unpack

from couchside.adaptation import Adapter
from couchside.course.scans import Folder, Scan, find_scans, patient_of
from couchside.course.trend import ScanResult, Trend
from couchside.dicom.objects import Identity, Kind
from couchside.errors import CouchsideError, InputError, one_line
from couchside.report import Options
from couchside.result import Outputs, clear_result
from couchside.times import readable_time

TABLE, DETAILS, PICTURE = "trend.csv", "trend.json", "trend.png"
_OUR_FOLDER = re.compile(r"scan-\d{2,}(_[\d_-]+)?")
_NAMED_FILES = 3
_Path = str | PathLike[str]


def adapt_course(
    plan_dir: _Path,
    cbct_dirs: _Path | Iterable[_Path],
    out: _Path,
    *,
    registration: Literal["rigid", "deformable"] = "deformable",
    refine: bool = True,
    method: Literal["default", "published"] = "default",
    device: Literal["cpu", "cuda"] | None = None,
    models: _Path | None = None,
    rules: _Path | None = None,
    **outputs: Unpack[Outputs],
) -> Trend:
    """Adapt a plan to every CBCT in some folders or zips, and write the results and their trend to `out`.

    The keywords are those of `adapt` and of `Adaptation.save`. A scan that fails does not stop the
    others, and is among the trend's `problems`. Raises a `CouchsideError` if no scan gives contours.
    """
    adapter = Adapter(plan_dir, Options(registration, refine, method), device, models, rules)
    given = [cbct_dirs] if isinstance(cbct_dirs, str | PathLike) else cbct_dirs
    return Study(adapter, Path(plan_dir), [Path(each) for each in given]).run(Path(out), outputs)


class Study:
    """Finds the scans at once, and keeps only their headers until each one's turn."""

    def __init__(self, adapter: Adapter, plan_dir: Path, paths: Sequence[Path]) -> None:
        self.adapter = adapter
        self.folders = [Folder.read(path, keep=len(paths) == 1) for path in dict.fromkeys(paths)]
        for folder in self.folders:
            if folder.path.resolve() == plan_dir.resolve() and folder.objects:
                adapter.objects = folder.objects
        self.scans = find_scans(self.folders, adapter.objects)

    def run(self, out: Path, outputs: Outputs, track: Callable[[list[Scan]], Iterable[Scan]] = iter) -> Trend:
        """`track` can show the progress through the scans."""
        patient, results = patient_of(self.adapter.objects), self._unread()
        if not self.scans:
            raise InputError(results[0].reasons[0] if results else "there is no CT series but the plan's")
        own = [s for s in self.scans if s.is_cbct and _conflict(s, patient) != "patient ID"]
        days = list(dict.fromkeys(map(_day, own)))
        _clear(out)
        done = []
        for scan in track(self.scans):
            result = _not_adapted(scan, patient)
            if scan in own:
                result = replace(
                    result, fraction=days.index(_day(scan)) + 1, reasons=_order_doubts(scan, own)
                )
                name = f"scan-{own.index(scan) + 1:0{max(2, len(str(len(own))))}}_{result.scanned}"
                folder = out / name.replace(" ", "_").replace(":", "").rstrip("_")
                result = self._adapt(scan, result, patient, folder, outputs)
                gc.collect()  # or arrays that sit in a cycle could outlast many scans
            done.append(result)
        return _save(Trend(done + results), out)

    def remarks_on_other_cts(self) -> list[str]:
        """Name each series that is passed over and is someone else's, for one who adapts a single CBCT."""
        cbcts = [scan.header.identity for scan in self.scans if scan.is_cbct]
        return [
            f"{scan.source} also holds a CT that differs from the CBCT in {conflict}. It was not used."
            for scan in self.scans
            if not scan.is_cbct and (conflict := _conflict(scan, cbcts[0]))
        ]

    def _unread(self) -> list[ScanResult]:
        results = []
        for folder in self.folders:
            causes = [f"{error}." for error in folder.damage[:_NAMED_FILES]]
            if (more := len(folder.damage) - _NAMED_FILES) > 0:
                causes.append(f"{more} more files are damaged.")
            if not causes and not any(header.kind is Kind.CT for _, header in folder.objects):
                causes = [f"{folder.path} holds no CT series."]
            if causes:
                results.append(ScanResult("failed", causes, str(folder.path)))
        return results

    def _adapt(
        self, scan: Scan, result: ScanResult, patient: Identity, folder: Path, outputs: Outputs
    ) -> ScanResult:
        try:
            adaptation = self.adapter([*scan.slices, *scan.beside], {})
        except Exception as error:  # whatever it is, the next scan may fare better
            kind = "" if isinstance(error, CouchsideError) else f"{type(error).__name__}: "
            reason = f"No contours: {kind}{one_line(error).rstrip('.')}."
            return replace(result, status="failed", reasons=[reason, *result.reasons])
        adaptation.save(folder, **outputs)
        report = adaptation.report
        doubted = _conflict(scan, patient) or not adaptation.outcome.registration.same_bones
        return replace(
            result,
            status="doubtful_identity" if doubted else report.status,
            reasons=[*report.reasons, *result.reasons],
            folder=folder.name,
            report=report,
        )


def _conflict(scan: Scan, patient: Identity) -> str | None:
    return scan.header.identity.conflict(patient)


def _day(scan: Scan) -> str:
    return scan.time[:8] or scan.header.series_uid


def _order_doubts(scan: Scan, own: Sequence[Scan]) -> list[str]:
    if scan.time and sum(other.time == scan.time for other in own) == 1:
        return []
    return ["Its time is missing or shared, so its place in the course follows the order of the files."]


def _not_adapted(scan: Scan, patient: Identity) -> ScanResult:
    result = ScanResult(
        "skipped",
        ["Not adapted: nothing marks this CT as a CBCT, as it does others in its folder."],
        str(scan.source),
        scan.header.series_uid,
        readable_time(scan.time),
    )
    if conflict := _conflict(scan, patient):
        reason = f"Not adapted: this scan and the plan differ in {conflict}."
        return replace(result, status="doubtful_identity", reasons=[reason])
    return result


def _clear(out: Path) -> None:
    """An earlier course's scans beside this one's would be taken for its own."""
    out.mkdir(parents=True, exist_ok=True)
    for name in (TABLE, DETAILS, PICTURE):
        (out / name).unlink(missing_ok=True)
    for report in list(out.glob("scan-*/report.json")):
        if _OUR_FOLDER.fullmatch(report.parent.name):
            clear_result(report.parent)
            with suppress(OSError):  # the user has put files of their own there
                report.parent.rmdir()


def _save(trend: Trend, out: Path) -> Trend:
    from couchside.course.plot import draw_trend  # Matplotlib is slow to load

    (out / TABLE).write_text(trend.to_csv(), "utf-8-sig", "replace", newline="")
    (out / DETAILS).write_text(trend.to_json(), "utf-8", "replace")
    if not any(scan.report for scan in trend.scans):
        raise InputError(f"no scan gave contours, as {out / TABLE} shows. {trend.problems[0].reasons[0]}")
    draw_trend(trend, out / PICTURE)
    return trend
