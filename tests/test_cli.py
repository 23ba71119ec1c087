import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest
from matplotlib.image import imread

import couchside as library
from benchmarks.scoring import score_case
from cli import tables
from couchside import adapt
from couchside.simulation.course import save_files
from tests.helpers import dataset_of, edited, wait_for
from tests.servers import free_port

DOCS = Path(__file__).parents[1] / "docs"


def couchside(*arguments, **options):
    command = [Path(sys.executable).with_name("couchside"), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


@pytest.fixture(scope="module")
def case(tmp_path_factory, course, fraction):
    folder = tmp_path_factory.mktemp("case")
    save_files(course.plan_files, folder / "plan")
    save_files(fraction.files, folder / "cbct")
    return folder


def test_adapt_writes_contours_and_a_report(case, tmp_path):
    result = couchside("adapt", case / "plan", case / "cbct", "--out", tmp_path, "--device", "cpu")
    assert result.returncode == 0 and "Status: passed" in result.stdout, result.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["seconds"].keys() >= {"read", "registration", "refinement", "quality", "write"}
    parotid = report["structures"]["Parotid_L"]
    assert 0.8 < parotid["dice_lower_bound"] < parotid["predicted_dice"] < 1 and parotid["flagged"] is False
    dataset = dataset_of((tmp_path / "RS.dcm").read_bytes())
    assert re.fullmatch(r"\d{4} \d{4} AUTO", dataset.StructureSetLabel)
    assert "uncommissioned" in dataset.StructureSetROISequence[0].ROIDescription


def test_adapt_exits_0_with_a_flag_for_another_patients_id(case, fraction, tmp_path):
    save_files((edited(data, PatientID="OTHER") for data in fraction.files), tmp_path / "cbct")
    result = couchside(
        "adapt", case / "plan", tmp_path / "cbct", "--out", tmp_path, "--registration", "rigid", "--no-refine"
    )
    assert result.returncode == 0 and "differ in patient ID" in result.stdout
    assert dataset_of((tmp_path / "RS.dcm").read_bytes()).StructureSetLabel.endswith("REVIEW")


def test_the_documented_python_examples_run(case, monkeypatch, capsys):
    page = (DOCS / "python.md").read_text()
    monkeypatch.chdir(case)
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, {})
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("passed") and lines[-2].startswith("1 passed") and "week2.zip" in lines[-1]
    assert (case / "today" / "RS.dcm").exists() and (case / "course" / "trend.png").exists()
    assert [name for name in library.__all__ if f"`{name}" not in page or not getattr(library, name)] == []


def test_real_pancreas_is_better_than_the_clinics_alignment_and_flagged(real_data, tmp_path):
    case = real_data("pancreas")
    result = couchside("adapt", case / "plan", case / "cbct", "--out", tmp_path)
    assert "Status: needs_review" in result.stdout and " refine " not in result.stdout
    scores = score_case(case, (tmp_path / "RS.dcm").read_bytes())
    assert sum(score["dice"] for score in scores.values()) / len(scores) >= 0.66


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["adapt", "cbct", "plan", "--out", "out"], "exactly one structure set"),
        (["adapt", "plan", "nowhere", "--out", "out"], "nowhere is not a folder"),
        (["cases", "--data", "nowhere"], "no Couchside database"),
        (["serve", "--send-to", "host:104"], "send_to: 'host:104' is not AET@HOST:PORT"),
    ],
)
def test_mistakes_get_one_line(case, arguments, cause):
    result = couchside(*arguments, cwd=case)
    assert result.returncode == 1 and cause in result.stderr and result.stderr.count("\n") == 1


def test_serve_stops_and_names_a_port_in_use(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = couchside(
            "serve",
            "--data",
            tmp_path,
            "--dicom-port",
            taken.getsockname()[1],
            "--http-port",
            free_port(),
            timeout=90,
        )
    assert result.returncode == 1 and "cannot listen for DICOM" in result.stderr


def test_demo_sends_one_case_draws_both_and_holds_the_other_for_review(tmp_path):
    for name in ("cli", "db", "dicom_listener", "dl", "review", "workers"):  # the user's own, where they work
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("raise SystemExit('the working folder was imported')")
    clinics = {"COUCHSIDE_DATABASE_URL": f"sqlite:///{tmp_path}/clinic.db"}
    result = couchside("demo", cwd=tmp_path, env=os.environ | clinics, stdin=subprocess.DEVNULL)
    assert result.returncode == 0, result.stderr
    assert re.findall(r"Status: (\w+)", result.stdout) == ["passed", "needs_review"]
    picture = imread(tmp_path / "couchside-demo" / "contours.png")[..., :3]
    assert (picture.max(2) - picture.min(2) > 0.4).mean() > 0.005
    assert not (tmp_path / "clinic.db").exists()

    command = shlex.split(result.stdout.split("run: ")[-1])
    headless = {key: value for key, value in os.environ.items() if "DISPLAY" not in key}
    with subprocess.Popen(command, cwd=tmp_path, env=headless, stdout=subprocess.PIPE, text=True) as demo:
        try:
            page, token = (
                next(line for line in demo.stdout if "token=" in line).strip().split("/#/login?token=")
            )
            with httpx.Client(base_url=f"{page}/api", trust_env=False, timeout=60) as browser:
                csrf = browser.post("/login", json={"token": token}).json()["csrf"]
                (case,) = browser.get("/cases").json()["cases"]
                wait_for(lambda: browser.get("/cases/2").json()["view"] == "ready")
                verdict = {"revision": case["revision"], "verdict": "edit"}
                assert browser.post(
                    "/cases/2/decision", json=verdict, headers={"X-CSRF-Token": csrf}
                ).is_success
            wait_for((tmp_path / "couchside-demo" / "RS-released-1.dcm").exists)
        finally:
            demo.send_signal(signal.SIGINT)
    assert demo.returncode == 0


def test_tables_show_markup_and_control_codes_as_text(capsys):
    tables.print_table(["Name"], [["[red]PTV[/red]\x1b[2J"]])
    assert "[red]PTV[/red]?[2J" in capsys.readouterr().out


def test_the_compute_path_needs_only_torch_numpy_and_scipy():
    absent = ["pydicom", "contourpy", "safetensors", "SimpleITK", "pydantic", "click", "matplotlib"]
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({absent})); import couchside.pipeline, benchmarks.gpu"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr == ""


def test_explain_draws_each_flagged_structure_and_a_later_run_clears_them(course, fraction, tmp_path):
    folders = [
        save_files(course.plan_files, tmp_path / "plan"),
        save_files(fraction.files, tmp_path / "cbct"),
    ]
    (tmp_path / "rules.toml").write_text("structures.Parotid.threshold = 0.999")
    result = adapt(*folders, rules=tmp_path / "rules.toml")
    result.save(tmp_path, explain=True)
    pictures = sorted((tmp_path / "doubts").glob("*.png"))
    assert [path.stem for path in pictures] == ["Parotid_L", "Parotid_R"]
    assert np.ptp(imread(pictures[0])[..., :3], axis=-1).max() > 0.5  # an outline in colour, on a grey scan
    result.save(tmp_path)
    assert not (tmp_path / "doubts").exists()
