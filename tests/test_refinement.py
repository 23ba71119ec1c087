"""What refinement may not do, whatever a network answers."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from couchside.contours.carry import carry
from couchside.geometry import Grid
from couchside.refinement.correction import guarded
from couchside.refinement.published import PublishedRefiner
from couchside.registration.align import Registration, register
from couchside.registration.images import prepare_scan
from couchside.report import Options
from couchside.simulation.motion import smooth_noise
from couchside.tensors import Image, grid_points
from tests.helpers import CPU

GRID = Grid.spanning((-40, -24, -24), (40, 24, 24), 2)
POINTS = grid_points(GRID, CPU)
ONES = torch.ones(GRID.shape)


def ball(x):
    return ((POINTS - torch.tensor([x, 0, 0])).norm(dim=-1) - 12).clamp(-6, 6)


@given(st.integers(0, 10**6), st.floats(0.5, 8))
def test_a_correction_adds_no_piece_and_changes_nothing_out_of_view(seed, strength):
    guide, valid = Image(ball(0), GRID), (POINTS[..., 2] < 6).float()
    change = strength * smooth_noise(np.random.default_rng(seed), GRID, 12)
    if correction := guarded(guide, ONES, change, change, ONES, valid):
        refined = correction.apply(guide).data
        torch.testing.assert_close(refined[valid == 0], guide.data[valid == 0], atol=1e-3, rtol=0)
        pieces, count = ndimage.label(refined < -1e-3)
        assert set(pieces[guide.data < 0].tolist()) >= set(range(1, count + 1))
    else:
        assert strength > 2


@pytest.mark.parametrize("answer", ["the other side", "nothing", "not a number"])
def test_an_answer_that_is_not_this_organ_is_dropped(answer):
    change = {"the other side": ball(20), "nothing": ONES, "not a number": ONES * torch.nan}[answer]
    assert guarded(Image(ball(-20), GRID), 0 * ONES, change, change, ONES, ONES) is None
    assert guarded(Image(ball(-20), GRID), 0 * ONES, ball(-17), change, ONES, ONES) is not None


@pytest.fixture(scope="module")
def registration(plan, fraction):
    with torch.inference_mode():
        return register(prepare_scan(fraction.volume, CPU, "CBCT"), plan.scan, Options())


def only(plan, *names):
    return replace(plan, shapes={name: plan.shapes[name] for name in names})


@torch.inference_mode()
def test_the_anatomy_stage_acts_only_on_other_bones_and_organs_that_it_knows(
    plan, registration, models, monkeypatch
):
    def radii(shift_mm):
        network = copy.deepcopy(models.refiner)
        network.anatomy.head.weight.zero_()
        network.anatomy.head.bias[0] = shift_mm / network.anatomy.voxel_mm
        carried = carry(only(plan, "Parotid_L", "Parotid_R", "Glnd_Submand_L"), registration, network, {})
        return np.cbrt([each.contour.shown.volume_cc * 1000 / (4 / 3 * np.pi) for each in carried.values()])

    without = radii(-3)  # on the patient's own plan it does not run
    monkeypatch.setattr(Registration, "same_bones", False)
    still = radii(0)
    np.testing.assert_allclose(still[:2], without[:2], atol=0.05)
    left, right, unknown = radii(-3) - still
    # Distances level off outside, so a uniform answer reaches a little farther.
    assert 3 <= left < 5 and 3 <= right < 5
    assert unknown == 0


@torch.inference_mode()
def test_the_published_refiner_replaces_its_organs_within_its_slab(plan, registration):
    class Grower(torch.nn.Module):
        def forward(self, x):
            grown = torch.max_pool3d(x[:, 1:], (1, 3, 3), 1, (0, 1, 1))
            return 9 * torch.cat([0.5 + 0 * x[:, :1], grown[:, :1], 9 + grown[:, 1:]], 1)

    network = PublishedRefiner(
        ["Parotid_L", "Larynx"], width=1
    )  # it sees a larynx everywhere; the plan has none
    network.networks["deformable"] = Grower()
    before, after = (
        carry(only(plan, "Parotid_L", "Brainstem"), registration, each, {}) for each in (None, network)
    )
    assert [each.action for each in after.values()] == ["refine", "deform"]
    assert (
        1.25 < after["Parotid_L"].contour.shown.volume_cc / before["Parotid_L"].contour.shown.volume_cc < 1.7
    )
    centres = [each["Parotid_L"].contour.shown.interior.mean(0) for each in (before, after)]
    assert torch.dist(*centres) < 0.7


@torch.inference_mode()
def test_an_organ_that_was_never_trained_on_gets_half_of_the_correction(plan, registration, models):
    def shift(met):
        network = copy.deepcopy(models.refiner)
        network.met = met
        carried = carry(only(plan, "Glnd_Submand_L"), registration, network, {})
        return carried["Glnd_Submand_L"].contour.correction.shift.data

    assert shift([]).any()
    torch.testing.assert_close(2 * shift([]), shift(["Glnd_Submand"]))
