"""A plan's page, and contours that come back."""

import io
import zipfile

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from couchside.geometry import Grid
from couchside.rulebook import load_rulebook
from couchside.simulation.course import structure_file
from couchside.structures import Structure
from couchside.training.clinic import survey
from tests.clinic import run
from tests.desk import discs, scan
from tests.helpers import circle, edited, only_on_sqlite
from workers.compare import dice

GRID = Grid.spanning((0, 0, 0), (30, 30, 18), 2)


@only_on_sqlite
def test_a_plans_page_shows_rules_and_unknown_names_before_any_scan(desk):
    desk.plan(("lt parotid", "Parotis li xx", "PTV70", "CTV70", "Couch"))
    (patient,) = desk.get("/patients", q="phantom")
    (plan,) = desk.get(f"/patients/{patient['id']}")["plans"]
    structures = desk.get(f"/plans/{plan['id']}")["structures"]
    assert [[each[key] for key in ("rule", "organ", "parent", "recognised")] for each in structures] == [
        ["refine", "Parotid_L", None, True],
        ["deform", None, None, False],
        ["deform", None, "CTV70", True],
        ["deform", None, None, True],
        ["leave_out", None, None, True],
    ]
    assert desk.post("/patients/1/active", plan=plan["id"]).json()["plans"][0]["active"]
    assert desk.call("GET", "/plans/1").status_code == 404  # a slice


@given(st.floats(2, 12), st.floats(0, 25), st.floats(0, 7))
def test_dice_is_that_of_two_discs(radius, apart, angle):
    half = min(apart / (2 * radius), 1)
    lens = 2 / np.pi * (np.arccos(half) - half * np.sqrt(1 - half**2))
    other = circle(radius, 4, apart * np.array([np.cos(angle), np.sin(angle)]))
    assert abs(dice([circle(radius, 4)], [other], GRID) - lens) < 0.004


def test_dice_knows_holes_and_slices():
    assert abs(dice([circle(10, 4), circle(5, 4)], [circle(10, 4), circle(10, 6)], GRID) - 1.5 / 2.75) < 0.002


@only_on_sqlite
def test_contours_that_come_back_are_measured_and_exported_for_training(desk, tmp_path):
    def send_back(structures, slices):
        desk.clinic.bring([edited(structure_file(structures, slices), ManufacturerModelName="TPS")])
        desk.clinic.work("compare")
        return {
            (row["case"], row["structure"]): (row["true_dice"], row["edited"])
            for row in desk.get("/corrections")
        }

    desk.plan()
    first, second = scan(), scan(day="20250302")
    desk.adapt(first, -0.4)
    desk.adapt(second)
    desk.decide(choices={"GTV": "rigid"})
    isocentre = Structure("AcqIsocenter", points=[np.zeros(3)], roi_type="ACQ_ISOCENTER")
    assert send_back([*discs(5), isocentre], first) == {}
    assert send_back(discs(6, ["Brainstem"]), second) == {(2, "Brainstem"): (1, False)}
    send_back(discs(9), first)
    found = send_back(discs(3, ["lt parotid"]) + discs(8, ["GTV"]), first)
    assert found.keys() == {(2, "Brainstem"), (1, "Parotid_L"), (1, "GTV")}
    assert np.allclose(
        [found[1, "Parotid_L"], found[1, "GTV"]], [(18 / 45, True), (72 / 100, False)], atol=0.003
    )
    assert desk.clinic.states == ["approved", "passed"]

    zipfile.ZipFile(io.BytesIO(desk.get("/corrections.zip", "admin").content)).extractall(tmp_path / "zip")
    assert "copied: 1" in run(desk.clinic, "corrections", tmp_path / "copy")
    for folder in (tmp_path / "zip" / "cases", tmp_path / "copy"):
        dataset = survey(folder, load_rulebook())
        assert dataset.findings == [] and dataset.description.startswith("1 CBCTs")
