"""Find what a scanner really saw: a cylinder, which in a CBCT has conical ends."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from couchside.errors import RegistrationError
from couchside.geometry import Array, Grid, Volume
from couchside.tensors import map_points, tensor

_DIRECTIONS = 72
_PROBE_MM = 1.0
_OUTSIDE_MM = -20.0


@dataclass(frozen=True, eq=False)
class FieldOfView:
    """A disc on each slice of `grid`, all about one axis. A blank slice has a negative radius."""

    grid: Grid
    axis_mm: Array
    """Within a slice, from its first pixel."""
    radii_mm: Array
    padding_hu: int

    def depth_mm(self, points: Tensor) -> Tensor:
        """Return how far LPS points lie inside their slice's disc, negative outside."""
        scale = np.diag([*self.grid.spacing_mm[:2], 1, 1])
        scale[:3, 3] = [*-self.axis_mm, 1]
        x, y, z = map_points(scale @ self.grid.inverse, points).unbind(-1)
        radii = tensor(np.pad(self.radii_mm, 1, constant_values=_OUTSIDE_MM), points.device)
        radius = radii.take(z.round_().clamp_(0, len(radii) - 1).long())
        return radius.sub_(x.square_().addcmul_(y, y).sqrt_())

    def depth_on(self, grid: Grid, device: torch.device) -> Tensor:
        """Return `depth_mm` at each voxel of a grid with the scan's own axes, many times faster."""
        inner = self.grid.inverse @ grid.affine
        x, y, z = (inner[a, 3] + inner[a, a] * np.arange(n) for a, n in enumerate(grid.size))
        (dx, dy), (x0, y0) = self.grid.spacing_mm[:2], self.axis_mm
        radii = np.pad(self.radii_mm, 1, constant_values=_OUTSIDE_MM).take(
            np.rint(z + 1).astype(int), mode="clip"
        )
        return tensor(radii, device)[:, None, None] - tensor(
            np.hypot(x * dx - x0, y[:, None] * dy - y0), device
        )

    def shrunk(self, mm: float) -> "FieldOfView":
        """Return the field less a rim, at the sides and at both ends."""
        slices = max(round(mm / self.grid.spacing_mm[2]), 1)
        padded = np.pad(self.radii_mm, slices, constant_values=_OUTSIDE_MM)
        windows = np.lib.stride_tricks.sliding_window_view(padded, 2 * slices + 1)
        return replace(self, radii_mm=windows.min(1) - mm)


def find_field_of_view(scan: Volume, role: str) -> FieldOfView:
    """Find the field from the pixels that differ from the padding in the image's corners.

    Air inside the field can equal the padding, so each disc is the least that holds those pixels,
    widened to make the whole field convex.
    """
    stride = max(int(_PROBE_MM / scan.grid.spacing_mm[:2].max() + 0.1), 1)
    pixel = scan.grid.spacing_mm[:2] * stride
    padding = int(np.median(scan.array[:, [0, 0, -1, -1], [0, -1, 0, -1]]))
    measured = scan.array[:, ::stride, ::stride] != padding
    rows = measured.any(2)
    if rows.any(1).sum() < 4:
        raise RegistrationError(f"the {role} is blank")
    # The two ends of each row stand for the whole row.
    mirrored = torch.from_numpy(measured).flip(2).numpy()  # NumPy is slow on reversed views
    ends = np.stack([measured.argmax(2), measured.shape[2] - 1 - mirrored.argmax(2)])
    x, y = ends * pixel[0], np.arange(measured.shape[1]) * pixel[1]

    used = rows.any(0)
    left, right = np.where(rows, x[0], np.inf).min(0), np.where(rows, x[1], -np.inf).max(0)
    axis = _rim_centre(np.r_[np.c_[left, y][used], np.c_[right, y][used]], 2 * pixel.max())
    middle = (scan.grid.size[:2] - 1) / 2 * scan.grid.spacing_mm[:2]
    centre = middle if axis is None else axis
    radii = np.where(rows, np.hypot(x - centre[0], y - centre[1]), -np.inf).max((0, 2))
    seen = np.flatnonzero(rows.any(1))
    if axis is None:  # no rim shows: away from the cones, the field is the image's inscribed circle
        central = seen[len(seen) // 3 : -len(seen) // 3]
        radii[central] = np.maximum(radii[central], middle.min())
    convex = np.full(len(radii), _OUTSIDE_MM)
    convex[seen[0] : seen[-1] + 1] = _upper_hull(seen, radii[seen]) + pixel.max() / 4
    return FieldOfView(scan.grid, centre, convex, padding)


def _rim_centre(outline: Array, tolerance_mm: float) -> Array | None:
    """Return the centre of a circle that holds the outline and that a third of it follows."""
    angles = np.linspace(0, 2 * np.pi, _DIRECTIONS, endpoint=False)
    normals = np.c_[np.cos(angles), np.sin(angles)]
    reach = (outline @ normals.T).max(0)
    model = np.c_[normals, np.ones(_DIRECTIONS)]
    triples = np.array(
        [(i + np.array([0, 1, 2]) * gap) % _DIRECTIONS for gap in (9, 17, 24, 31) for i in range(_DIRECTIONS)]
    )
    circles = np.linalg.solve(model[triples], reach[triples][..., None])[..., 0]
    outside = reach - circles @ model.T
    on_rim = (np.abs(outside) < tolerance_mm / 2) & (outside.max(1, keepdims=True) < tolerance_mm)
    best = on_rim[on_rim.sum(1).argmax()]
    if best.mean() < 1 / 3:
        return None
    return np.linalg.lstsq(model[best], reach[best], rcond=None)[0][:2]


def _upper_hull(x: Array, y: Array) -> Array:
    """Return the least concave curve over the points, at every whole x in their range."""
    hull: list[int] = []
    for i in range(len(x)):
        while len(hull) > 1 and y[hull[-1]] <= np.interp(x[hull[-1]], x[[hull[-2], i]], y[[hull[-2], i]]):
            hull.pop()
        hull.append(i)
    return np.asarray(np.interp(np.arange(x[0], x[-1] + 1), x[hull], y[hull]))
