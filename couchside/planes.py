"""Where a scan's own slices lie, evenly spaced or not, and which of them a contour is on."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from couchside.geometry import Array, Grid
from couchside.structures import Structure

_MAX_TILT = 0.5  # slices, from one side of a loop to the other
_SAME_HEIGHT = 0.2  # slices
_MAX_DISTANCE_MM = 2500


@dataclass(frozen=True, eq=False)
class UnevenGrid(Grid):
    """The regular grid that unevenly spaced slices were resampled to."""

    heights: Array
    """Each true slice's z index on this grid."""


def _extended(values: ArrayLike, known: Array, wanted: Array) -> Array:
    """Interpolate linearly, and carry the first and last steps on beyond the ends."""
    below = np.clip(np.searchsorted(known, values) - 1, 0, len(known) - 2)
    return wanted[below] + (values - known[below]) * (np.diff(wanted) / np.diff(known))[below]


def slice_at(scan: Grid, z: ArrayLike) -> Array:
    """Return the fractional number of the true slice at each z index of the grid."""
    if isinstance(scan, UnevenGrid):
        return _extended(z, scan.heights, np.arange(len(scan.heights)))
    return np.asarray(z, float)


def height_of(scan: Grid, slices: ArrayLike) -> Array:
    """Return the z index on the grid of true slices, which may lie beyond the scan."""
    if isinstance(scan, UnevenGrid):
        return _extended(slices, np.arange(len(scan.heights)), scan.heights)
    return np.asarray(slices, float)


def nearest_slice(slices: ArrayLike) -> Array:
    """Round, so that contours drawn midway between slices all go the same way."""
    return np.floor(np.add(slices, 0.52)).astype(int)


def locate(loops: list[Array], scan: Grid) -> tuple[Array, list[str]]:
    """Return each loop's fractional slice, and what is wrong with it or else an empty string."""
    starts = np.cumsum([0, *map(len, loops[:-1])])
    index = scan.to_index(np.concatenate(loops))
    slices = slice_at(scan, index[:, 2])
    lowest, highest = (f.reduceat(slices, starts) for f in (np.minimum, np.maximum))
    away = np.maximum.reduceat(np.abs((index - scan.size / 2) * scan.spacing_mm), starts).max(1)
    faults = np.select(
        [away > _MAX_DISTANCE_MM, highest - lowest > _MAX_TILT],
        ["lie metres away from the planning CT", "do not lie in the planes of the planning CT"],
        "",
    )
    return (lowest + highest) / 2, faults.tolist()


def on_planes(structure: Structure, scan: Grid) -> Structure:
    """Return the structure with only the loops that lie on a slice, and notes on the others."""
    if not structure.loops:
        return structure
    at, faults = locate(structure.loops, scan)
    notes = [f"contours that {why} were left out: {n}" for why, n in Counter(filter(None, faults)).items()]
    sound = np.flatnonzero([not fault for fault in faults])
    planes = nearest_slice(at[sound])
    offsets = at[sound] - planes
    # Outlines drawn finer than the slices would cancel each other: each slice takes the nearest.
    order = np.lexsort((np.abs(offsets), planes))
    used, first = np.unique(planes[order], return_index=True)
    kept = np.abs(offsets - offsets[order[first]][np.searchsorted(used, planes)]) < _SAME_HEIGHT
    last = nearest_slice(slice_at(scan, scan.shape[0] - 1))
    remarks = {
        "contours between the slices were left out": ~kept,
        "contours were moved to the nearest slice": kept & (np.abs(offsets) > _SAME_HEIGHT),
        "contours lie beyond the planning CT": kept & ((planes < 0) | (planes > last)),
    }
    notes += [f"{what}: {which.sum()}" for what, which in remarks.items() if which.any()]
    return replace(
        structure,
        loops=[structure.loops[i] for i in sound[kept]],
        notes=(*structure.notes, *notes),
        damaged=structure.damaged or any(faults),
    )
