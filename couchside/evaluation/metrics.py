"""How a contour differs from the true one, within the field of view. Surfaces lie between voxels."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from couchside.contours.distance import FAR_MM, Shape
from couchside.contours.propagate import Contour
from couchside.contours.surface import find_surface
from couchside.contours.trace import trace
from couchside.geometry import Array, enclosing_box
from couchside.registration.field_of_view import FieldOfView
from couchside.registration.transform import Transform

TOLERANCE_MM = 2.0
"""For the surface Dice, and for what need not be redrawn."""

_APART_MM = 1e3  # between slices, so that an outline is compared only within its own


@dataclass(frozen=True)
class Metrics:
    """Distances are NaN if there is no contour to measure from."""

    dice: float
    hd95_mm: float
    """The larger of the two directions' 95th percentiles, by area."""
    asd_mm: float
    """The mean of the two directions' means."""
    surface_dice: float
    added_path_mm: float
    """The length of true outline, over all slices, that the contour is not within the tolerance of."""


def true_dice(contour: Contour, truth: Shape, view: FieldOfView) -> float:
    """Count both on one grid that holds them, so that they round alike."""
    grids = contour.whole.distance.grid, truth.distance.grid
    boxes = [Transform(np.eye(4)).reach(grid, view.grid, 0) for grid in grids]
    if not (boxes[0] and boxes[1]):
        return 0.0
    box = enclosing_box(boxes[0], boxes[1])
    pixel = max(contour.whole.pixel_mm, truth.pixel_mm)
    grid = view.grid.crop(box).with_spacing([pixel, pixel, view.grid.spacing_mm[2]])
    seen = view.depth_on(grid, truth.distance.device) > 0
    a, b = ((shape.distance.on(grid, outside=FAR_MM).data < 0) & seen for shape in (contour.whole, truth))
    return float(2 * (a & b).sum() / (a.sum() + b.sum()).clamp_min(1))


def compare(contour: Contour | None, truth: Contour, view: FieldOfView) -> Metrics:
    dice = true_dice(contour, truth.whole, view) if contour else 0.0
    found, true = contour and find_surface(contour), find_surface(truth)
    if not (found and true):
        return Metrics(dice, np.nan, np.nan, 0.0, _added_path_mm(contour, truth, view))
    hd95, asd, within = 0.0, 0.0, 0.0
    for near, far in ((found, true), (true, found)):
        points, others, shares = (
            near.points.cpu().numpy(),
            far.points.cpu().numpy(),
            near.shares.cpu().numpy(),
        )
        gaps, nearest = KDTree(others).query(points)
        # The nearest sample lies up to half a voxel to the side of the nearest place on its surface.
        across = np.abs(((points - others[nearest]) * far.normals.cpu().numpy()[nearest]).sum(1))
        gaps = np.maximum(across, np.sqrt(np.maximum(gaps**2 - (view.grid.spacing_mm[2] / 2) ** 2 - 0.5, 0)))
        hd95 = max(hd95, float(np.quantile(gaps, 0.95, weights=shares, method="inverted_cdf")))
        asd += float(gaps @ shares) / 2
        within += near.area_mm2 * float(shares[gaps <= TOLERANCE_MM].sum())
    return Metrics(
        dice, hd95, asd, within / (found.area_mm2 + true.area_mm2), _added_path_mm(contour, truth, view)
    )


def _outline(contour: Contour, view: FieldOfView) -> tuple[Array, Array]:
    """Return the vertices of the loops, with their slices far apart, and the length that each stands for."""
    loops = trace(contour.shown.distance.numpy(), contour.shown.distance.grid) or [np.zeros((0, 3))]
    lengths = np.concatenate([np.linalg.norm(loop - np.roll(loop, 1, 0), axis=1) for loop in loops])
    index = view.grid.to_index(np.concatenate(loops))
    return np.c_[index[:, :2] * view.grid.spacing_mm[:2], np.rint(index[:, 2]) * _APART_MM], lengths


def _added_path_mm(contour: Contour | None, truth: Contour, view: FieldOfView) -> float:
    vertices, lengths = _outline(truth, view)
    gaps = (
        KDTree(_outline(contour, view)[0]).query(vertices)[0] if contour else np.full(len(vertices), np.inf)
    )
    return float(lengths[gaps > TOLERANCE_MM].sum())
