"""Read and recombine the structure sets that we wrote. Knowing their encoding makes that quick."""

import io
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pydicom
from pydicom import Dataset

from couchside.dicom.elements import contours, text
from couchside.dicom.write_structures import new_structure_set, set_contours
from couchside.dicom.writing import encode, item
from couchside.errors import InputError
from couchside.geometry import Array

_CONTOUR_SEQUENCE = 0x30060040
_MAX_TEXT_BYTES = 1000


class Drawing(NamedTuple):
    name: str
    colour: list[int]
    loops: list[int]
    """How many of `xyz` each loop has. The single points follow."""
    xyz: Array


class Pick(NamedTuple):
    name: str
    source: str
    description: str | None
    """None keeps the source's."""


def _read(rtstruct: bytes) -> Dataset:
    return pydicom.dcmread(io.BytesIO(rtstruct))


def _rois(dataset: Dataset) -> dict[str, tuple[Dataset, Dataset, Dataset]]:
    sequences = dataset.StructureSetROISequence, dataset.ROIContourSequence, dataset.RTROIObservationsSequence
    rois = {text(parts[0], "ROIName"): parts for parts in zip(*sequences, strict=True)}
    if len(rois) < len(sequences[0]):
        raise InputError("two structures of the result have the same name, so they cannot be told apart")
    return rois


def _encoded_contours(drawing: Dataset) -> bytes:
    element = drawing.get_item(_CONTOUR_SEQUENCE, keep_deferred=True)
    return element.value or b"" if element else b""


def roi_names(rtstruct: bytes) -> list[str]:
    return [text(roi, "ROIName") for roi in _read(rtstruct).StructureSetROISequence]


def drawings(rtstruct: bytes) -> Iterator[Drawing]:
    for name, (_, drawing, _) in _rois(_read(rtstruct)).items():
        found = contours(drawing)
        loops = [numbers.count(b"\\") // 3 + 1 for geometry, numbers in found if geometry != b"POINT"]
        xyz = np.fromstring(b"\\".join(numbers for _, numbers in found), sep="\\")
        yield Drawing(name, list(map(int, drawing.ROIDisplayColor)), loops, xyz.reshape(-1, 3))


def _short_text(words: str) -> str:
    """Return what a value of type ST can hold, in any character set."""
    data = " ".join("".join(c if c.isprintable() else " " for c in words).split()).encode()
    return (
        data.decode()
        if len(data) <= _MAX_TEXT_BYTES
        else f"{data[:_MAX_TEXT_BYTES].decode(errors='ignore')}..."
    )


def combine(sets: Mapping[str, bytes], picks: Sequence[Pick], label: str, description: str) -> bytes:
    """Return a new, unapproved set with each pick's contours byte for byte. All sets must be of one scan."""
    datasets = {source: _read(data) for source, data in sets.items()}
    sources = {source: _rois(dataset) for source, dataset in datasets.items()}
    rois, drawn, observations = [], [], []
    for number, pick in enumerate(picks, 1):
        roi, drawing, observation = sources[pick.source][pick.name.strip()]
        rois.append(
            item(
                ROINumber=number,
                ReferencedFrameOfReferenceUID=roi.ReferencedFrameOfReferenceUID,
                ROIName=pick.name,
                ROIDescription=_short_text(pick.description or text(roi, "ROIDescription")),
                ROIGenerationAlgorithm=roi.ROIGenerationAlgorithm,
            )
        )
        drawn.append(item(ReferencedROINumber=number, ROIDisplayColor=list(drawing.ROIDisplayColor)))
        if encoded := _encoded_contours(drawing):
            set_contours(drawn[-1], [encoded])
        observation.ObservationNumber = observation.ReferencedROINumber = number
        observations.append(observation)
    first, description = next(iter(datasets.values())), _short_text(description)
    return encode(
        new_structure_set(
            first,
            description + "".join(roi.ROIName + roi.ROIDescription for roi in rois),
            label,
            description,
            ReferencedFrameOfReferenceSequence=first.ReferencedFrameOfReferenceSequence,
            StructureSetROISequence=rois,
            ROIContourSequence=drawn,
            RTROIObservationsSequence=observations,
        )
    )
