"""Read an RTSTRUCT into structures."""

from collections import Counter

import numpy as np
from pydicom import Dataset

from couchside.dicom.objects import items, raw_contour_data, readable, text
from couchside.errors import InputError
from couchside.geometry import Array
from couchside.structures import Structure

MAX_STRUCTURES = 1000
_SPECKS = "of fewer than three points"


def read_structures(dataset: Dataset) -> list[Structure]:
    """Return every ROI, empty ones too. A contour that cannot be used is named in its notes."""
    with readable("the structure set"):
        rois = items(dataset, "StructureSetROISequence")
        if len(rois) > MAX_STRUCTURES:
            raise InputError(f"the structure set has {len(rois)} ROIs; the limit is {MAX_STRUCTURES}")
        if len({roi.ROINumber for roi in rois}) < len(rois):
            raise InputError("two ROIs of the structure set have the same number")
        types = {
            item.get("ReferencedROINumber"): text(item, "RTROIInterpretedType")
            for item in items(dataset, "RTROIObservationsSequence")
        }
        drawings: dict[int, list[Dataset]] = {}
        for item in items(dataset, "ROIContourSequence"):
            drawings.setdefault(item.ReferencedROINumber, []).append(item)
        names = [text(roi, "ROIName") or f"ROI {roi.ROINumber}" for roi in rois]
        return [
            _structure(
                name if names.index(name) == i else f"{name[:56]} ({roi.ROINumber})",
                types.get(roi.ROINumber, ""),
                text(roi, "ROIDescription"),
                drawings.get(roi.ROINumber, []),
            )
            for i, (roi, name) in enumerate(zip(rois, names, strict=True))
        ]


def _structure(name: str, roi_type: str, description: str, drawings: list[Dataset]) -> Structure:
    loops: list[Array] = []
    points: list[Array] = []
    skipped: Counter[str] = Counter()
    for contour in (c for drawing in drawings for c in items(drawing, "ContourSequence")):
        try:
            xyz = np.array(raw_contour_data(contour).split(b"\\"), float).reshape(-1, 3)
        except ValueError:
            xyz = np.full((1, 3), np.nan)
        geometry = text(contour, "ContourGeometricType")
        if not np.isfinite(xyz).all():
            skipped["with unreadable coordinates"] += 1
        elif geometry == "POINT":
            points.extend(xyz)
        elif geometry == "OPEN_NONPLANAR":
            skipped["that lie in no plane"] += 1
        elif len(xyz) < 3:
            skipped[_SPECKS] += 1
        else:
            loops.append(xyz)
    colours = [np.ravel(drawing.get("ROIDisplayColor", [])) for drawing in drawings]
    colour = next((tuple(map(int, c.clip(0, 255))) for c in colours if len(c) == 3), Structure.colour)
    notes = tuple(f"contours {why} were left out: {count}" for why, count in skipped.items())
    return Structure(
        name, loops, points, roi_type, colour, description, notes, bool(skipped.keys() - {_SPECKS})
    )
