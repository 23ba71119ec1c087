"""Score an RTSTRUCT against true masks. The polygons are filled by Matplotlib, not by our own code."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pydicom
from matplotlib.path import Path as Polygon
from scipy import ndimage

from couchside.dicom.read_structures import read_structures
from couchside.geometry import Array, Grid, bounding_box
from couchside.structures import Structure

Scores = dict[str, dict[str, float]]


def fill(loops: Sequence[Array], grid: Grid) -> Array:
    mask = np.zeros(grid.shape, bool)
    for index in map(grid.to_index, loops):
        x0, y0 = np.maximum(index.min(0)[:2], 0).astype(int)
        x1, y1 = (index.max(0)[:2] + 2).astype(int)
        window = mask[round(index[0, 2]), y0:y1, x0:x1]
        pixels = np.indices(window.shape)[::-1].reshape(2, -1).T + (x0, y0)
        window ^= Polygon(index[:, :2]).contains_points(pixels).reshape(window.shape)
    return mask


def _compare(a: Array, b: Array, spacing_mm: Array) -> dict[str, float]:
    if not (a.any() and b.any()):
        return {"dice": 0.0, "hd95": np.inf}
    box = bounding_box(a | b, 1)
    shells = [mask[box] ^ ndimage.binary_erosion(mask[box]) for mask in (a, b)]
    gaps = (
        ndimage.distance_transform_edt(~far, spacing_mm[::-1])[near] for near, far in (shells, shells[::-1])
    )
    return {
        "dice": 2 * (a & b).sum() / (a.sum() + b.sum()),
        "hd95": max(np.percentile(gap, 95) for gap in gaps),
    }


def score_masks(
    structures: Sequence[Structure], truth: Mapping[str, Array], grid: Grid, seen: Array
) -> Scores:
    """Return each true organ's Dice and 95th percentile surface distance, within `seen`."""
    loops = {structure.name.replace("~", ""): structure.loops for structure in structures}
    return {
        name: _compare(fill(loops.get(name, []), grid) & seen, mask & seen, grid.spacing_mm)
        for name, mask in truth.items()
    }


def score_case(case: Path, rtstruct: bytes) -> Scores:
    arrays = dict(np.load(case / "truth.npz"))
    affine, seen = arrays.pop("affine"), arrays.pop("field_of_view")
    seen = arrays.pop("scored", seen)
    truth = {name: mask for name, mask in arrays.items() if mask.shape == seen.shape}
    return score_masks(
        read_structures(pydicom.dcmread(io.BytesIO(rtstruct))), truth, Grid(seen.shape, affine), seen
    )
