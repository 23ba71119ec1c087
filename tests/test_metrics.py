"""Metrics and margins, against shapes whose answers are known."""

import csv
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from couchside.contours.distance import Shape, signed_distance
from couchside.contours.margin import grow
from couchside.contours.propagate import cut_to_view
from couchside.evaluation.metrics import compare
from couchside.geometry import Grid
from couchside.registration.field_of_view import FieldOfView
from couchside.spreadsheet import csv_line
from couchside.tensors import Image, grid_points, tensor
from tests.helpers import CPU, circle

GRID = Grid.spanning((-40, -40, -40), (40, 40, 40), (1, 1, 2))
VIEW = FieldOfView(GRID, np.array([40.0, 40.0]), np.full(GRID.shape[0], 60.0), -1000)


def ball(radius, centre=(0, 0, 0.3), view=VIEW):
    return cut_to_view(
        Image((grid_points(GRID, CPU) - tensor(centre, CPU)).norm(dim=-1) - radius, GRID), view
    )


@pytest.mark.parametrize("gap", [0, 0.5, 1.5, 3, 6])
def test_balls_within_each_other(gap):
    found = compare(ball(20 + gap), ball(20), VIEW)
    assert found.dice == pytest.approx(2 / (1 + (1 + gap / 20) ** 3), abs=0.004)
    assert (found.hd95_mm, found.asd_mm) == pytest.approx((gap, gap), abs=0.12)
    assert found.surface_dice == pytest.approx(float(gap < 2), abs=0.01)


def test_a_shifted_ball():
    """A shift s leaves gaps of s cos(angle), and the cosine is uniform over a sphere."""
    found = compare(ball(25, (4, 0, 0.3)), ball(25), VIEW)
    assert (found.hd95_mm, found.asd_mm, found.surface_dice) == pytest.approx((3.8, 2, 0.5), rel=0.04)


def test_added_path_is_the_outline_that_is_missing():
    heights = GRID.to_lps([[0, 0, k] for k in range(10, 20)])[:, 2]
    whole, part = (
        cut_to_view(signed_distance([circle(10, z) for z in planes], GRID, CPU).distance, VIEW)
        for planes in (heights, heights[:7])
    )
    assert compare(part, whole, VIEW).added_path_mm == pytest.approx(3 * 2 * np.pi * 10, rel=0.01)
    assert compare(whole, part, VIEW).added_path_mm == 0
    missing = compare(None, whole, VIEW)
    assert missing.dice == 0 and np.isnan(missing.hd95_mm)
    assert missing.added_path_mm == pytest.approx(10 * 2 * np.pi * 10, rel=0.01)


def test_what_is_out_of_view_does_not_count():
    half = FieldOfView(GRID, VIEW.axis_mm, np.where(np.arange(GRID.shape[0]) > 20, 60.0, -20), -1000)
    below = Shape(
        Image(ball(20).whole.distance.data.minimum(ball(10, (0, 0, -22)).whole.distance.data), GRID)
    )
    found = compare(cut_to_view(below.distance, half), ball(20, view=half), half)
    assert (found.dice, found.hd95_mm) == pytest.approx((1, 0), abs=0.01)


@pytest.mark.parametrize("margin", [3, 5, 12])
def test_a_margin_around_a_ball_is_a_ball(margin):
    grown = grow(ball(15), margin, VIEW)
    radius = (grown.whole.volume_cc * 1000 / (4 / 3 * np.pi)) ** (1 / 3)
    assert 0 <= radius - (15 + margin) < 0.6  # the corners of the parent's 2 mm slabs stick out of the ball


@given(st.text("=+-@ \t\r\n,\"'a1(", min_size=1))
def test_no_text_becomes_a_formula(text):
    ((cell, number),) = csv.reader(io.StringIO(csv_line([text, -1.5]), newline=""))
    assert cell in (text, "'" + text) and not cell.lstrip().startswith(tuple("=+-@")) and number == "-1.5"
