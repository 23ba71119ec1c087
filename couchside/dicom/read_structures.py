"""Read an RTSTRUCT into structures."""

from collections import Counter
from itertools import chain, count

import numpy as np
from pydicom import Dataset

from couchside.dicom.elements import contours, items, raw, readable, text, uids
from couchside.errors import InputError
from couchside.geometry import Array
from couchside.structures import Structure

MAX_STRUCTURES = 1000
MAX_CONTOUR_POINTS = 500_000
_SPECK_MM2 = 0.05
_HARMLESS = {"of fewer than three points", "with no area"}


def rois_of(dataset: Dataset) -> list[Dataset]:
    rois = items(dataset, "StructureSetROISequence")
    drawn = {_number(item, "ReferencedROINumber") for item in items(dataset, "ROIContourSequence")}
    if (total := max(len(rois), len(drawn))) > MAX_STRUCTURES:
        raise InputError(f"the structure set has {total} ROIs; the limit is {MAX_STRUCTURES}")
    return rois


def frame_of(dataset: Dataset) -> str:
    """Return the frame of reference that most ROIs lie in, or an empty string if none is named."""
    counts = Counter(text(roi, "ReferencedFrameOfReferenceUID") for roi in rois_of(dataset))
    if named := [frame for frame, _ in counts.most_common() if frame]:
        return named[0]
    listed = uids(items(dataset, "ReferencedFrameOfReferenceSequence"), "FrameOfReferenceUID")
    if len(listed) > 1:
        raise InputError("the structure set names several frames of reference, and its ROIs name none")
    return next(iter(listed), "")


def read_structures(dataset: Dataset) -> list[Structure]:
    """Return every ROI, empty ones too. A contour that cannot be used is named in its notes."""
    with readable("the structure set"):
        listed, frame = rois_of(dataset), frame_of(dataset)
        rois = {_number(roi, "ROINumber"): roi for roi in listed}
        if len(rois) < len(listed):
            raise InputError("two ROIs of the structure set have the same number")
        types = {
            _number(item, "ReferencedROINumber"): text(item, "RTROIInterpretedType")
            for item in items(dataset, "RTROIObservationsSequence")
        }
        drawings: dict[str, list[Dataset]] = {number: [] for number in rois}
        for item in items(dataset, "ROIContourSequence"):
            drawings.setdefault(_number(item, "ReferencedROINumber"), []).append(item)
        structures: dict[str, Structure] = {}
        for number, drawn in drawings.items():
            roi = rois.get(number, Dataset())
            name = text(roi, "ROIName").replace("\\", "/") or f"ROI {number}".strip()
            spellings = chain([name], (f"{name[:56]} ({n})" for n in chain([number], count(2))))
            name = next(each for each in spellings if each not in structures)
            facts = types.get(number, ""), _colour(drawn), text(roi, "ROIDescription")
            if text(roi, "ReferencedFrameOfReferenceUID") in ("", frame):
                loops, points, notes, damaged = _contours(drawn)
            else:
                loops, points, notes, damaged = [], [], ("drawn in another frame of reference",), True
            structures[name] = Structure(name, loops, points, *facts, notes, damaged)
        return list(structures.values())


def _number(item: Dataset, keyword: str) -> str:
    """Return an ROI number in one spelling, so that `01` joins `1`."""
    written = text(item, keyword)
    return str(int(written)) if written.lstrip("+").isdecimal() else written


def _colour(drawings: list[Dataset]) -> tuple[int, ...]:
    for drawing in drawings:
        values = _numbers(raw(drawing, 0x3006002A))
        if values is not None:
            return tuple(int(value) for value in values[0].clip(0, 255))
    return Structure.colour


def _numbers(encoded: bytes) -> Array | None:
    """Return triples, or None if they are unreadable."""
    if encoded.count(b"\\") >= 3 * MAX_CONTOUR_POINTS:
        raise InputError(f"a contour is over the limit of {MAX_CONTOUR_POINTS:,} points")
    try:
        triples = np.array(encoded.rstrip(b"\\").split(b"\\"), float).reshape(-1, 3)
    except ValueError:
        return None
    return triples if np.abs(triples).max() < 1e9 else None


def _is_speck(loop: Array) -> bool:
    """Whether a loop spans next to no area. Unlike a signed area, a figure of eight does not cancel."""
    arms = loop[1:] - loop[0]
    for probe in (arms[:: max(len(arms) // 4, 1)], arms):  # a few points settle nearly every loop
        a, b = probe[:-1], probe[1:]
        squares = (a * a).sum(1) * (b * b).sum(1) - (a * b).sum(1) ** 2
        if np.sqrt(np.abs(squares)).sum() > 2 * _SPECK_MM2:
            return False
    return True


def _contours(drawings: list[Dataset]) -> tuple[list[Array], list[Array], tuple[str, ...], bool]:
    loops: list[Array] = []
    points: list[Array] = []
    skipped: Counter[str] = Counter()
    closed = 0
    for written, encoded in chain.from_iterable(map(contours, drawings)):
        geometry = written.upper()
        xyz = _numbers(encoded) if encoded else np.empty((0, 3))
        if xyz is None:
            skipped["with unreadable coordinates"] += 1
        elif geometry == b"POINT" and len(xyz):
            points.extend(xyz)
        elif len(xyz) < 3:
            skipped["of fewer than three points"] += 1
        elif geometry == b"OPEN_NONPLANAR":
            skipped["that lie in no plane"] += 1
        elif _is_speck(xyz):
            skipped["with no area"] += 1
        else:
            loops.append(xyz)
            closed += geometry == b"OPEN_PLANAR"
    notes = [f"contours {why} were left out: {n}" for why, n in skipped.items()]
    if closed:
        notes.append(f"open contours were read as closed: {closed}")
    return loops, points, tuple(notes), bool(skipped.keys() - _HARMLESS)
