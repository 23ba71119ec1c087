import gzip
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from couchside import pipeline
from couchside.dicom.read_structures import read_structures
from couchside.dicom.series import read_series
from couchside.geometry import Grid, Volume, make_affine
from couchside.registration.align import assess
from couchside.registration.transform import Transform
from couchside.report import Options
from couchside.rulebook import Action
from couchside.tensors import Image, grid_points
from couchside.viewing import make_view
from couchside.viewing.alternatives import alternative_set
from couchside.viewing.volumes import display_scan, motion_volumes
from tests.helpers import CPU, dataset_of, parsed


@pytest.fixture(scope="module")
def cbct(fraction):
    return read_series(parsed(fraction.files))


@pytest.fixture(scope="module")
def outcome(plan, cbct, models):
    return pipeline.run(plan, cbct.volume, models, Options(), {})


@pytest.fixture(scope="module")
def view(plan, cbct, outcome):
    return make_view(plan, cbct, outcome)


def loops_in(rtstruct):
    return {each.name: np.concatenate(each.loops) for each in read_structures(dataset_of(rtstruct))}


def unpacked(view, name):
    layout = json.loads(view["layout.json"])["volumes"][name]
    low, high = np.frombuffer(gzip.decompress(view[f"{name}.gz"]), np.uint8).reshape(2, -1)
    grid = Grid(tuple(layout["size"][::-1]), np.array(layout["affine"]))
    return Volume((low + 256 * high.view(np.int8).astype(int)).reshape(grid.shape), grid)


def moved_by(outcome, transform):
    registration = outcome.registration
    return replace(outcome, registration=assess(registration.cbct, registration.plan, transform))


@given(turn=st.integers(0, 23), tilt=st.floats(-30, 30), pixel_mm=st.sampled_from([0.3, 0.5, 1.2]))
def test_every_shown_voxel_keeps_its_place_however_the_scan_lies(turn, tilt, pixel_mm):
    rotation = Rotation.from_euler("y", tilt, degrees=True) * Rotation.create_group("O")[turn]
    grid = Grid((9, 14, 19), make_affine(rotation.as_matrix() * [pixel_mm, pixel_mm, 2], [3, -5, 7]))

    def ramp(grid):
        return 3000 + grid_points(grid, CPU).numpy() @ [11, 23, 47]

    shown = display_scan(Volume(ramp(grid).round().astype(np.int16), grid))
    assert np.abs(shown.array - ramp(shown.grid)).max() <= 1.01
    assert (np.diag(shown.grid.affine)[:3] / shown.grid.spacing_mm).min() > 0.86
    assert 9 in shown.grid.shape


def test_the_view_has_the_scans_own_values_and_a_planning_ct_that_matches(view, cbct):
    shown = unpacked(view, "cbct")

    def scanned_at(grid):
        scan = Image(torch.from_numpy(cbct.volume.array).float(), cbct.volume.grid)
        return scan.sample(grid_points(grid, CPU)).numpy()

    def likeness(name):
        plan = unpacked(view, name)
        return np.corrcoef(plan.array[15:-15].ravel(), scanned_at(plan.grid)[15:-15].ravel())[0, 1]

    assert np.abs(shown.array - scanned_at(shown.grid)).max() < 0.5
    assert likeness("plan_deform") > likeness("plan_rigid") > 0.8


def test_a_patient_who_has_shrunk_shows_arrows_inwards_and_a_jacobian_below_one(outcome, cbct):
    grid = Grid.spanning([-150] * 3, [150] * 3, 10)
    outwards = Image(0.1 * grid_points(grid, CPU).movedim(-1, 0), grid)  # the plan is 1.1 times today
    registration = replace(outcome.registration, transform=Transform(np.eye(4), outwards))
    volumes = motion_volumes(registration, cbct.volume.grid)
    moved_mm = np.stack([volumes[f"field_{axis}"].array for axis in "xyz"], -1) / 100
    assert np.abs(moved_mm + 0.1 * grid_points(volumes["field_x"].grid, CPU).numpy()).max() < 0.02
    assert np.abs(volumes["jacobian"].array - 1000 / 1.1**3).max() < 1


def test_doubtful_points_lie_on_the_reports_slices(view, outcome, cbct):
    doubtful = json.loads(view["layout.json"])["doubtful"]
    assert doubtful.keys() == outcome.contours.keys()
    for name, points in doubtful.items():
        slices = cbct.volume.grid.to_index(points)[:, 2]
        assert slices == pytest.approx(outcome.report.structures[name].doubtful_slices, abs=0.01)


@pytest.mark.parametrize("way", ["deform", "rigid"])
def test_an_alternative_is_the_plans_shape_moved_that_way(view, plan, outcome, way):
    offered, transform = loops_in(view[f"{way}.dcm"]), outcome.registration.transform
    assert offered.keys() == {each.exported_as for each in outcome.report.structures.values()}
    points = torch.from_numpy(offered["Parotid_L"]).float()
    rigid, deform = (
        plan.shapes["Parotid_L"].at(t(points)).abs().mean() for t in (transform.rigid, transform)
    )
    own, other = (rigid, deform) if way == "rigid" else (deform, rigid)
    assert own < 0.2 < other


@torch.inference_mode()
def test_an_alternative_that_is_cut_is_not_offered_under_a_whole_name(plan, cbct, outcome):
    to_the_edge = make_affine(np.eye(3), [0, 0, -70])
    shifted = moved_by(outcome, Transform(outcome.registration.transform.matrix @ to_the_edge))
    offered = loops_in(alternative_set(plan, cbct, shifted, Action.RIGID))
    assert outcome.report.structures["Brainstem"].exported_as == "Brainstem"
    assert "Brainstem" not in offered
    assert "SpinalCord" in offered  # it runs past every scan, so its name promises nothing


@torch.inference_mode()
def test_a_rigid_registration_offers_nothing_as_deformed(plan, cbct, outcome):
    view = make_view(plan, cbct, moved_by(outcome, outcome.registration.transform.rigid))
    assert not dataset_of(view["deform.dcm"]).StructureSetROISequence
    assert json.loads(view["layout.json"])["volumes"].keys() == {"cbct", "plan_rigid"}
