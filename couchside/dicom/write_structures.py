"""Write structures as an RTSTRUCT on a scan's own planes."""

import io
import struct
from collections.abc import Sequence
from datetime import datetime
from importlib.metadata import version
from typing import Any

import numpy as np
from pydicom import Dataset, FileMetaDataset, charset, uid
from pydicom.dataelem import RawDataElement
from pydicom.tag import ItemTag, Tag

from couchside.dicom.objects import CONTOUR_DATA, OUR_MODEL, text
from couchside.dicom.series import Series
from couchside.geometry import Array
from couchside.structures import Structure

_STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"  # what planning systems expect here, though it is retired
_ALWAYS_COPIED = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "StudyInstanceUID", "StudyDate"),
    *("StudyTime", "StudyID", "AccessionNumber", "ReferringPhysicianName", "FrameOfReferenceUID"),
    "PositionReferenceIndicator",
)
_COPIED_IF_PRESENT = ("IssuerOfPatientID", "StudyDescription")


def _item(**values: Any) -> Dataset:
    item = Dataset()
    for keyword, value in values.items():
        setattr(item, keyword, value)
    return item


def scan_time(tags: Dataset) -> str:
    """Return as much of YYYYMMDDHHMM as the scan tells. The study's date can be days too early."""
    for source in ("Acquisition", "Series", "Content"):
        if day := text(tags, f"{source}Date"):
            return day[:8] + text(tags, f"{source}Time").replace(":", "")[:4]
    return ""


def write_structures(structures: Sequence[Structure], scan: Series, label: str, description: str) -> bytes:
    """Return a new, unapproved RTSTRUCT file. Each loop must lie on a plane of the scan."""
    tags, now = scan.tags, datetime.now()
    dataset = _item(
        SOPClassUID=uid.RTStructureSetStorage,
        SOPInstanceUID=uid.generate_uid(None),
        SeriesInstanceUID=uid.generate_uid(None),
        Modality="RTSTRUCT",
        SeriesNumber=1,
        InstanceNumber=1,
        SeriesDescription=label,
        OperatorsName="",
        Manufacturer=OUR_MODEL,
        ManufacturerModelName=OUR_MODEL,
        SoftwareVersions=version("couchside"),
        StructureSetLabel=label,
        StructureSetDescription=description[:1000],
        StructureSetDate=f"{now:%Y%m%d}",
        StructureSetTime=f"{now:%H%M%S}",
        ApprovalStatus="UNAPPROVED",
        **{keyword: tags.get(keyword, "") for keyword in _ALWAYS_COPIED},
        **{keyword: tags.get(keyword) for keyword in _COPIED_IF_PRESENT if keyword in tags},
    )
    words = description + "".join(s.name + s.description for s in structures)
    words += "".join(str(element.value) for element in dataset)
    if character_set := _character_set(tags, words):
        dataset.SpecificCharacterSet = character_set
        dataset.PatientName = str(dataset.PatientName)  # a name remembers its old bytes
        dataset.ReferringPhysicianName = str(dataset.ReferringPhysicianName)

    images = [
        _item(ReferencedSOPClassUID=uid.CTImageStorage, ReferencedSOPInstanceUID=header.sop_uid)
        for header in scan.headers
    ]
    series = _item(SeriesInstanceUID=tags.SeriesInstanceUID, ContourImageSequence=images)
    study = _item(
        ReferencedSOPClassUID=_STUDY_CLASS,
        ReferencedSOPInstanceUID=tags.StudyInstanceUID,
        RTReferencedSeriesSequence=[series],
    )
    dataset.ReferencedFrameOfReferenceSequence = [
        _item(FrameOfReferenceUID=tags.FrameOfReferenceUID, RTReferencedStudySequence=[study])
    ]
    (dataset.StructureSetROISequence, dataset.ROIContourSequence, dataset.RTROIObservationsSequence) = (
        [],
        [],
        [],
    )
    for number, structure in enumerate(structures, 1):
        dataset.StructureSetROISequence.append(
            _item(
                ROINumber=number,
                ReferencedFrameOfReferenceUID=tags.FrameOfReferenceUID,
                ROIName=structure.name,
                ROIDescription=structure.description[:1000],
                ROIGenerationAlgorithm="AUTOMATIC",
            )
        )
        drawing = _item(ReferencedROINumber=number, ROIDisplayColor=list(structure.colour))
        contours = [_contour(loop, b"CLOSED_PLANAR", scan) for loop in structure.loops]
        contours += [_contour(point[None], b"POINT", scan) for point in structure.points]
        if data := b"".join(contours):
            tag = Tag("ContourSequence")
            drawing[tag] = RawDataElement(tag, "SQ", len(data), data, 0, True, True)
            drawing.set_original_encoding(True, True, charset.default_encoding)  # or pydicom parses it
        dataset.ROIContourSequence.append(drawing)
        dataset.RTROIObservationsSequence.append(
            _item(
                ObservationNumber=number,
                ReferencedROINumber=number,
                RTROIInterpretedType=structure.roi_type,
                ROIInterpreter="",
            )
        )
    return encode(dataset)


def encode(dataset: Dataset) -> bytes:
    """Return a whole DICOM file in implicit VR, the only syntax that holds any contour's length."""
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    buffer = io.BytesIO()
    dataset.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()


def _character_set(tags: Dataset, words: str) -> Any:
    """Return the scan's character set if it can spell the words, and otherwise UTF-8."""
    own = tags.get("SpecificCharacterSet")
    codecs = charset.convert_encodings(own) if own else ["ascii"]
    if all(any(letter.encode(codec, "ignore") for codec in codecs) for letter in set(words)):
        return own
    return "ISO_IR 192"


def _element(tag: int, value: bytes, padding: bytes = b" ") -> bytes:
    """Encode an element or an item in implicit VR little endian (PS3.5 7.1.3 and 7.5)."""
    value += padding * (len(value) % 2)
    return struct.pack("<HHI", tag >> 16, tag & 0xFFFF, len(value)) + value


def _contour(points: Array, geometry: bytes, scan: Series) -> bytes:
    """Return one item of a contour sequence. pydicom takes seconds over a plan's thousands."""
    plane = int(np.clip(np.rint(scan.volume.grid.to_index(points[0])[2]), 0, len(scan.headers) - 1))
    image = _element(0x00081150, uid.CTImageStorage.encode(), b"\0")
    image += _element(0x00081155, scan.headers[plane].sop_uid.encode(), b"\0")
    numbers = (b"%.3f\\" * points.size) % tuple(points.ravel().tolist())  # never over 16 characters each
    parts = (
        _element(0x30060016, _element(ItemTag, image)),  # ContourImageSequence
        _element(0x30060042, geometry),  # ContourGeometricType
        _element(0x30060046, b"%d" % len(points)),  # NumberOfContourPoints
        _element(CONTOUR_DATA, numbers[:-1]),
    )
    return _element(ItemTag, b"".join(parts))
