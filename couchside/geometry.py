"""Where voxels lie in the patient.

Arrays are indexed (z, y, x). Points, indices and spacings are written (x, y, z). Points are DICOM
patient coordinates (LPS) in mm.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
Box = tuple[slice, ...]
AIR_HU = -1000


def apply_affine(matrix: Array, points: ArrayLike) -> Array:
    """Map points of shape (..., 3) through a 4 x 4 matrix."""
    return np.asarray(points) @ matrix[:3, :3].T + matrix[:3, 3]


def make_affine(linear: ArrayLike, offset: ArrayLike) -> Array:
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = linear, offset
    return matrix


def bounding_box(mask: Array, margin: int = 0) -> Box:
    """Return the slices that hold every true value of a mask that has some, and a margin."""
    axes = range(mask.ndim)
    hits = (np.flatnonzero(mask.any(axis=tuple(a for a in axes if a != axis))) for axis in axes)
    return tuple(
        slice(max(int(hit[0]) - margin, 0), min(int(hit[-1]) + margin + 1, size))
        for hit, size in zip(hits, mask.shape, strict=True)
    )


def enclosing_box(first: Box, second: Box) -> Box:
    return tuple(
        slice(min(a.start, b.start), max(a.stop, b.stop)) for a, b in zip(first, second, strict=True)
    )


@dataclass(frozen=True, eq=False)
class Grid:
    """A regular lattice: its array shape (z, y, x) and the affine from index (x, y, z) to LPS.

    >>> Grid.spanning((0, 0, 0), (10, 4, 2), spacing_mm=2).shape
    (2, 3, 6)
    """

    shape: tuple[int, ...]
    affine: Array

    def __post_init__(self) -> None:
        if len(self.shape) != 3 or min(self.shape) < 1:
            raise ValueError(f"a grid needs three positive sizes, not {self.shape}")
        if not np.isfinite(self.affine).all() or abs(np.linalg.det(self.affine)) < 1e-9:
            raise ValueError("a grid needs a finite, invertible affine")

    @classmethod
    def spanning(cls, low: ArrayLike, high: ArrayLike, spacing_mm: float | ArrayLike) -> "Grid":
        """Return the grid along the LPS axes that starts at `low` and reaches `high`."""
        spacing = np.full(3, spacing_mm, float)
        size = np.ceil(np.subtract(high, low) / spacing - 1e-3).astype(int) + 1
        return cls(tuple(size[::-1].tolist()), make_affine(np.diag(spacing), low))

    @cached_property
    def inverse(self) -> Array:
        return np.linalg.inv(self.affine)

    @property
    def size(self) -> Array:
        """The number of voxels along (x, y, z)."""
        return np.array(self.shape[::-1])

    @property
    def spacing_mm(self) -> Array:
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def voxel_cc(self) -> float:
        return float(abs(np.linalg.det(self.affine))) / 1000

    @property
    def centre(self) -> Array:
        return self.to_lps((self.size - 1) / 2)

    @property
    def corners(self) -> Array:
        """The centres of the eight corner voxels, in LPS."""
        return self.to_lps(np.array(list(product((0, 1), repeat=3))) * (self.size - 1))

    @property
    def bounds(self) -> tuple[Array, Array]:
        """The lowest and highest LPS coordinates of the voxel centres."""
        return self.corners.min(0), self.corners.max(0)

    def to_lps(self, indices: ArrayLike) -> Array:
        return apply_affine(self.affine, indices)

    def to_index(self, points: ArrayLike) -> Array:
        return apply_affine(self.inverse, points)

    def part(self, start: ArrayLike, size: ArrayLike, step: float | ArrayLike = 1.0) -> "Grid":
        """Return a grid on the same axes. `start` and `step` are in this grid's voxels."""
        inner = make_affine(np.diag(np.full(3, step, float)), start)
        return Grid(tuple(np.asarray(size).astype(int)[::-1].tolist()), self.affine @ inner)

    def crop(self, box: Box) -> "Grid":
        return self.part([s.start for s in box[::-1]], [s.stop - s.start for s in box[::-1]])

    def with_spacing(self, spacing_mm: float | ArrayLike) -> "Grid":
        """Return a grid with the same axes, centre and extent, and other voxels."""
        step = spacing_mm / self.spacing_mm
        size = np.maximum(np.round(self.size / step), np.minimum(self.size, 2))
        return self.part((self.size - 1 - (size - 1) * step) / 2, size, step)


@dataclass(frozen=True, eq=False)
class Volume:
    """A scan in HU with the grid that it lies on."""

    array: Array
    grid: Grid

    def __post_init__(self) -> None:
        if self.array.shape != self.grid.shape:
            raise ValueError(f"an array of {self.array.shape} on a grid of {self.grid.shape}")
