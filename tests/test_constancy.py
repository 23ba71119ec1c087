"""`couchside constancy` passes on the same result, and fails on one that has really changed."""

import json
import os

import numpy as np
import pytest
from click.testing import CliRunner

from cli import constancy
from cli.main import commands
from couchside.dicom.series import read_series
from couchside.errors import InputError
from couchside.settings import Settings
from couchside.simulation.course import structure_file
from couchside.structures import Structure
from tests.clinic import run
from tests.desk import discs, report_of, scan
from tests.helpers import dataset_of, only_on_sqlite, parsed
from tests.stored import files, rows, traces


def check(settings, *options):
    """Return what is out of tolerance, and all figures."""
    ended = CliRunner().invoke(commands, ["constancy", "--json", *options], env=settings.to_environment())
    answer = json.loads(ended.stdout)
    out = {(each["subject"], each["measure"]) for each in answer["figures"] if not each["within"]}
    assert ended.exit_code == bool(out) != answer["passed"]
    return out, answer["figures"]


def test_the_phantom_holds_until_it_is_only_moved_rigidly(tmp_path, monkeypatch, patient, course, fraction):
    monkeypatch.setattr(constancy, "make_phantom", lambda _: patient)  # the same, and made already
    monkeypatch.setattr(constancy, "Course", lambda *_, **__: course)
    monkeypatch.setattr(course, "fraction", lambda _: fraction)
    settings = Settings(data=tmp_path / "data", device="cpu")
    os.umask(0o022)
    out, figures = check(settings, "--record")
    assert not any(path.stat().st_mode & 0o077 for path in tmp_path.rglob("*"))
    assert not out and len(figures) > 10
    recorded = files(settings.data)

    options = constancy.Options("rigid", refine=False)
    monkeypatch.setattr(constancy, "Options", lambda: options)
    out, _ = check(settings)
    assert {measure for _, measure in out} >= {
        "Dice with the truth",
        "Dice with the baseline",
        "predicted_dice",
    }
    assert files(settings.data) == recorded


@only_on_sqlite
def test_a_stored_case_gives_its_result_again_and_can_then_be_deleted_whole(clinic, course, fraction):
    clinic.configure(send_to="TPS@127.0.0.1:1", device="cpu")
    clinic.bring([*course.plan_files, *fraction.files])
    for kind in ("prepare", "adapt"):
        clinic.work(kind)
    before, stored = rows(clinic.database), sorted(clinic.settings.data.rglob("*"))
    out, figures = check(clinic.settings, "--case", "1")
    assert not out and sum(each["measure"] == "Dice with the baseline" for each in figures) > 10
    after = rows(clinic.database)
    assert after["audit_events"].pop()["detail"]["deviations"] == 0
    assert (after, sorted(clinic.settings.data.rglob("*"))) == (before, stored)
    with pytest.raises(InputError, match="no case 2 with a result"):
        run(clinic, "constancy", "--case", 2)

    secrets = {
        course.patient_id,
        "Synthetic",
        course.study_uid,
        dataset_of(fraction.files[0]).SeriesInstanceUID,
    }
    assert traces(clinic.database, secrets) == secrets
    run(clinic, "delete", course.patient_id, "--yes")
    assert not traces(clinic.database, secrets) and not any(clinic.settings.data.glob("patient-*"))


def test_each_kind_of_change_is_named_and_a_smaller_one_is_not(tmp_path, monkeypatch):
    slices, settings = scan(), Settings(data=tmp_path / "data")
    grid = read_series(parsed(slices)).volume.grid
    own = ["--plan", "plan", "--cbct", "cbct", "--baseline", str(tmp_path / "baseline")]

    def changed(*options, mm=0.0, names=("Parotid_L", "Clip"), **report):
        drawn = [*discs(10, names[:1], (15 + mm, 15)), Structure("Clip", points=[np.array([9, 9, 4 + mm])])]
        made = constancy.Result(
            structure_file(drawn, slices), json.loads(report_of(names, **report).to_json())
        )
        monkeypatch.setattr(constancy, "rerun_files", lambda *_: constancy.Rerun(made, grid))
        return check(settings, *own, *options)[0]

    assert "holds no baseline" in str(CliRunner().invoke(commands, ["constancy", *own]).exception)
    # Two discs of radius r that lie d apart have a Dice of about 1 - 2d / (pi r).
    assert changed("--record") == changed() == changed(mm=0.28, bound=0.86) == set()
    assert changed(mm=0.35) == {("Parotid_L", "Dice with the baseline")}
    assert changed("--dice", "0.9", mm=0.6) == {("Clip", "mm from the baseline")}
    assert changed(bound=0.835) == {("Parotid_L", "dice_lower_bound"), ("Clip", "dice_lower_bound")}
    assert changed(change=0.3) == {("case", "status as in the baseline"), ("Parotid_L", "rule and flags")}
    assert changed(names=("Parotid_L",)) == {("Clip", "rule and flags")}
    other = constancy.Rerun(constancy.Result(structure_file(discs(9), scan()), {}), grid)
    monkeypatch.setattr(constancy, "rerun_files", lambda *_: other)
    assert "another scan" in str(CliRunner().invoke(commands, ["constancy", *own]).exception)
