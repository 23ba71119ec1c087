"""Trace the zero level of a signed distance into loops."""

from itertools import pairwise
from typing import Any, cast

import numpy as np

from couchside.geometry import Array, Grid, bounding_box
from couchside.planes import UnevenGrid

_SHEET_PIXELS = 1 << 18
_OUTSIDE_MM = 1e3


def unbend(distance: Any) -> None:
    """Offset, in place, the corners that one linear interpolation cuts from a curved outline.

    On average it reads a twelfth of the Laplacian too high. Takes NumPy or torch planes (..., y, x).
    """
    middle = distance[..., 1:-1, 1:-1]
    around = distance[..., :-2, 1:-1] + distance[..., 2:, 1:-1]
    around += distance[..., 1:-1, :-2] + distance[..., 1:-1, 2:]
    middle -= (around - 4 * middle) / 12


def trace(distance: Array, grid: Grid) -> list[Array]:
    """Return closed loops in LPS on the grid's planes. Holes are nested loops."""
    import contourpy  # here, so that the compute path imports without it

    if not (inside := distance < 0).any():
        return []
    box = bounding_box(inside, margin=3)  # as far as `unbend` reads
    distance, grid = distance[box], grid.crop(box)
    loops, filled = [], np.flatnonzero(inside[box].any(axis=(1, 2)))
    rows, columns = np.add(distance.shape[1:], 2)
    at_once = max(_SHEET_PIXELS // (rows * columns), 1)
    # Setting a generator up costs more than tracing a small plane, so planes lie side by side on a sheet.
    for planes in np.split(filled, range(at_once, len(filled), at_once)):
        sheet = np.full((len(planes), rows, columns), _OUTSIDE_MM, distance.dtype)
        sheet[:, 1:-1, 1:-1] = distance[planes]
        unbend(sheet[:, 1:-1, 1:-1])
        generator = contourpy.contour_generator(z=sheet.reshape(-1, columns), line_type="ChunkCombinedOffset")
        (points,), (ends,) = cast(Any, generator.lines(0.0))
        if points is not None:
            place, y = np.divmod(points[:, 1], rows)
            lps = grid.to_lps(np.c_[points[:, 0] - 1, y - 1, planes[place.astype(int)]])
            # A line's first point is repeated at its end.
            loops += [lps[start : end - 1] for start, end in pairwise(ends.tolist()) if end - start > 3]
    return loops


def trace_on(distance: Array, grid: Grid, scan: Grid) -> list[Array]:
    """Return the loops on a scan's own slices. `grid` must have the planes of the scan's grid."""
    if not isinstance(scan, UnevenGrid):
        return trace(distance, grid)
    loops, last = [], len(distance) - 1
    for z in scan.heights - scan.to_index(grid.affine[:3, 3])[2]:
        if -0.5 <= z <= last + 0.5:
            below, share = divmod(min(max(z, 0), last), 1)
            plane = (1 - share) * distance[int(below)] + share * distance[min(int(below) + 1, last)]
            loops += trace(plane[None], grid.part([0, 0, z], [*grid.size[:2], 1]))
    return loops
