"""Stack CT slices into a volume, or say why they do not make one."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from pydicom import Dataset
from pydicom.pixels import pixel_array

from couchside.dicom.objects import Header, readable
from couchside.errors import IncompleteSeriesError, InputError
from couchside.geometry import Grid, Volume, make_affine

MIN_SLICES = 8
MAX_SLICES = 2000
MAX_VOXELS = 1 << 30
MAX_EXTENT_MM = 2500
_POSITION_TOLERANCE_MM = 0.15  # scanners round positions to as little as 0.1 mm


@dataclass(frozen=True, eq=False)
class Series:
    """A CT series: its volume, its slices' headers in the volume's order, and the first's tags."""

    volume: Volume
    headers: list[Header]
    tags: Dataset


def stack(headers: Sequence[Header]) -> tuple[Grid, list[int]]:
    """Return the grid that the slices fill, and their order along its normal. Copies count once."""
    unique = list({header.content: i for i, header in enumerate(headers)}.values())
    slices = [headers[i] for i in unique]
    first = slices[0]
    if len({header.sop_uid for header in slices}) < len(slices):
        raise InputError("different slices carry the same SOP instance UID")
    if any(h.identity != first.identity or h.frame_uid != first.frame_uid for h in slices):
        raise InputError("the slices name different patients or frames of reference")
    planes = np.array([header.plane for header in slices])
    if any(h.size != first.size for h in slices) or np.ptp(planes[:, 3:], axis=0).max() > 1e-3:
        raise InputError("the slices differ in size, pixel spacing or orientation")
    if len(slices) > MAX_SLICES or len(slices) * np.prod(first.size) > MAX_VOXELS:
        raise InputError(f"the series is over the limit of {MAX_SLICES} slices or {MAX_VOXELS} voxels")
    if len(slices) < MIN_SLICES:
        raise IncompleteSeriesError(f"the series has only {len(slices)} of at least {MIN_SLICES} slices")

    row, column, spacing = planes[0, 3:6], planes[0, 6:9], planes[0, 9:]
    heights = planes[:, :3] @ np.cross(row, column)
    order = np.argsort(heights)
    _check_steps(np.diff(heights[order]))
    positions = planes[order, :3]
    step = (positions[-1] - positions[0]) / (len(order) - 1)
    drift = positions - positions[0] - np.arange(len(order))[:, None] * step
    if np.abs(drift).max() > _POSITION_TOLERANCE_MM:
        raise InputError("the slices are unevenly spaced")
    affine = make_affine(np.c_[row * spacing[0], column * spacing[1], step], positions[0])
    extent = np.array([*first.size, len(order)]) * np.linalg.norm(affine[:3, :3], axis=0)
    if not 10 <= extent.min() <= extent.max() <= MAX_EXTENT_MM:
        raise InputError(f"the scan must measure between 10 and {MAX_EXTENT_MM} mm along each side")
    return Grid((len(order), *first.size[::-1]), affine), [unique[i] for i in order]


def _check_steps(steps_mm: np.ndarray) -> None:
    if steps_mm.min() < 0.01:
        raise InputError("two different slices lie at the same position")
    usual = np.median(steps_mm[steps_mm < 1.25 * steps_mm.min()])
    multiples = np.rint(steps_mm / usual)
    if multiples.max() > 1 and np.abs(steps_mm / multiples - usual).max() < _POSITION_TOLERANCE_MM:
        raise IncompleteSeriesError(
            f"the series has gaps: {(multiples - 1).sum():.0f} missing, "
            f"with up to {steps_mm.max():.1f} mm between slices that are {usual:.1f} mm apart"
        )


def missing_listed_slices(slices: Iterable[Header], lister: Header) -> int | None:
    """Count the slices that a structure set lists and that are absent. None if no UID resolves."""
    listed = set(lister.slice_uids)
    missing = listed - {header.sop_uid for header in slices}
    return len(missing) if missing != listed else None


def read_series(objects: Sequence[tuple[Dataset, Header]]) -> Series:
    """Return the slices as one volume of whole HU."""
    grid, order = stack([header for _, header in objects])
    array = np.empty(grid.shape, np.int16)
    with readable("a slice's pixel data"):
        for plane, index in zip(array, order, strict=True):
            dataset = objects[index][0]
            hu = pixel_array(dataset) * np.float32(dataset.RescaleSlope)
            hu += np.float32(dataset.RescaleIntercept)
            plane[:] = np.rint(hu, out=hu).clip(-32768, 32767, out=hu)
    return Series(Volume(array, grid), [objects[i][1] for i in order], objects[order[0]][0])
