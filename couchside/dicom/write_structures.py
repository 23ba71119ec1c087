"""Write structures as an RTSTRUCT on a scan's own planes."""

import struct
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

import numpy as np
from pydicom import Dataset, charset, uid
from pydicom.dataelem import RawDataElement
from pydicom.tag import ItemTag, Tag

from couchside.dicom.elements import CONTOUR_TYPE
from couchside.dicom.framing import CONTOUR_DATA
from couchside.dicom.series import Series
from couchside.dicom.writing import encode, item, new_object
from couchside.geometry import Array
from couchside.planes import nearest_slice, slice_at
from couchside.structures import Structure

CONTOUR_IMAGES = 0x30060016
_STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"  # what planning systems expect here, though it is retired


def new_structure_set(source: Dataset, words: str, label: str, description: str, **sequences: Any) -> Dataset:
    """Return a new, unapproved set for the source's patient. Its character set can spell `words`."""
    now = datetime.now()
    return new_object(
        source,
        words,
        SOPClassUID=uid.RTStructureSetStorage,
        SOPInstanceUID=uid.generate_uid(None),
        SeriesInstanceUID=uid.generate_uid(None),
        Modality="RTSTRUCT",
        SeriesDescription=label,
        OperatorsName="",
        StructureSetLabel=label,
        StructureSetDescription=description,
        StructureSetDate=f"{now:%Y%m%d}",
        StructureSetTime=f"{now:%H%M%S}",
        ApprovalStatus="UNAPPROVED",
        **sequences,
    )


def write_structures(structures: Sequence[Structure], scan: Series, label: str, description: str) -> bytes:
    """Return a new, unapproved RTSTRUCT file. Each loop must lie on a plane of the scan."""
    first = scan.headers[0]
    images = [
        item(ReferencedSOPClassUID=header.sop_class, ReferencedSOPInstanceUID=header.sop_uid)
        for header in {header.sop_uid: header for header in scan.headers}.values()
    ]
    study = item(
        ReferencedSOPClassUID=_STUDY_CLASS,
        ReferencedSOPInstanceUID=first.study_uid,
        RTReferencedSeriesSequence=[item(SeriesInstanceUID=first.series_uid, ContourImageSequence=images)],
    )
    numbered = list(enumerate(structures, 1))
    dataset = new_structure_set(
        scan.tags,
        description + "".join(s.name + s.description for s in structures),
        label,
        description[:1000],
        ReferencedFrameOfReferenceSequence=[
            item(FrameOfReferenceUID=first.frame_uid, RTReferencedStudySequence=[study])
        ],
        StructureSetROISequence=[
            item(
                ROINumber=number,
                ReferencedFrameOfReferenceUID=first.frame_uid,
                ROIName=structure.name,
                ROIDescription=structure.description[:1000],
                ROIGenerationAlgorithm="AUTOMATIC",
            )
            for number, structure in numbered
        ],
        ROIContourSequence=[_drawing(number, structure, scan) for number, structure in numbered],
        RTROIObservationsSequence=[
            item(
                ObservationNumber=number,
                ReferencedROINumber=number,
                RTROIInterpretedType=structure.roi_type.encode("ascii", "ignore").decode(),
                ROIInterpreter="",
            )
            for number, structure in numbered
        ],
    )
    return encode(dataset)


def _drawing(number: int, structure: Structure, scan: Series) -> Dataset:
    drawing = item(ReferencedROINumber=number, ROIDisplayColor=list(structure.colour))
    contours = [(loop, b"CLOSED_PLANAR") for loop in structure.loops]
    contours += [(point[None], b"POINT") for point in structure.points]
    if contours:
        grid = scan.volume.grid
        at = slice_at(grid, grid.to_index([points[0] for points, _ in contours])[:, 2])
        planes = nearest_slice(at).clip(0, len(scan.headers) - 1).tolist()
        pairs = zip(contours, planes, strict=True)
        set_contours(drawing, (contour_item(*contour, _image(scan, plane)) for contour, plane in pairs))
    return drawing


def set_contours(drawing: Dataset, contour_items: Iterable[bytes]) -> None:
    tag, data = Tag("ContourSequence"), b"".join(contour_items)
    # Given a VR, or no original encoding, pydicom would parse every item only to write it again.
    drawing[tag] = RawDataElement(tag, None, len(data), data, 0, True, True)
    drawing.set_original_encoding(True, True, charset.default_encoding)


def _element(tag: int, value: bytes, padding: bytes = b" ") -> bytes:
    """Encode an element or an item in implicit VR little endian (PS3.5 7.1.3 and 7.5)."""
    value += padding * (len(value) % 2)
    return struct.pack("<HHI", tag >> 16, tag & 0xFFFF, len(value)) + value


def _image(scan: Series, plane: int) -> bytes:
    header = scan.headers[plane]
    image = _element(0x00081150, header.sop_class.encode(), b"\0")
    image += _element(0x00081155, header.sop_uid.encode(), b"\0")
    if header.sop_class != uid.CTImageStorage:
        image += _element(0x00081160, b"%d" % (scan.frames[plane] + 1))  # ReferencedFrameNumber
    return _element(ItemTag, image)


def contour_item(points: Array, geometry: bytes, images: bytes) -> bytes:
    """Return one item of a contour sequence. pydicom takes seconds over a plan's thousands."""
    numbers = (b"%.3f\\" * points.size) % tuple(np.ravel(points).tolist())  # never over 16 characters each
    parts = (
        _element(CONTOUR_IMAGES, images),
        _element(CONTOUR_TYPE, geometry),
        _element(0x30060046, b"%d" % len(points)),  # NumberOfContourPoints
        _element(CONTOUR_DATA, numbers[:-1]),
    )
    return _element(ItemTag, b"".join(parts))
