from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.path import Path as Polygon

from couchside.contours.distance import signed_distance
from couchside.contours.propagate import propagate, seen_share
from couchside.contours.trace import trace
from couchside.dicom.folders import read_folder
from couchside.dicom.inputs import read_plan
from couchside.errors import InputError
from couchside.geometry import Grid
from couchside.registration.field_of_view import FieldOfView
from couchside.registration.transform import Transform
from tests.helpers import CPU, circle

SCAN = Grid.spanning((-200, -200, -60), (200, 200, 60), (1.17, 1.17, 3))
IDENTITY = Transform(np.eye(4))


def whole_view(grid, radius_mm=1e4):
    return FieldOfView(
        grid, (grid.size[:2] - 1) * grid.spacing_mm[:2] / 2, np.full(grid.shape[0], radius_mm), -1000
    )


def round_trip(loops, scan=SCAN, onto=None):
    shown = propagate(signed_distance(loops, scan, CPU), IDENTITY, whole_view(onto or scan)).shown.distance
    return trace(shown.numpy(), shown.grid)


def volume_cc(loops, slice_mm=3.0):
    """By the shoelace formula. A loop within an odd number of others is a hole."""
    planes, total = defaultdict(list), 0
    for loop in loops:
        planes[round(loop[0, 2], 1)].append(loop[:, :2])
    for plane in planes.values():
        for loop in plane:
            depth = sum(Polygon(other).contains_point(loop[0]) for other in plane if other is not loop)
            x, y = (loop - loop[0]).T
            total += (-1) ** depth * abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2
    return total * slice_mm / 1000


def rectangle(width, height, z):
    return np.array([[0, 0, z], [width, 0, z], [width, height, z], [0, height, z]], float)


SHAPES = {
    "gland": [circle(np.sqrt(15**2 - z**2), z) for z in range(-12, 13, 3)],
    "lens": [circle(r, z) for r, z in ((2.5, 0), (4, 3), (2, 6))],
    "one small loop": [circle(1.5, 0)],
    "thin nerve": [rectangle(30, 1, z) for z in (0, 3)],
    "thin wall": [circle(r, z) for r in (40, 38) for z in (0, 3, 6)],
    "island in a hole": [circle(r, z) for r in (30, 20, 8) for z in (0, 3)],
    "two specks far apart": [circle(2, 0, (-90, -60)), circle(2, 0, (90, 60))],
    "body": [circle(170, z) for z in range(-57, 58, 3)],
}


@pytest.mark.parametrize("name", SHAPES)
def test_identity_keeps_the_volume(name):
    assert volume_cc(round_trip(SHAPES[name])) == pytest.approx(volume_cc(SHAPES[name]), rel=0.01)


@given(st.integers(0, 10_000), st.floats(2, 60))
def test_identity_keeps_the_volume_of_any_lump(seed, radius):
    rng, angles = np.random.default_rng(seed), np.linspace(0, 2 * np.pi, 60, endpoint=False)
    loops = []
    for z in range(0, 3 * rng.integers(1, 6), 3):
        reach = 1 + sum(rng.uniform(0, 0.15) * np.cos(k * angles + rng.uniform(0, 7)) for k in (2, 3, 5))
        loop = circle(radius, z, points=60) * np.c_[reach, reach, np.ones(60)] + [*rng.normal(0, 2, 2), 0]
        loops.append(loop[:: rng.choice([1, -1])])
    assert volume_cc(round_trip(loops)) == pytest.approx(volume_cc(loops), rel=0.01)
    assert signed_distance(loops, SCAN, CPU).volume_cc == pytest.approx(volume_cc(loops), rel=0.03)


def test_identity_keeps_the_volume_of_real_clinical_contours(real_data):
    plan = read_plan(read_folder(real_data("pinnacle-lung")))
    drawn = [structure for structure in plan.structures if structure.loops]
    assert len(drawn) > 3
    for structure in drawn:
        loops = round_trip(structure.loops, plan.ct.volume.grid)
        assert volume_cc(loops) == pytest.approx(volume_cc(structure.loops), rel=0.01), structure.name


def test_volume_holds_on_other_planes():
    finer = Grid.spanning((-50, -50, -30.4), (50, 50, 30), (0.5, 0.5, 1))
    assert volume_cc(round_trip(SHAPES["gland"], onto=finer), 1) == pytest.approx(
        volume_cc(SHAPES["gland"]), rel=0.01
    )


def test_keyhole_is_the_same_as_nested_loops():
    outer, inner = circle(20, 0), circle(10, 0)[::-1]
    keyhole = np.r_[outer, outer[:1], inner, inner[:1]]
    one, two = (signed_distance(loops, SCAN, CPU).distance for loops in ([keyhole], [outer, inner]))
    np.testing.assert_allclose(one.data, two.data, atol=1e-4)


def test_a_loop_written_twice_counts_once():
    loops = [circle(10, z) for z in (0, 3, 6)]
    assert volume_cc(round_trip([*loops, loops[1].copy()])) == pytest.approx(volume_cc(loops), rel=0.01)


def test_every_second_slice_is_interpolated_and_said_so():
    loops = [circle(10, z) for z in range(0, 25, 6)]
    assert "every second slice" in signed_distance(loops, SCAN, CPU).notes[0]
    assert sorted(round(loop[0, 2]) for loop in round_trip(loops)) == list(range(0, 25, 3))


def test_other_gaps_stay():
    heights = [0, 3, 6, 12, 15, 30, 33]
    assert sorted(round(loop[0, 2]) for loop in round_trip([circle(10, z) for z in heights])) == heights


def test_field_of_view_cuts_a_structure():
    shape = signed_distance([circle(40, z, SCAN.centre[:2]) for z in (0, 3)], SCAN, CPU)
    view = whole_view(SCAN, radius_mm=20)
    assert seen_share(shape, IDENTITY, view) == pytest.approx(0.25, abs=0.01)
    shown = propagate(shape, IDENTITY, view).shown.distance
    loops = trace(shown.numpy(), shown.grid)
    assert volume_cc(loops) == pytest.approx(np.pi * 20**2 * 6 / 1000, rel=0.01)


def test_contours_across_the_planes_are_refused():
    with pytest.raises(InputError, match="planes"):
        signed_distance([circle(10, 0)[:, [0, 2, 1]]], SCAN, CPU)
