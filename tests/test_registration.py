from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from couchside.errors import RegistrationError
from couchside.geometry import Grid, Volume
from couchside.registration import deformable
from couchside.registration.align import deform, register
from couchside.registration.elastic import MIN_JACOBIAN, unfold
from couchside.registration.field_of_view import find_field_of_view
from couchside.registration.images import prepare_scan
from couchside.registration.published import has_converged
from couchside.registration.rigid import register_rigidly
from couchside.registration.transform import Transform, jacobian, rigid_matrix
from couchside.report import Options
from couchside.simulation.motion import daily_motion, smooth_noise
from couchside.simulation.scanner import cone_beam_ct
from couchside.tensors import Image, gradient, grid_points
from tests.helpers import CPU


def scan(volume):
    return prepare_scan(volume, CPU, "CBCT")


def errors_mm(transform, motion, patient, half_length=70):
    points = grid_points(Grid.spanning((-90, -90, -half_length), (90, 90, half_length), 7), CPU).reshape(
        -1, 3
    )
    points = points[(patient.hu.sample(motion(points), -1000) > -300) & (points[:, :2].norm(dim=1) < 100)]
    return (transform(points) - motion(points)).norm(dim=1)


@pytest.fixture(scope="module")
def registered(fraction, plan):
    return register(scan(fraction.volume), plan.scan, Options())


def test_deformable_registration_finds_the_motion(registered, fraction, patient):
    errors = errors_mm(registered.transform, fraction.motion, patient)
    assert errors.median() < 0.9 and errors.quantile(0.9) < 2
    assert errors_mm(registered.transform.rigid, fraction.motion, patient).median() > 1.3 * errors.median()
    report = registered.report
    assert 0.3 < report.jacobian_min < 1 < report.jacobian_max < 3
    assert 0 < report.inverse_consistency_mm < 0.2
    assert report.similarity > report.rigid_similarity and not report.fell_back


def test_bone_stays_nearly_rigid_when_the_patient_loses_weight(fraction, plan, patient, monkeypatch):
    grid = Grid.spanning((-130, -130, -110), (130, 130, 110), 4)
    hu = patient.hu.on(grid, outside=-1000).data
    soft = (1 - 12 * Image((hu > 220).float(), grid).smooth(4).data).clamp(0, 1)
    inwards = gradient(Image((hu > -400).float(), grid).smooth(8).data, grid.spacing_mm)
    motion = Transform(np.eye(4), Image(-5 * soft * inwards / inwards.norm(dim=0).max(), grid))
    thinner = scan(cone_beam_ct(patient, motion, fraction.volume.grid, np.random.default_rng(0)))

    def strain_in_bone():
        field = register(thinner, plan.scan, Options()).transform.field
        slopes = gradient(field.data, field.grid.spacing_mm)
        strain = (slopes + slopes.transpose(0, 1)).abs().amax((0, 1)) / 2
        return strain[thinner.levels[1].hu.data > 400].median()

    stiff = strain_in_bone()
    monkeypatch.setattr(deformable, "_BONE_STIFFNESS", 0)
    assert stiff < min(0.05, 0.8 * strain_in_bone())


def test_field_goes_on_smoothly_beyond_the_field_of_view(registered):
    line = torch.zeros(400, 3)
    line[:, 2] = torch.arange(-200, 200)
    assert (registered.transform(line).diff(dim=0).norm(dim=1) - 1).abs().max() < 0.25


@pytest.mark.parametrize("padding", [-1000, -1024, -2000, -3024, 0])
@pytest.mark.parametrize("axis", [(0, 0), (14, -9)])
def test_field_of_view_is_found_with_its_cones(padding, axis):
    grid = Grid.spanning((-100, -100, -60), (100, 100, 60), (1, 1, 2))
    x, y, z = grid_points(grid, CPU).numpy().transpose(3, 0, 1, 2)
    inside = np.hypot(x - axis[0], y - axis[1]) < np.minimum(80, 30 + 4 * (56 - np.abs(z)))
    inside &= np.abs(z) <= 56
    # Air within the field is clipped to -1000, and the patient is wider than the field.
    hu = np.where(np.abs(y - axis[1]) < 55, 40, -1000)
    view = find_field_of_view(Volume(np.where(inside, hu, padding).astype(np.int16), grid), "CBCT")
    found = view.depth_on(grid, CPU) > 0
    assert (found.numpy() != inside).sum() < 0.02 * inside.sum()
    assert (found != (view.depth_mm(grid_points(grid, CPU)) > 0)).sum() < 20


@settings(max_examples=12)
@given(seed=st.integers(0, 10_000))
def test_any_start_is_recovered(fraction, plan, patient, seed):
    rng = np.random.default_rng(seed)
    turn = np.radians(10) * Rotation.random(rng=rng).apply([1, 0, 0])
    move = rigid_matrix(turn, rng.uniform(-500, 500, 3), np.zeros(3))
    box = slice(15, 45), slice(0, 160), slice(0, 160)
    cut = fraction.volume.grid.crop(box)
    matrix = register_rigidly(
        scan(Volume(fraction.volume.array[box], Grid(cut.shape, move @ cut.affine))), plan.scan
    )
    assert errors_mm(Transform(matrix @ move), fraction.motion, patient, 40).mean() < 3


def test_a_shared_frame_is_kept_against_an_equal_match_and_left_if_wrong(course, registered, plan):
    ct = course.ct
    twice = Volume(
        np.concatenate([ct.array, ct.array]), Grid((2 * len(ct.array), *ct.array.shape[1:]), ct.grid.affine)
    )
    twins, matrix = scan(twice), registered.transform.matrix
    for copy in (0, 1):
        start = matrix.copy()
        start[2, 3] += copy * 3 * len(ct.array)
        np.testing.assert_allclose(register_rigidly(registered.cbct, twins, start), start, atol=1)
    np.testing.assert_allclose(register_rigidly(registered.cbct, plan.scan, start), matrix, atol=1)


def test_heavy_shading_and_bolus_are_tolerated(fraction, plan, patient):
    volume = fraction.volume
    x, y, z = grid_points(volume.grid, CPU).numpy().transpose(3, 0, 1, 2)
    tissue = Image(torch.tensor(volume.array > -500).float(), volume.grid).smooth(6).numpy()
    hu = np.where(
        (volume.array < -500) & (tissue > 0.15) & (x > 0) & (np.hypot(y, z + 40) < 20), 0, volume.array
    )
    hu = hu + (hu + 1000).clip(0, 1000) / 1000 * (-250 + 2.5 * x)
    found = register(scan(Volume(hu.astype(np.int16), volume.grid)), plan.scan, Options())
    assert errors_mm(found.transform, fraction.motion, patient).quantile(0.9) < 2.5


def test_shoulders_25_mm_out_of_place_are_found(fraction, plan, patient):
    field = fraction.motion.field
    lower = torch.sigmoid((-35 - field.points()[..., 2]) / 14)
    motion = replace(
        fraction.motion,
        field=Image(field.data + lower * torch.tensor([25.0, 0, 0])[:, None, None, None], field.grid),
    )
    volume = cone_beam_ct(patient, motion, fraction.volume.grid, np.random.default_rng(0))
    found = register(scan(volume), plan.scan, Options())
    assert errors_mm(found.transform.rigid, motion, patient).max() > 12
    assert errors_mm(found.transform, motion, patient).quantile(0.9) < 2.5


@given(st.integers(0, 1000), st.floats(4, 30))
def test_unfolding_leaves_no_fold(seed, amplitude_mm):
    grid = Grid.spanning((0, 0, 0), (80, 80, 80), 4)
    field = Image(amplitude_mm * smooth_noise(np.random.default_rng(seed), grid, 16, 3), grid)
    assert jacobian(field).min() < MIN_JACOBIAN <= jacobian(unfold(field)).min()


def test_a_worse_field_falls_back_to_rigid(registered, plan):
    rigid = register(registered.cbct, plan.scan, Options("rigid"))
    field = registered.transform.field
    result = deform(rigid, Transform(rigid.transform.matrix, Image(-field.data, field.grid)))
    assert result.report.fell_back and result.transform.field is None


def test_published_method_improves_on_its_own_rigid_stage(fraction, plan, patient):
    rng = np.random.default_rng(3)
    motion = daily_motion(patient, rng, patient.isocentre, severity=2.5)
    cbct = scan(cone_beam_ct(patient, motion, fraction.volume.grid, rng))
    found = register(cbct, plan.scan, Options(method="published"))
    rigid, deformed = (errors_mm(t, motion, patient).mean() for t in (found.transform.rigid, found.transform))
    assert deformed < rigid < 6 and found.report.jacobian_min > 0
    assert found.report.similarity > found.report.rigid_similarity + 0.03
    assert not np.allclose(found.transform.matrix, register_rigidly(cbct, plan.scan), atol=1e-3)


def test_published_stopping_rule():
    falling = [1 / n for n in range(1, 40)]
    assert not has_converged(falling) and not has_converged([0.1] * 10)
    assert has_converged([*falling, *[0.02] * 11])


@pytest.mark.parametrize("noise", [0, 30])
def test_a_blank_scan_is_refused(fraction, noise):
    array = np.random.default_rng(0).integers(-1000, -999 + noise, fraction.volume.grid.shape)
    with pytest.raises(RegistrationError, match="CBCT is blank"):
        scan(Volume(array.astype(np.int16), fraction.volume.grid))
