"""Trace the zero level of a signed distance into loops."""

import contourpy
import numpy as np

from couchside.geometry import Array, Grid


def trace(distance: Array, grid: Grid) -> list[Array]:
    """Return closed loops in LPS on the grid's planes. Holes are nested loops."""
    loops = []
    for plane in np.flatnonzero(distance.min(axis=(1, 2)) < 0):
        closed = np.pad(distance[plane], 1, constant_values=1e3)
        lines = contourpy.contour_generator(z=closed, line_type="Separate").lines(0.0)
        for line in map(np.asarray, lines):
            if len(line) > 3:  # the first point is repeated at the end
                loops.append(grid.to_lps(np.c_[line[:-1] - 1, np.full(len(line) - 1, plane)]))
    return loops
