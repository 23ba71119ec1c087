"""Trace the zero level of a signed distance into loops."""

from typing import Any

import numpy as np

from couchside.geometry import Array, Grid
from couchside.planes import UnevenGrid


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

    loops = []
    for plane in np.flatnonzero(distance.min(axis=(1, 2)) < 0):
        closed = np.pad(distance[plane], 1, constant_values=1e3)
        unbend(closed[1:-1, 1:-1])
        lines = contourpy.contour_generator(z=closed, line_type="Separate").lines(0.0)
        for line in map(np.asarray, lines):
            if len(line) > 3:  # the first point is repeated at the end
                loops.append(grid.to_lps(np.c_[line[:-1] - 1, np.full(len(line) - 1, plane)]))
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
