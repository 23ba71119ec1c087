"""Rerun a known case, and measure the result against the truth or an earlier one. Nothing is sent."""

import io
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pydicom
from sqlalchemy import select

from couchside.adaptation import Adapter, write_outcome
from couchside.dicom.folders import read_folder
from couchside.dicom.inputs import read_cbct
from couchside.dicom.read_structures import frame_of, read_structures
from couchside.errors import InputError
from couchside.geometry import Array, Grid
from couchside.report import Options
from couchside.settings import Settings
from couchside.simulation.course import Course, save_files
from couchside.simulation.phantom import make_phantom
from couchside.structures import Structure
from db import expected
from db.database import Database
from db.installation import write_whole
from db.models import Case, ExpectedChange
from workers import compute, inputs
from workers.compare import dice

_POINT_MM = 0.5
_TRUE_ORGAN_DICE, _TRUE_OTHER_DICE = 0.92, 0.85  # targets are not refined
_SCORES = ("predicted_dice", "dice_lower_bound")


@dataclass(frozen=True)
class Result:
    rtstruct: bytes
    report: dict[str, Any]

    @cached_property
    def _dataset(self) -> pydicom.Dataset:
        return pydicom.dcmread(io.BytesIO(self.rtstruct))

    @cached_property
    def structures(self) -> dict[str, Structure]:
        """By the plan's names."""
        drawn = {each.name: each for each in read_structures(self._dataset)}
        names = {name: entry["exported_as"] for name, entry in self.report["structures"].items()}
        return {name: drawn[own.strip()] for name, own in names.items() if own}

    @property
    def frame_uid(self) -> str:
        return frame_of(self._dataset)

    @classmethod
    def load(cls, folder: Path) -> "Result":
        try:
            result = cls((folder / "RS.dcm").read_bytes(), json.loads((folder / "report.json").read_bytes()))
            _ = result.structures, result.report["status"]
        except (FileNotFoundError, ValueError, LookupError, TypeError, pydicom.errors.InvalidDicomError):
            raise InputError(f"{folder} holds no baseline: make one with --record") from None
        return result

    def save(self, folder: Path) -> None:
        os.umask(0o077)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "report.json").unlink(missing_ok=True)  # it goes in last, so half a baseline is none
        (folder / "RS.dcm").write_bytes(self.rtstruct)
        write_whole(folder / "report.json", json.dumps(self.report, indent=1))


@dataclass(frozen=True)
class Rerun:
    result: Result
    scan: Grid
    truth: dict[str, list[Array]] | None = None


@dataclass(frozen=True)
class Tolerances:
    dice: float
    score: float


@dataclass(frozen=True)
class Figure:
    subject: str
    measure: str
    found: float | str | None
    wanted: str
    within: bool


def rerun_files(settings: Settings, plan: Path, cbct: Path) -> Rerun:
    scanned = read_folder(cbct)
    made = Adapter(plan, Options(), settings.device, settings.models, settings.rules)(scanned, {})
    return Rerun(Result(made.rtstruct, json.loads(made.report.to_json())), read_cbct(scanned).volume.grid)


def rerun_phantom(settings: Settings) -> Rerun:
    """It goes through files, so that reading and writing DICOM are checked too."""
    course = Course(phantom := make_phantom(0), "PHANTOM", pixels=160)
    day = course.fraction(1)
    with TemporaryDirectory() as name:
        folders = save_files(course.plan_files, Path(name, "plan")), save_files(day.files, Path(name, "cbct"))
        rerun = rerun_files(settings, *folders)
    entries = rerun.result.report["structures"]
    whole = [name for name in phantom.organs if entries[name]["exported_as"] and not entries[name]["partial"]]
    return replace(rerun, truth={name: phantom.outline(name, day.volume.grid, day.motion) for name in whole})


def rerun_stored(settings: Settings, database: Database, case_id: int) -> tuple[Rerun, Result]:
    """Return a case's result today, and that which it got."""
    with database.read() as session:
        if (case := session.get(Case, case_id)) is None or not (case.report and case.plan):
            raise InputError(f"there is no case {case_id} with a result")
        stored = Result(database.files.get(str(case.rtstruct_file)), case.report)
        # The accepted changes are those of that day: one that was withdrawn by then left its flag.
        earlier = select(ExpectedChange).filter_by(structure_set_id=case.plan.structure_set_id)
        accepted = {
            each.structure: expected.Accepted(each.volume_change, each.case_id)
            for each in session.scalars(earlier.where(ExpectedChange.at < case.finished_at).order_by("id"))
            if not expected.can_expect(case.report["structures"][each.structure])
        }
        given = replace(inputs.of_case(session, case), accepted=accepted)
    plan, plan_slices, cbct, outcome = compute.adapt_inputs(settings, database, given, {})
    made = write_outcome(plan, plan_slices, cbct, outcome)
    return Rerun(Result(made.rtstruct, json.loads(made.report.to_json())), cbct.volume.grid), stored


def _same(subject: str, measure: str, found: str, wanted: str) -> Figure:
    return Figure(subject, measure, found, wanted, found == wanted)


def _overlap(name: str, measure: str, value: float, least: float) -> Figure:
    return Figure(name, measure, round(value, 4), f"at least {least}", value >= least)


def against_truth(rerun: Rerun, must_pass: bool) -> Iterator[Figure]:
    if rerun.truth is None:
        return
    if must_pass:
        yield _same("case", "status", rerun.result.report["status"], "passed")
    for name, loops in rerun.truth.items():
        found = dice(rerun.result.structures[name].loops, loops, rerun.scan)
        organ = rerun.result.report["structures"][name]["role"] == "organ"
        yield _overlap(name, "Dice with the truth", found, _TRUE_ORGAN_DICE if organ else _TRUE_OTHER_DICE)


def _fate(entry: dict[str, Any] | None) -> str:
    if entry is None:
        return "absent"
    flags = [f"flagged for {check}" for check in sorted(set(entry["failed_checks"]))]
    return ", ".join([entry["rule"], *["not sent"] * (not entry["exported_as"]), *flags])


def _contours(new: Structure, old: Structure, name: str, scan: Grid, least: float) -> Iterator[Figure]:
    if new.loops or old.loops:
        yield _overlap(name, "Dice with the baseline", dice(new.loops, old.loops, scan), least)
    if len(new.points) != len(old.points):
        yield _same(name, "points", str(len(new.points)), str(len(old.points)))
    elif new.points:
        moved = float(np.linalg.norm(np.subtract(new.points, old.points), axis=-1).max())
        yield Figure(
            name, "mm from the baseline", round(moved, 2), f"at most {_POINT_MM}", moved <= _POINT_MM
        )


def against_baseline(rerun: Rerun, baseline: Result, limits: Tolerances) -> Iterator[Figure]:
    now = rerun.result
    if rerun.truth is None and now.frame_uid != baseline.frame_uid:  # the phantom's is new each time
        raise InputError("the baseline is that of another scan")
    yield _same("case", "status as in the baseline", now.report["status"], baseline.report["status"])
    entries, before = now.report["structures"], baseline.report["structures"]
    for name in entries | before:
        yield _same(name, "rule and flags", _fate(entries.get(name)), _fate(before.get(name)))
        if name in now.structures and name in baseline.structures:
            yield from _contours(
                now.structures[name], baseline.structures[name], name, rerun.scan, limits.dice
            )
            for key in _SCORES:
                new, old = entries[name][key], before[name][key]
                if new is not None or old is not None:
                    within = None not in (new, old) and round(abs(new - old), 6) <= limits.score
                    yield Figure(name, key, new, f"{old} ± {limits.score}", within)
