"""Parse one DICOM object, and tell what it is and what it refers to."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.dataelem import RawDataElement
from pydicom.pixels.utils import get_expected_length

from couchside.errors import CouchsideError, InputError

CONTOUR_DATA = 0x30060050
MAX_SIDE_PIXELS = 2048
OUR_MODEL = "Couchside"
_UNDEFINED_LENGTH = 0xFFFFFFFF
_CBCT_MODELS = ("cone-beam", "cone beam", "patient verification", "- pva", "xvi")


class Kind(StrEnum):
    CT = "ct"
    STRUCTURES = "structures"
    TREATMENT_PLAN = "treatment_plan"
    REGISTRATION = "registration"
    OTHER = "other"


_KINDS = {
    uid.CTImageStorage: Kind.CT,
    uid.RTStructureSetStorage: Kind.STRUCTURES,
    uid.RTPlanStorage: Kind.TREATMENT_PLAN,
    uid.RTIonPlanStorage: Kind.TREATMENT_PLAN,
    uid.SpatialRegistrationStorage: Kind.REGISTRATION,
}


@dataclass(frozen=True)
class Identity:
    """Whom an object says that it belongs to. An absent value is an empty string."""

    patient_id: str
    issuer: str
    name: str
    birth_date: str

    def conflict(self, other: "Identity") -> str | None:
        """Name the first attribute that both give, and give differently."""
        pairs = {
            "patient ID": (self.patient_id, other.patient_id),
            "issuer of the patient ID": (self.issuer, other.issuer),
            "patient name": (_words(self.name), _words(other.name)),
            "birth date": (self.birth_date, other.birth_date),
        }
        return next((label for label, (a, b) in pairs.items() if a and b and a != b), None)


def _words(name: str) -> str:
    return " ".join(name.split("=")[0].replace("^", " ").replace(",", " ").casefold().split())


@dataclass(frozen=True)
class Header:
    """What intake needs to know of an object. It holds only values that JSON can carry."""

    kind: Kind
    sop_uid: str
    series_uid: str
    identity: Identity
    content: str
    """A digest that is the same for a resend, whatever its transfer syntax."""
    frame_uid: str = ""
    model: str = ""
    label: str = ""
    size: list[int] = field(default_factory=list)
    """A slice's columns and rows."""
    plane: list[float] = field(default_factory=list)
    """A slice's position (3), row and column directions (6) and spacing along them (2)."""
    refers_to: list[str] = field(default_factory=list)
    """A slice's plans, a structure set's series, a plan's structure sets, a registration's frames."""
    slice_uids: list[str] = field(default_factory=list)
    """The slices that a structure set lists."""
    has_volumes: bool = False
    marks_isocentre: bool = False

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Header":
        return replace(cls(**values), kind=Kind(values["kind"]), identity=Identity(**values["identity"]))

    @property
    def suggests_cbct(self) -> bool:
        """Whether a slice names a treatment plan, or a scanner model that is a cone beam."""
        return bool(self.refers_to) or any(hint in self.model.casefold() for hint in _CBCT_MODELS)


@contextmanager
def readable(what: str) -> Iterator[None]:
    """Turn a parser's failure into an `InputError`.

    pydicom parses lazily and raises nearly every built-in error. Its messages can quote patient
    data, so only their type is kept.
    """
    try:
        yield
    except (CouchsideError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:  # the disk's fault, not the object's
            raise
        raise InputError(f"{what} cannot be read ({type(error).__name__})") from error


def read_object(source: Path | BinaryIO) -> tuple[Dataset, Header]:
    """Parse a file, with or without a preamble, and check that it is whole."""
    with readable("the DICOM object"):
        dataset = pydicom.dcmread(source, force=True)
        if "TransferSyntaxUID" not in dataset.file_meta:
            implicit, _ = dataset.original_encoding
            dataset.file_meta.TransferSyntaxUID = (
                uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian
            )
        return dataset, _header(dataset)


def salvage_series_uid(source: BinaryIO) -> str | None:
    """Return the series of an object that `read_object` refused, if that much can be read."""
    with suppress(InputError), readable("the series UID"):
        dataset = pydicom.dcmread(source, force=True, specific_tags=["SeriesInstanceUID"])
        return text(dataset, "SeriesInstanceUID") or None
    return None


def text(dataset: Dataset, keyword: str) -> str:
    return str(dataset.get(keyword) or "").replace("\0", "").strip()


def items(dataset: Dataset, *path: str) -> list[Dataset]:
    """Return all items at the end of a path of nested sequences, any of which may be absent."""
    found = [dataset]
    for keyword in path:
        found = [item for parent in found for item in parent.get(keyword) or []]
    return found


def raw_contour_data(contour: Dataset) -> bytes:
    """Return the coordinates as they were encoded: pydicom would take ten times as long on them."""
    element = contour.get_item(CONTOUR_DATA, keep_deferred=True)
    return bytes(element.value or b"").strip(b" \0") if element is not None else b""


def _required(dataset: Dataset, keyword: str) -> Any:
    value = dataset.get(keyword)
    if value is None or value == "":
        raise InputError(f"the DICOM object has no {keyword}")
    return value


def _uids(found: list[Dataset], keyword: str = "ReferencedSOPInstanceUID") -> list[str]:
    return sorted({text(item, keyword) for item in found} - {""})


def _header(dataset: Dataset) -> Header:
    kind = _KINDS.get(_required(dataset, "SOPClassUID"), Kind.OTHER)
    if kind is Kind.CT and "LOCALIZER" in text(dataset, "ImageType"):
        kind = Kind.OTHER
    for element in dataset.values():
        if isinstance(element, RawDataElement) and element.length not in (
            _UNDEFINED_LENGTH,
            len(element.value or b""),
        ):
            raise InputError("the DICOM object is cut short")
    payload: list[bytes] = []
    values: dict[str, Any] = {
        "kind": kind,
        "sop_uid": str(_required(dataset, "SOPInstanceUID")),
        "series_uid": text(dataset, "SeriesInstanceUID"),
        "frame_uid": text(dataset, "FrameOfReferenceUID"),
        "model": text(dataset, "ManufacturerModelName"),
        "identity": Identity(
            *(text(dataset, k) for k in ("PatientID", "IssuerOfPatientID", "PatientName", "PatientBirthDate"))
        ),
    }
    if kind is Kind.CT:
        values |= _slice_values(dataset)
        rescale = [float(_required(dataset, k)) for k in ("RescaleSlope", "RescaleIntercept")]
        payload = [repr(rescale).encode(), dataset.PixelData]
    elif kind is Kind.STRUCTURES:
        values |= _structure_values(dataset)
        payload = [text(roi, "ROIName").encode() for roi in items(dataset, "StructureSetROISequence")]
        payload += map(raw_contour_data, items(dataset, "ROIContourSequence", "ContourSequence"))
    elif kind is Kind.TREATMENT_PLAN:
        values["refers_to"] = _uids(items(dataset, "ReferencedStructureSetSequence"))
        values["label"] = text(dataset, "RTPlanLabel")
    elif kind is Kind.REGISTRATION:
        values["refers_to"] = _uids([dataset, *items(dataset, "RegistrationSequence")], "FrameOfReferenceUID")
    digest = hashlib.sha256(repr(values).encode())
    for part in payload:
        digest.update(part)
    return Header(content=digest.hexdigest(), **values)


def _slice_values(dataset: Dataset) -> dict[str, Any]:
    for keyword in ("SeriesInstanceUID", "StudyInstanceUID", "FrameOfReferenceUID", "PixelData"):
        _required(dataset, keyword)
    size = [int(_required(dataset, "Columns")), int(_required(dataset, "Rows"))]
    if not 2 <= min(size) <= max(size) <= MAX_SIDE_PIXELS:
        raise InputError(f"a slice has {size[0]} x {size[1]} pixels; a side may have 2 to {MAX_SIDE_PIXELS}")
    compressed = dataset.file_meta.TransferSyntaxUID.is_compressed
    if not compressed and len(dataset.PixelData) < get_expected_length(dataset):
        raise InputError("a slice has too few pixels for its size")
    position, directions, spacing = (
        np.array(_required(dataset, keyword), float).reshape(shape)
        for keyword, shape in (
            ("ImagePositionPatient", 3),
            ("ImageOrientationPatient", (2, 3)),
            ("PixelSpacing", 2),
        )
    )
    plane = np.r_[position, directions.ravel(), spacing[::-1]]
    if not (
        np.isfinite(plane).all()
        and spacing.min() > 0
        and np.allclose(directions @ directions.T, np.eye(2), atol=1e-2)
    ):
        raise InputError("a slice has an impossible position, orientation or pixel spacing")
    plans = [
        item
        for item in items(dataset, "ReferencedInstanceSequence")
        if _KINDS.get(item.get("ReferencedSOPClassUID", "")) is Kind.TREATMENT_PLAN
    ]
    return {"size": size, "plane": plane.tolist(), "refers_to": _uids(plans)}


def _structure_values(dataset: Dataset) -> dict[str, Any]:
    frames = items(dataset, "ReferencedFrameOfReferenceSequence")
    series = [s for f in frames for s in items(f, "RTReferencedStudySequence", "RTReferencedSeriesSequence")]
    rois = items(dataset, "StructureSetROISequence")
    frame_uids = _uids(rois, "ReferencedFrameOfReferenceUID") or _uids(frames, "FrameOfReferenceUID")
    if len(frame_uids) > 1:
        raise InputError("the structure set's ROIs lie in several frames of reference")
    contours = items(dataset, "ROIContourSequence", "ContourSequence")
    types = {text(roi, "RTROIInterpretedType") for roi in items(dataset, "RTROIObservationsSequence")}
    return {
        "label": text(dataset, "StructureSetLabel"),
        "frame_uid": next(iter(frame_uids), ""),
        "refers_to": _uids(series, "SeriesInstanceUID"),
        "slice_uids": _uids([image for s in series for image in items(s, "ContourImageSequence")]),
        "has_volumes": any(raw_contour_data(contour).count(b"\\") >= 8 for contour in contours),
        "marks_isocentre": "ACQ_ISOCENTER" in types,
    }
