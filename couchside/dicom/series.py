"""Stack CT slices into a volume, or say why they do not make one."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
from pydicom import Dataset

from couchside.dicom.decoder import Decoder
from couchside.dicom.elements import readable
from couchside.dicom.frames import MAX_SLICES, MAX_VOXELS, require_within_limits, rescales
from couchside.dicom.objects import Header
from couchside.dicom.pixels import stored_frames, to_hu
from couchside.dicom.spacing import TOLERANCE_MM, require_no_gap
from couchside.errors import IncompleteSeriesError, InputError
from couchside.geometry import Array, Grid, Volume, make_affine
from couchside.planes import UnevenGrid, slice_at

MIN_SLICES = 8
MAX_EXTENT_MM = 2500

Source = Dataset | Callable[[], Dataset]
"""A dataset, or how to read it again where a folder is too large to keep in memory."""
Objects = Sequence[tuple[Source, Header]]


def loaded(source: Source) -> Dataset:
    return source if isinstance(source, Dataset) else source()


@dataclass(frozen=True, eq=False)
class Series:
    """A CT series: its volume, its slices in their order along the normal, and the first's tags.

    Unevenly spaced slices are resampled: the volume then lies on an `UnevenGrid`.
    """

    volume: Volume
    headers: list[Header]
    """The object that holds each slice."""
    frames: list[int]
    """Each slice's frame in its object, from 0."""
    tags: Dataset


def stack(headers: Sequence[Header]) -> tuple[Grid, list[tuple[int, int]]]:
    """Return the slices' grid, and in their order each one's header index and frame. Copies count once."""
    unique = list({header.content: i for i, header in enumerate(headers)}.values())
    objects = [headers[i] for i in unique]
    first = objects[0]
    if len({header.sop_uid for header in objects}) < len(objects):
        raise InputError("different slices carry the same SOP instance UID")
    if any(h.identity != first.identity or h.frame_uid != first.frame_uid for h in objects):
        raise InputError("the slices name different patients or frames of reference")
    if any(h.size != first.size for h in objects) or np.ptp([h.axes for h in objects], axis=0).max() > 1e-3:
        raise InputError("the slices differ in size, pixel spacing or orientation")
    count = sum(header.frames for header in objects)
    require_within_limits(count, first.size)
    if count < MIN_SLICES:
        raise IncompleteSeriesError(f"the series has only {count} of at least {MIN_SLICES} slices")

    slices = np.array([each for header in objects for each in header.slices])
    heights = slices[:, :3] @ np.cross(first.axes[:3], first.axes[3:6])
    order = np.argsort(heights)
    require_no_gap(heights[order], slices[order, 3], slices[order, 4])
    places = [(i, frame) for i in unique for frame in range(headers[i].frames)]
    return _grid(first, slices[order, :3], heights[order]), [places[i] for i in order]


def _grid(first: Header, positions: Array, heights: Array) -> Grid:
    along = (heights - heights[0]) / (heights[-1] - heights[0])
    span = positions[-1] - positions[0]
    if np.abs(positions - positions[0] - along[:, None] * span).max() > TOLERANCE_MM:
        raise InputError("the slices are shifted sideways against each other")
    extent = [*np.multiply(first.size, first.axes[6:]), np.linalg.norm(span) * len(along) / (len(along) - 1)]
    if not 10 <= min(*extent, heights[-1] - heights[0] + 2) <= max(extent) <= MAX_EXTENT_MM:
        raise InputError(f"the scan must measure between 10 and {MAX_EXTENT_MM} mm along each side")
    planes = len(along)
    even = np.abs(along - np.linspace(0, 1, planes)).max() * np.linalg.norm(span) <= TOLERANCE_MM
    if not even:
        most = min(4 * planes, MAX_SLICES, MAX_VOXELS // (first.size[0] * first.size[1]))
        planes = max(min(round(1 / np.quantile(np.diff(along), 0.1)) + 1, most), planes)
    in_plane = np.reshape(first.axes[:6], (2, 3)).T * first.axes[6:]
    shape = (planes, *first.size[::-1])
    affine = make_affine(np.c_[in_plane, span / (planes - 1)], positions[0])
    return Grid(shape, affine) if even else UnevenGrid(shape, affine, along * (planes - 1))


def missing_listed_slices(slices: Iterable[Header], lister: Header) -> int | None:
    """Count the slices that a structure set lists and that are absent. None if no UID resolves."""
    listed = set(lister.slice_uids)
    missing = listed - {header.sop_uid for header in slices}
    return len(missing) if missing != listed else None


def read_series(objects: Objects) -> Series:
    """Return the slices as one volume of whole HU."""
    grid, order = stack([header for _, header in objects])
    array = np.empty((len(order), *grid.shape[1:]), np.int16)
    planes = {place: plane for plane, place in enumerate(order)}
    with readable("a slice's pixel data"), closing(Decoder()) as decoder:
        for index in dict.fromkeys(index for index, _ in order):
            dataset = loaded(objects[index][0])
            frames = zip(rescales(dataset), stored_frames(dataset, decoder), strict=False)
            for frame in range(objects[index][1].frames):
                (slope, intercept), pixels = next(frames)
                to_hu(pixels, slope, intercept, array[planes[index, frame]])
    if isinstance(grid, UnevenGrid):
        array = _resampled(array, grid)
    headers = [objects[index][1] for index, _ in order]
    return Series(Volume(array, grid), headers, [f for _, f in order], loaded(objects[order[0][0]][0]))


def _resampled(slices: Array, grid: UnevenGrid) -> Array:
    array = np.empty(grid.shape, np.int16)
    for plane, at in zip(array, slice_at(grid, np.arange(len(array))), strict=True):
        below = min(max(int(at), 0), len(slices) - 2)
        plane[:] = np.rint(slices[below] * (1 - (at - below)) + slices[below + 1] * (at - below))
    return array
