"""Sampling and filtering of torch images, the same on CPU and CUDA."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from couchside.errors import InputError
from couchside.geometry import Array, Box, Grid, make_affine


def choose_device(name: str | None = None) -> torch.device:
    """Return the named device, or else the GPU if there is one."""
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("device 'cuda' was asked for, but torch finds no CUDA GPU")
    return torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))


def tensor(values: ArrayLike, device: torch.device) -> Tensor:
    return torch.tensor(np.ascontiguousarray(values), dtype=torch.float32, device=device)


def map_points(matrix: Array, points: Tensor) -> Tensor:
    """Map points of shape (..., 3) through a 4 x 4 matrix.

    Each coordinate is contiguous in the result's memory, which vectorises far better than triples.
    """
    rows = tensor(matrix[:3], points.device)
    return torch.addmm(rows[:, 3:], rows[:, :3], points.reshape(-1, 3).T).T.view(points.shape)


def grid_points(grid: Grid, device: torch.device) -> Tensor:
    """Return every voxel's LPS position, with shape (z, y, x, 3)."""
    columns = tensor(grid.affine[:3].T, device)[..., None]
    x, y, z = (torch.arange(n, device=device) * columns[a] for a, n in enumerate(grid.size))
    rows = (z + columns[3])[..., None, None] + y[:, None, :, None]
    return (rows + x[:, None, None]).movedim(0, -1)


def separable(data: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    """Multiply the last three axes by the (z, y, x) matrices, each of shape (new, old)."""
    along_z, along_y, along_x = matrices
    if along_x.shape[0] < along_x.shape[1]:  # the x product is the quickest: give it the most voxels
        data = along_y @ (data @ along_x.T)
        return (along_z @ data.flatten(-2)).unflatten(-1, data.shape[-2:])
    data = (along_z @ data.flatten(-2)).unflatten(-1, data.shape[-2:])
    return (along_y @ data) @ along_x.T


@lru_cache(maxsize=512)
def _weights(
    old: int, new: int, start: float, step: float, sigma: float | None, device: torch.device
) -> Tensor:
    """Return the matrix that reads an axis at `start + step * i`, by a Gaussian or a cubic."""
    at = np.clip(start + step * np.arange(new), 0, old - 1)
    distance = np.abs(at[:, None] - np.arange(old))
    if sigma is None:  # Catmull-Rom, widened against aliasing
        d = distance / max(step, 1)
        near, far = (1.5 * d - 2.5) * d * d + 1, ((2.5 - 0.5 * d) * d - 4) * d + 2
        weights = np.where(d < 1, near, far) * (d < 2)
    else:  # cut off, because denormal floats are very slow
        weights = np.exp(-0.5 * (distance / sigma) ** 2) * (distance < max(4 * sigma, 1))
    return tensor(weights / weights.sum(1, keepdims=True), device)


def resampler(old: Grid, new: Grid, device: torch.device, sigma_mm: float | None = None) -> list[Tensor]:
    """Return `separable`'s matrices between two grids on the same axes. Edges are repeated."""
    inner = old.inverse @ new.affine
    return [
        _weights(
            int(old.size[axis]),
            int(new.size[axis]),
            round(float(inner[axis, 3]), 5),
            round(float(inner[axis, axis]), 7),
            None if sigma_mm is None else sigma_mm / float(old.spacing_mm[axis]),
            device,
        )
        for axis in (2, 1, 0)
    ]


def gradient(data: Tensor, spacing_mm: Array) -> Tensor:
    """Return the derivatives per mm along (x, y, z), as a new first axis."""
    slopes = data.new_empty(3, *data.shape)
    for slope, axis, mm in zip(slopes, (-1, -2, -3), spacing_mm.tolist(), strict=True):
        values, slope = data.movedim(axis, 0), slope.movedim(axis, 0)
        torch.sub(values[2:], values[:-2], out=slope[1:-1]).mul_(0.5 / mm)
        slope[0], slope[-1] = (values[1] - values[0]) / mm, (values[-1] - values[-2]) / mm
    return slopes


@dataclass(frozen=True, eq=False)
class Image:
    """A float tensor of shape (z, y, x) or (channels, z, y, x), with its grid."""

    data: Tensor
    grid: Grid

    @property
    def device(self) -> torch.device:
        return self.data.device

    def points(self) -> Tensor:
        return grid_points(self.grid, self.device)

    def sample(self, points: Tensor, outside: float | None = None) -> Tensor:
        """Interpolate linearly at LPS points of shape (..., 3). Channels come first in the result.

        Beyond the grid the value is `outside`, or else that of the nearest edge.
        """
        return self.sample_unit(self.to_unit(points), outside)

    def to_unit(self, points: Tensor) -> Tensor:
        """Return LPS points in coordinates that run from -1 to 1 across the image."""
        size = self.grid.size
        return map_points(make_affine(np.diag(2 / size), 1 / size - 1) @ self.grid.inverse, points)

    def sample_unit(self, points: Tensor, outside: float | None = None) -> Tensor:
        """Like `sample`, for points from `to_unit`."""
        at = points.reshape(-1, 3)
        # On a CPU, grid_sample threads over the batch axis alone.
        count = len(at)
        parts = torch.get_num_threads() if at.is_cpu and count > 4096 else 1
        each = count // parts
        data = self.data - outside if outside else self.data
        data = data.reshape(1, -1, *self.grid.shape)
        read = partial(
            F.grid_sample, padding_mode="border" if outside is None else "zeros", align_corners=False
        )
        values = read(data.expand(parts, -1, -1, -1, -1), at[: parts * each].view(parts, 1, 1, each, 3))
        values = values.transpose(0, 1).flatten(1)
        if count % parts:
            values = torch.cat([values, read(data, at[None, None, None, parts * each :])[0].flatten(1)], 1)
        values = values.reshape(self.data.shape[:-3] + points.shape[:-1])
        return values + outside if outside else values

    def on(self, grid: Grid, outside: float | None = None) -> "Image":
        """Interpolate linearly onto any grid."""
        inner = self.grid.inverse @ grid.affine
        flipped = np.diag(inner)[:3] < 0
        same_voxels = make_affine(np.diag(1 - 2 * flipped), flipped * (self.grid.size - 1))
        if grid.shape == self.grid.shape and np.allclose(inner, same_voxels, atol=1e-5):
            axes = [-1 - axis for axis in np.flatnonzero(flipped).tolist()]
            return Image(self.data.flip(axes) if axes else self.data, grid)
        return Image(self.sample(grid_points(grid, self.device), outside), grid)

    def resize(self, grid: Grid, sigma_mm: float | None = None) -> "Image":
        """Resample onto a grid with the same axes: cubic, or Gaussian if `sigma_mm` is given."""
        return Image(separable(self.data, resampler(self.grid, grid, self.device, sigma_mm)), grid)

    def seen_through(self, matrix: Array) -> "Image":
        """Return the image whose value at `x` is this one's at `matrix @ x`. No voxel is resampled."""
        return Image(self.data, Grid(self.grid.shape, np.linalg.inv(matrix) @ self.grid.affine))

    def smooth(self, sigma_mm: float) -> "Image":
        return self.resize(self.grid, sigma_mm)

    def crop(self, box: Box) -> "Image":
        return Image(self.data[..., box[0], box[1], box[2]].contiguous(), self.grid.crop(box))

    def numpy(self) -> Array:
        return self.data.cpu().numpy()
