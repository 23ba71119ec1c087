"""What a CT object says of its slices. Enhanced CT holds many, and describes them in groups."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from pydicom import Dataset, uid

from couchside.dicom.elements import items, pixel_data, required, syntax_of, text
from couchside.errors import InputError

MAX_SIDE_PIXELS = 2048
MAX_SLICES = 2000
MAX_VOXELS = 1 << 29
TRANSFER_SYNTAXES = (
    uid.ExplicitVRLittleEndian,
    uid.ImplicitVRLittleEndian,
    uid.DeflatedExplicitVRLittleEndian,
    uid.JPEGLosslessSV1,
    uid.JPEGLossless,
    uid.JPEGLSLossless,
    uid.JPEG2000Lossless,
    uid.RLELossless,
    uid.ExplicitVRBigEndian,
    uid.JPEG2000,
    uid.JPEGLSNearLossless,
)
"""In order of preference, so that no sender is asked to compress, least of all with loss."""
PLAIN_SYNTAXES = (uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian)
"""Their pixels are the same bytes."""


@dataclass(frozen=True)
class _Frame:
    """Finds a value in a frame's own groups, then in the shared ones, then in the object itself."""

    dataset: Dataset
    groups: list[Dataset]

    def holder(self, sequence: str, keyword: str) -> Dataset:
        for group in self.groups:
            for item in items(group, sequence):
                if keyword in item:
                    return item
        return self.dataset

    def numbers(self, sequence: str, keyword: str, count: int) -> list[float]:
        value = required(self.holder(sequence, keyword), keyword)
        if len(found := list(map(float, value.split("\\")))) != count:
            raise InputError(f"a slice's {keyword} cannot be read")
        return found


def _frames(dataset: Dataset) -> list[_Frame]:
    if text(dataset, "SOPClassUID") == uid.CTImageStorage:
        return [_Frame(dataset, [])]
    own = items(dataset, "PerFrameFunctionalGroupsSequence")
    if not own or len(own) != float(required(dataset, "NumberOfFrames")):
        raise InputError("the Enhanced CT does not describe each of its frames")
    require_within_limits(len(own), [dataset.Columns, dataset.Rows])
    shared = items(dataset, "SharedFunctionalGroupsSequence")[:1]
    return [_Frame(dataset, [group, *shared]) for group in own]


def require_within_limits(slices: int, size: list[int]) -> None:
    if slices > MAX_SLICES or slices * size[0] * size[1] > MAX_VOXELS:
        raise InputError(f"the series is over the limit of {MAX_SLICES} slices or {MAX_VOXELS} voxels")


def rescales(dataset: Dataset) -> list[list[float]]:
    """Return each frame's slope and intercept, which turn its pixels into HU."""
    group = "PixelValueTransformationSequence"
    found = [
        frame.numbers(group, "RescaleSlope", 1) + frame.numbers(group, "RescaleIntercept", 1)
        for frame in _frames(dataset)
    ]
    if not all(0 < abs(slope) < 1e6 and abs(intercept) < 1e9 for slope, intercept in found):
        raise InputError("a slice has an impossible rescale slope or intercept")
    return found


def describe_slices(dataset: Dataset) -> dict[str, Any]:
    """Return the geometry fields of a CT object's `Header`. No pixel is decoded."""
    for keyword in ("SeriesInstanceUID", "StudyInstanceUID", "FrameOfReferenceUID"):
        required(dataset, keyword)
    size = [int(required(dataset, "Columns")), int(required(dataset, "Rows"))]
    if not 2 <= min(size) <= max(size) <= MAX_SIDE_PIXELS:
        raise InputError(f"a slice has {size[0]} x {size[1]} pixels; a side may have 2 to {MAX_SIDE_PIXELS}")
    frames = _frames(dataset)
    _check_pixels(dataset, len(frames), size)
    axes = [
        frame.numbers("PlaneOrientationSequence", "ImageOrientationPatient", 6)
        + frame.numbers("PixelMeasuresSequence", "PixelSpacing", 2)[::-1]
        for frame in frames
    ]
    positions = [frame.numbers("PlanePositionSequence", "ImagePositionPatient", 3) for frame in frames]
    if not all(
        _are_possible(*each) and math.hypot(*at) < 1e6 for each, at in zip(axes, positions, strict=True)
    ):
        raise InputError("a slice has an impossible position, orientation or pixel spacing")
    if len(axes) > 1 and np.ptp(axes, axis=0).max() > 1e-3:
        raise InputError("the slices differ in size, pixel spacing or orientation")
    number = _hint(dataset, "InstanceNumber") if len(frames) == 1 else 0
    slices = [
        [*position, _hint(frame.holder("PixelMeasuresSequence", "SliceThickness"), "SliceThickness"), number]
        for frame, position in zip(frames, positions, strict=True)
    ]
    return {"size": size, "axes": axes[0], "slices": slices, "frames": len(frames)}


@lru_cache(maxsize=16)
def _are_possible(*axes: float) -> bool:
    directions = np.reshape(axes[:6], (2, 3))
    spaced = all(0 < mm < 1e6 for mm in axes[6:]) and np.abs(directions).max() < 2
    return bool(spaced and np.abs(directions @ directions.T - np.eye(2)).max() < 1e-2)


def _check_pixels(dataset: Dataset, frames: int, size: list[int]) -> None:
    syntax, bits = syntax_of(dataset), text(dataset, "BitsAllocated")
    stored = len(pixel_data(dataset))
    if syntax not in TRANSFER_SYNTAXES:
        known = syntax.name if syntax.keyword else "an unknown transfer syntax"
        raise InputError(f"a slice is encoded in {known}, which cannot be read")
    if text(dataset, "SamplesPerPixel") != "1" or bits not in ("8", "16", "32"):
        raise InputError("a slice's pixels are not single values of 8, 16 or 32 bits")
    if (float(text(dataset, "NumberOfFrames") or 0) or 1) != frames:
        raise InputError("a plain CT image claims several frames")
    if stored < frames * math.prod(size) * int(bits) // 8 and not syntax.is_compressed:
        raise InputError("a slice has too few pixels for its size")


def _hint(dataset: Dataset, keyword: str) -> float:
    """Return a number that we can do without, or 0 if it is absent or unreadable."""
    try:
        value = float(text(dataset, keyword) or 0)
    except (ValueError, OverflowError):
        return 0.0
    return value if abs(value) < 1e12 else 0.0
