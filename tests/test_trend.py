"""`couchside adapt` on a whole course."""

import csv
import json
import shutil
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from matplotlib.image import imread

import couchside
from cli.main import run
from couchside import adaptation
from couchside.course.study import Study
from couchside.dicom.folders import read_folder
from couchside.errors import InputError
from couchside.simulation.course import save_files, structure_file
from couchside.structures import Structure
from tests.helpers import dataset_of, edited, tiny_plan, tiny_series


def on(files, moment, **changes):
    return [edited(data, SeriesDate=moment[:8], SeriesTime=moment[8:], **changes) for data in files]


def table(out):
    with (out / "trend.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_a_folder_of_scans_gives_a_trend_and_names_what_is_wrong(
    course, fraction, stranger, tmp_path, monkeypatch, capsys
):
    tumour = next(each for each in course.structures if each.name.startswith("GTV"))
    drawn = [*course.structures, Structure("=1+1", tumour.loops)]
    save_files([*course.ct_files, structure_file(drawn, course.ct_files)], tmp_path / "plan")
    scans, out = tmp_path / "scans", tmp_path / "out"
    save_files(on(fraction.files, "202603100900"), scans / "a")
    save_files(on(stranger.files, "202603050900"), scans / "b")
    save_files(on(fraction.files, "202603020815", SeriesInstanceUID="1.2.1"), scans / "c")
    shutil.make_archive(scans / "c", "zip", scans / "c")
    shutil.rmtree(scans / "c")
    save_files(on(tiny_series(patient_id="OTHER"), "202603030900"), scans / "d")
    broken = save_files(on(tiny_series(patient_id=course.patient_id), "202603040900"), scans / "e")
    (broken / "0004.dcm").write_bytes((broken / "0004.dcm").read_bytes()[:-100])

    prepared, alive = [], []
    prepare, read = adaptation.prepare_plan, adaptation.read_cbct

    def read_cbct(objects):
        assert not any(volume() is not None for volume in alive), "an earlier scan is still in memory"
        alive.append(weakref.ref((series := read(objects)).volume.array))
        return series

    monkeypatch.setattr(adaptation, "prepare_plan", lambda *given: prepared.append(1) or prepare(*given))
    monkeypatch.setattr(adaptation, "read_cbct", read_cbct)
    assert run(["adapt", str(tmp_path / "plan"), str(scans), "--out", str(out), "--no-refine", "--json"]) == 3
    printed = capsys.readouterr()
    assert printed.err == "Error: of 6 scans, 2 failed, and 2 may be another patient's\n"
    assert (len(prepared), len(alive)) == (1, 3)

    found = json.loads(printed.out)["scans"]
    assert found == json.loads((out / "trend.json").read_text())["scans"]
    expected = [
        (1, "passed", "scan-01_2026-03-02_0815", ""),
        (None, "doubtful_identity", None, "differ in patient ID"),
        (2, "failed", None, "No contours: CBCT"),
        (3, "doubtful_identity", "scan-03_2026-03-05_0900", "may be another patient"),
        (4, "passed", "scan-04_2026-03-10_0900", ""),
        (None, "failed", None, "0004.dcm"),
    ]
    for scan, (*wanted, words) in zip(found, expected, strict=True):
        assert [scan["fraction"], scan["status"], scan["folder"]] == wanted
        assert words in " ".join(scan["reasons"])
    assert dataset_of((out / expected[3][2] / "RS.dcm").read_bytes()).StructureSetLabel == "0305 0900 REVIEW"

    rows = table(out)
    assert [row["status"] for row in rows if not row["structure"]] == [
        "doubtful_identity",
        "failed",
        "failed",
    ]
    assert "'=1+1" in {row["structure"] for row in rows}
    row = next(row for row in rows if (row["fraction"], row["structure"]) == ("4", "Parotid_L"))
    entry = json.loads((out / row["folder"] / "report.json").read_text())["structures"]["Parotid_L"]
    assert [float(row[key]) for key in ("volume_cc", "shift_superior_mm", "shift_mm")] == pytest.approx(
        [entry["volume_cc"], entry["shift_mm"][2], np.linalg.norm(entry["shift_mm"])], abs=1e-4
    )
    picture = np.rint(255 * imread(out / "trend.png")[..., :3])
    assert (picture == (0xF4, 0xB6, 0xB0)).all(-1).mean() > 0.05  # the stranger's band


@pytest.fixture
def fates(tmp_path):
    """Run a study whose every adaptation fails at once, and return its table."""
    save_files(tiny_plan(), tmp_path / "plan")

    class Failing(SimpleNamespace):
        def __call__(self, *_):
            raise ZeroDivisionError("boom")

    def fates(*names, plan="plan"):
        adapter = Failing(objects=read_folder(tmp_path / plan))
        with pytest.raises(InputError, match="no scan gave contours"):
            Study(adapter, tmp_path / plan, [tmp_path / name for name in names]).run(tmp_path / "out", {})
        return table(tmp_path / "out")

    return fates


def test_scans_are_ordered_by_time_counted_by_day_and_taken_once(fates, tmp_path):
    times = {"a": "", "b": "202601020930", "c": "202601020800", "d": "202512310800", "e": "202512310800"}
    for name, moment in times.items():
        save_files(on(tiny_series(), moment), tmp_path / name)
    shutil.make_archive(tmp_path / "b", "zip", tmp_path / "b")
    rows = fates(*times, "b.zip", "plan")
    assert [(row["source"][-1], row["fraction"]) for row in rows] == list(zip("decba", "11223", strict=True))
    assert {row["reasons"].split(" Its ")[0] for row in rows} == {"No contours: ZeroDivisionError: boom."}
    assert ["order of the files" in row["reasons"] for row in rows] == [True, True, False, False, True]


def test_all_that_is_not_adapted_has_a_row(fates, tmp_path):
    others = [*tiny_series("Diagnostic CT"), *tiny_plan("P2")]
    save_files([*on(tiny_series(), "202001010800"), *others], tmp_path / "mixed")
    (tmp_path / "mixed" / "cut.zip").write_bytes(b"PK")
    (tmp_path / "empty").mkdir()
    rows = fates("mixed", "empty", "absent")
    expected = [
        *[("failed", "boom"), ("skipped", "nothing marks this CT"), ("doubtful_identity", "patient ID")],
        *[("failed", "cut.zip"), ("failed", "holds no CT series"), ("failed", "not a folder")],
    ]
    for row, (status, words) in zip(rows, expected, strict=True):
        assert (row["status"], words in row["reasons"]) == (status, True), row


def test_two_patients_plans_make_no_course(tmp_path):
    save_files(
        [*tiny_plan(), *tiny_plan("P2"), *tiny_series(), *tiny_series(patient_id="P2")], tmp_path / "all"
    )
    with pytest.raises(InputError, match="under 2 patient IDs"):
        couchside.adapt_course(tmp_path / "all", tmp_path / "all", tmp_path / "out")


def test_an_earlier_courses_results_go_and_the_users_files_stay(fates, tmp_path):
    ours = ["scan-07_2020-01-01_0800/RS.dcm", "scan-07_2020-01-01_0800/report.json", "scan-08/report.json"]
    theirs = ["scan-08/notes.txt", "scan-09/RS.dcm", "scan-final/report.json"]
    for name in [*ours, *theirs, "trend.png"]:
        (tmp_path / "out" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "out" / name).touch()
    save_files(tiny_series(), tmp_path / "a")
    fates("a")
    left = {str(path.relative_to(tmp_path / "out")) for path in (tmp_path / "out").rglob("*.*")}
    assert left == {*theirs, "trend.csv", "trend.json"}


def test_one_scan_beside_another_patients_ct_is_adapted_with_a_note(course, fraction, tmp_path, capsys):
    save_files(course.plan_files, tmp_path / "plan")
    save_files([*fraction.files, *tiny_series("CT simulator", "OTHER")], tmp_path / "cbct")
    paths = [str(tmp_path / "plan"), str(tmp_path / "cbct"), "--out", str(tmp_path)]
    assert run(["adapt", *paths, "--registration", "rigid", "--no-refine", "--json"]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out) == json.loads((tmp_path / "report.json").read_text())
    assert "a CT that differs from the CBCT in patient ID" in printed.err
