"""Turn a structure's loops into a signed distance field."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from couchside.contours.trace import unbend
from couchside.errors import InputError
from couchside.geometry import Array, Grid, bounding_box
from couchside.planes import UnevenGrid, height_of, locate, nearest_slice, slice_at
from couchside.tensors import Image, map_points, tensor

FAR_MM = 6.0
"""Distances are exact up to here, and constant beyond."""

_PIXEL_MM = (0.1, 2.0)
MAX_VOXELS = 12e6
_MAX_REACH_PIXELS = 6
_MAX_SLICES = 4000
_MAX_OUTLINE_PIXELS = 3_000_000
_UNEVEN_PLANES = 200
_PIECE_PIXELS = 3
_CHUNK = 2048
_INTERIOR_POINTS = 3000


@dataclass(frozen=True, eq=False)
class Shape:
    """A signed distance in mm, negative inside, on planes parallel to the scan's."""

    distance: Image
    notes: tuple[str, ...] = ()

    def at(self, points: Tensor) -> Tensor:
        return self.distance.sample(points)

    @property
    def pixel_mm(self) -> float:
        return float(self.distance.grid.spacing_mm[0])

    @cached_property
    def volume_cc(self) -> float:
        """Taking each slice as a slab, as planning systems do.

        Counting pixels would misjudge a small box by a row, so each outline's true place corrects it.
        """
        data, width = self.distance.data.reshape(-1), self.distance.grid.shape[2]
        inside = data < 0
        voxels = float(inside.count_nonzero())
        for step in (1, width):
            at = (inside[:-step] != inside[step:]).nonzero()[:, 0]
            a, b = data[at], data[at + step]
            voxels -= float(((a + b) / (2 * (a - b).abs())).sum())
        return max(voxels, 0) * self.distance.grid.voxel_cc

    @cached_property
    def interior(self) -> Tensor:
        """A few thousand LPS points, spread evenly through the inside."""
        grid = self.distance.grid
        stride = max(int((self.volume_cc / grid.voxel_cc / _INTERIOR_POINTS) ** 0.5), 1)
        index = (self.distance.data[:, ::stride, ::stride] < 0).nonzero().flip(1).float()
        return map_points(grid.affine @ np.diag([stride, stride, 1, 1]), index)

    def surroundings(self, mm: float) -> Grid:
        """Return the part of each plane that holds all distances under `mm`, and a pixel more."""
        nearest, grid = self.distance.data.amin(0).cpu().numpy(), self.distance.grid
        near = nearest < min(mm, 0.99 * nearest.max())
        return grid.crop((slice(0, grid.shape[0]), *bounding_box(near, margin=1))) if near.any() else grid

    def rounded(self) -> "Shape":
        """Return the shape with the rims of its flat ends eased, so that it can grow smoothly.

        Just past a flat end, the distance within the plane is near zero all along the rim, and the
        least growth would put a thin ring there.
        """
        data, grid = self.distance.data, self.distance.grid
        empty = data.amin((1, 2), keepdim=True) >= 0
        eased = torch.where(empty, data.clamp_min(float(grid.spacing_mm[2]) / 2), data)
        return Shape(Image(eased, grid), self.notes)


@dataclass(frozen=True, eq=False)
class Layout:
    grid: Grid
    slices: range
    """The scan's own that the grid spans."""
    edges: Array
    """In the grid's pixels."""
    planes: Array
    """Each edge's place among `slices`."""
    areas: Array


def signed_distance(loops: list[Array], scan: Grid, device: torch.device) -> Shape | None:
    """Return the shape that the loops enclose on the scan's planes, or None if it is empty.

    Neighbouring slices blend by their distances. The shape ends half a slice beyond its last loop.
    Pixels are sized to the structure's thickness, so a lens is as exact as a body.
    """
    if not (layout := lay_out(loops, scan)):
        return None
    edges, planes, grid, slices = layout.edges, layout.planes, layout.grid, len(layout.slices)
    pixel, shape = float(grid.spacing_mm[0]), (slices, *grid.shape[1:])
    distance = _distance(edges, planes, shape, min(FAR_MM / pixel, _MAX_REACH_PIXELS), device) * pixel
    distance = torch.where(_inside(edges, planes, shape, device), -distance, distance)
    unbend(distance)
    notes = _fill_between(distance, np.unique(planes))
    if grid.shape[0] != slices:
        heights = scan.to_index(grid.to_lps([[0, 0, k] for k in range(grid.shape[0])]))[:, 2]
        distance = _between(distance, slice_at(scan, heights) - layout.slices.start)
    if tiny := np.count_nonzero(layout.areas < pixel**2):
        notes += (f"contours under {pixel**2:.2g} square mm may be lost: {tiny}",)
    return Shape(Image(distance, grid), notes) if distance.min() < 0 else None


def lay_out(loops: list[Array], scan: Grid) -> Layout | None:
    """Choose a grid for the loops, at little cost in memory."""
    if not loops:
        return None
    edges, planes, areas = _edges(loops, scan)
    if not len(edges):
        return None
    low, high = edges.min((0, 1)), edges.max((0, 1))
    drawn = np.unique(planes)
    first, slices = drawn[0] - 2, drawn[-1] - drawn[0] + 5
    if slices > _MAX_SLICES:
        raise InputError(f"its contours span over {_MAX_SLICES} slices")
    start, step, depth = _layers(scan, first, slices)
    pixel = _pixel_mm(edges, planes - first, high - low, depth)
    reach = min(FAR_MM / pixel, _MAX_REACH_PIXELS)
    margin = (np.ceil(reach) + _PIECE_PIXELS + 2) * pixel
    size = np.ceil((high - low + 2 * margin) / pixel) + 1
    # The odd offset keeps edges that were drawn along pixel rows off our sample points.
    origin = low - margin + 0.0137 * pixel
    spacing = scan.spacing_mm[:2]
    grid = scan.part([*origin / spacing, start], [*size, depth], [*pixel / spacing, step])
    return Layout(grid, range(first, first + slices), (edges - origin) / pixel, planes - first, areas)


def _layers(scan: Grid, first: int, slices: int) -> tuple[float, float, int]:
    """Return even planes for a run of the scan's slices: their start and step in z indices, and count."""
    if not isinstance(scan, UnevenGrid):
        return first, 1, slices
    heights = height_of(scan, first + np.arange(slices))
    steps, inner = np.diff(heights), heights[1:-1]  # the outermost two are only padding
    even, step = np.linspace(inner[0], inner[-1], len(inner), retstep=True)
    if np.abs(inner - even).max() < 0.02 * step:
        return inner[0] - step, step, slices
    # Planes must be fine enough to place the ends, which matter less the longer the structure is.
    step = min(steps.sum() / _UNEVEN_PLANES, max(steps.min(), steps.mean() / 2) / 2)
    return heights[0] + 0.37 * step, step, int(steps.sum() / step) + 1


def _between(distance: Tensor, slices: Array) -> Tensor:
    """Return the planes at fractional slices. A flat end stays flat, halfway to the next slice."""
    at = tensor(slices, distance.device).clamp(0, len(distance) - 1)
    below = at.long().clamp_max(len(distance) - 2)
    filled = distance.amin((1, 2)) < 0
    share = torch.where(filled[below] & filled[below + 1], at - below, (at - below).round())
    return torch.lerp(distance[below], distance[below + 1], share[:, None, None])


def _edges(loops: list[Array], scan: Grid) -> tuple[Array, Array, Array]:
    """Return each edge's ends in mm within its plane, shaped (n, 2, 2), its slice, and each loop's area."""
    at, faults = locate(loops, scan)
    if fault := max(faults):
        raise InputError(f"its contours {fault}")
    counts = np.array([len(loop) for loop in loops])
    starts = np.cumsum(counts) - counts
    planes = np.repeat(nearest_slice(at), counts)
    following = np.arange(1, len(planes) + 1)
    following[starts + counts - 1] = starts
    xy = scan.to_index(np.concatenate(loops))[:, :2] * scan.spacing_mm[:2]
    edges = np.stack([xy, xy[following]], axis=1)
    areas = np.abs(np.add.reduceat(xy[:, 0] * edges[:, 1, 1] - xy[:, 1] * edges[:, 1, 0], starts)) / 2
    # An edge drawn twice, as in a keyhole's channel, is no border. Twins share a midpoint and a
    # length; this hash of the two finds them with one sort.
    middle, span = (np.rint(v * 1e3).astype(np.int64) for v in (edges.sum(1), np.abs(xy - edges[:, 1])))
    key = planes.astype(np.int64)
    for column in (*middle.T, *span.T):
        key = key * 1_000_003 + column
    # A whole loop drawn twice, from any point and in either direction, counts once.
    real = span.any(axis=1)
    _, originals = np.unique(np.add.reduceat((key ^ key >> 29) * key * real, starts), return_index=True)
    real &= np.repeat(np.isin(np.arange(len(loops)), originals), counts)
    _, one, times = np.unique(key[real], return_index=True, return_counts=True)
    keep = np.flatnonzero(real)[np.sort(one[times % 2 == 1])]
    return edges[keep], planes[keep], areas[originals]


def _pixel_mm(edges: Array, planes: Array, extent: Array, slices: int) -> float:
    """Choose a fraction of the mean thickness, which is twice the area over the perimeter."""
    step = max(float(extent.max()) / 128, 1e-3)
    rows, x = _crossings((edges - edges.min((0, 1))) / step + 0.5, planes, 130)
    x = x[np.lexsort((x, rows))]
    area = (x[1::2] - x[: len(x) - 1 : 2]).sum() * step**2
    thickness = 2 * abs(area) / np.linalg.norm(edges[:, 1] - edges[:, 0], axis=1).sum()
    affordable = np.sqrt(np.prod(extent + 1) * slices / MAX_VOXELS)
    return float(max(np.clip(min(np.sqrt(thickness) / 3.2, thickness / 7), *_PIXEL_MM), affordable))


def _repeat(counts: Array) -> tuple[Array, Array]:
    """Return, for counts (2, 3), the owners (0, 0, 1, 1, 1) and their ranks (0, 1, 0, 1, 2)."""
    if counts.sum() > _MAX_OUTLINE_PIXELS:
        raise InputError("its outline is far longer than any anatomy's")
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]


def _crossings(edges: Array, planes: Array, height: int) -> tuple[Array, Array]:
    """Return where edges cross pixel rows: the row's number in the whole stack, and x."""
    low, high = np.sort(np.ceil(edges[:, :, 1]).astype(int), axis=1).T
    owner, rank = _repeat(high - low)
    row = low[owner] + rank
    (x0, y0), (x1, y1) = edges[owner].transpose(1, 2, 0)
    return planes[owner] * height + row, x0 + (row - y0) * (x1 - x0) / (y1 - y0)


def _inside(edges: Array, planes: Array, shape: tuple[int, ...], device: torch.device) -> Tensor:
    rows, x = _crossings(edges, planes, shape[1])
    at = torch.from_numpy(rows * shape[2] + np.ceil(x).astype(int)).to(device)
    crossings = torch.zeros(shape, dtype=torch.uint8, device=device)
    crossings.view(-1).index_add_(0, at, torch.ones_like(at, dtype=torch.uint8))
    return (crossings.cumsum(-1, dtype=torch.uint8) & 1).bool()


def _distance(
    edges: Array, planes: Array, shape: tuple[int, ...], reach: float, device: torch.device
) -> Tensor:
    """Return the distance in pixels to the nearest edge in the same plane, up to `reach`."""
    along = edges[:, 1] - edges[:, 0]
    pieces = np.ceil(np.abs(along).max(1) / _PIECE_PIXELS).astype(int)
    owner, rank = _repeat(pieces)
    along = (along / pieces[:, None])[owner]
    start = edges[owner, 0] + along * rank[:, None]
    corner = np.ceil(start + np.minimum(along, 0) - reach).astype(int)
    width = int(2 * reach + np.abs(along).max()) + 1
    window = torch.arange(width, device=device)
    offsets = window[:, None] * shape[2] + window
    bases = torch.from_numpy((planes[owner] * shape[1] + corner[:, 1]) * shape[2] + corner[:, 0])
    values = tensor(np.c_[corner - start, along], device)
    squared = torch.full(shape, float(reach**2), device=device)
    for base, chunk in zip(bases.to(device).split(_CHUNK), values.split(_CHUNK), strict=True):
        x, y, dx, dy = chunk.T[..., None, None]
        x, y = x + window, y + window[:, None]
        length = dx * dx + dy * dy
        t = (x * (dx / length) + y * (dy / length)).clamp_(0, 1)
        gap = torch.addcmul(x, t, dx, value=-1).square_()
        gap += torch.addcmul(y, t, dy, value=-1).square_()
        at = base[:, None, None] + offsets
        squared.view(-1).scatter_reduce_(0, at.view(-1), gap.view(-1), "amin")
    return squared.sqrt_()


def _fill_between(distance: Tensor, drawn: Array) -> tuple[str, ...]:
    """Bridge a structure drawn on every second or third slice, and cap every other end."""
    gaps = np.diff(drawn)
    sparse = len(gaps) > 1 and 2 * np.isin(gaps, (2, 3)).sum() > len(gaps)
    seconds, thirds = (gaps.tolist().count(gap) for gap in (2, 3))
    step = 3 if thirds and thirds >= min(2, seconds) else 2
    empty = np.ones(len(distance), bool)
    empty[drawn] = False
    for below, gap in zip(drawn[:-1].tolist(), gaps.tolist(), strict=True):
        if sparse and gap <= step:
            for k in range(1, gap):
                distance[below + k] = torch.lerp(distance[below], distance[below + gap], k / gap)
                empty[below + k] = False
    for plane in np.flatnonzero(empty).tolist():
        for beside in (plane - 1, plane + 1):
            if 0 <= beside < len(distance) and not empty[beside]:
                distance[plane] = torch.minimum(distance[plane], distance[beside].abs())
    which = "second" if step == 2 else "third"
    return (f"drawn on every {which} slice, and interpolated between them",) if sparse else ()
