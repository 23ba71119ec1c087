"""Parse one DICOM object, and tell what it is and what it refers to."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Any, BinaryIO

import xxhash
from pydicom import Dataset, uid

from couchside.dicom.elements import contours, items, pixel_data, raw, readable, required, text, uids
from couchside.dicom.frames import describe_slices, rescales
from couchside.dicom.framing import parse
from couchside.dicom.read_structures import frame_of, rois_of

OUR_MODEL = "Couchside"
_CBCT_MODELS = ("cone-beam", "cone beam", "patient verification", "- pva", "xvi")
_SCAN_TIMES = (0x00080021, 0x00080022, 0x00080023, 0x0008002A, 0x00080031, 0x00080032, 0x00080033)


class Kind(StrEnum):
    CT = "ct"
    STRUCTURES = "structures"
    TREATMENT_PLAN = "treatment_plan"
    REGISTRATION = "registration"
    OTHER = "other"


_KINDS: dict[str, Kind] = {
    uid.CTImageStorage: Kind.CT,
    uid.EnhancedCTImageStorage: Kind.CT,
    uid.LegacyConvertedEnhancedCTImageStorage: Kind.CT,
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
    """A digest of all that we use. A resend keeps it, unless its pixels are compressed another way."""
    sop_class: str = ""
    study_uid: str = ""
    frame_uid: str = ""
    model: str = ""
    label: str = ""
    ours: bool = False
    """Whether Couchside wrote it."""
    frames: int = 1
    """How many slices a CT object holds."""
    size: list[int] = field(default_factory=list)
    """A slice's columns and rows."""
    axes: list[float] = field(default_factory=list)
    """A slice's row and column directions (6), and its spacing along them (2)."""
    slices: list[list[float]] = field(default_factory=list)
    """Each slice's position (3), thickness and instance number. The last two are 0 if unknown."""
    refers_to: list[str] = field(default_factory=list)
    """A slice's plans, a structure set's series, a plan's structure sets, a registration's frames."""
    series_uids: list[str] = field(default_factory=list)
    """The series that a registration names."""
    slice_uids: list[str] = field(default_factory=list)
    """The slices that a structure set lists."""
    has_volumes: bool = False
    marks_isocentre: bool = False
    verification: bool = False
    """Whether a treatment plan is for a measurement on a phantom."""

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Header":
        return replace(cls(**values), kind=Kind(values["kind"]), identity=Identity(**values["identity"]))

    @property
    def plane(self) -> list[float]:
        """The position of a CT object's first slice (3), and then its `axes`."""
        return self.slices[0][:3] + self.axes

    @property
    def suggests_cbct(self) -> bool:
        """Whether a slice names a treatment plan, or a scanner model that is a cone beam."""
        return bool(self.refers_to) or any(hint in self.model.casefold() for hint in _CBCT_MODELS)


def read_object(source: Path | BinaryIO) -> tuple[Dataset, Header]:
    """Parse a file, with or without a preamble, and check that it is whole. No pixel is decoded."""
    if isinstance(source, Path):
        with source.open("rb") as file:
            return read_object(file)
    with readable("the DICOM object"):
        dataset, _ = parse(source)
        return dataset, describe(dataset)


def describe(dataset: Dataset) -> Header:
    sop_class = required(dataset, "SOPClassUID")
    kind = _KINDS.get(sop_class, Kind.OTHER)
    if kind is Kind.CT and "LOCALIZER" in text(dataset, "ImageType"):
        kind = Kind.OTHER
    model = text(dataset, "ManufacturerModelName")
    values: dict[str, Any] = {
        "kind": kind,
        "sop_class": sop_class,
        "sop_uid": required(dataset, "SOPInstanceUID"),
        "series_uid": text(dataset, "SeriesInstanceUID"),
        "study_uid": text(dataset, "StudyInstanceUID"),
        "frame_uid": text(dataset, "FrameOfReferenceUID"),
        "model": model,
        "ours": kind is not Kind.CT and model.startswith(OUR_MODEL),
        "identity": Identity(
            *(text(dataset, k) for k in ("PatientID", "IssuerOfPatientID", "PatientName", "PatientBirthDate"))
        ),
    }
    more, payload = _DESCRIBERS[kind](dataset) if kind in _DESCRIBERS else ({}, [])
    values |= more
    digest = xxhash.xxh3_128(repr(values).encode())
    for part in payload:
        digest.update(b"%d:" % len(part))
        digest.update(part)
    return Header(content=digest.hexdigest(), **values)


def scan_time(tags: Dataset) -> str:
    """Return as much of YYYYMMDDHHMM as the scan tells. The study's date can be days too early."""
    stamps = [text(tags, "AcquisitionDateTime")] + [
        day.replace(".", "")[:8] + text(tags, f"{source}Time").replace(":", "")
        for source in ("Acquisition", "Series", "Content")
        if (day := text(tags, f"{source}Date"))
    ]
    found = [stamp[:length] for length in (12, 8) for stamp in stamps if len(stamp) >= length]
    return next((stamp for stamp in found if stamp.isascii() and stamp.isdigit()), "")


_Description = tuple[dict[str, Any], list[Any]]
"""The header's fields for one kind of object, and all else that we use of it."""


def _texts(found: Iterable[Dataset], *keywords: str) -> bytes:
    return repr([[text(item, keyword) for keyword in keywords] for item in found]).encode()


def _describe_ct(dataset: Dataset) -> _Description:
    plans = [
        item
        for item in items(dataset, "ReferencedInstanceSequence")
        if _KINDS.get(text(item, "ReferencedSOPClassUID")) is Kind.TREATMENT_PLAN
    ]
    return describe_slices(dataset) | {"refers_to": uids(plans)}, [
        repr(rescales(dataset)).encode(),
        _texts([dataset], "BitsAllocated", "BitsStored", "PixelRepresentation"),
        *(raw(dataset, tag) for tag in _SCAN_TIMES),
        pixel_data(dataset),
    ]


def _describe_structures(dataset: Dataset) -> _Description:
    rois, frame_uid = rois_of(dataset), frame_of(dataset)
    frames = items(dataset, "ReferencedFrameOfReferenceSequence")
    frames = [frame for frame in frames if text(frame, "FrameOfReferenceUID") == frame_uid] or frames
    series = [s for f in frames for s in items(f, "RTReferencedStudySequence", "RTReferencedSeriesSequence")]
    observations = items(dataset, "RTROIObservationsSequence")
    payload = [
        _texts(rois, "ROINumber", "ROIName", "ROIDescription", "ReferencedFrameOfReferenceUID"),
        _texts(observations, "ReferencedROINumber", "RTROIInterpretedType"),
    ]
    has_volumes = False
    for drawing in items(dataset, "ROIContourSequence"):
        payload.append(_texts([drawing], "ReferencedROINumber", "ROIDisplayColor"))
        for geometry, numbers in contours(drawing):
            payload += [geometry, numbers]
            if not has_volumes and geometry not in (b"POINT", b"OPEN_NONPLANAR"):
                has_volumes = numbers.count(b"\\") >= 8
    return {
        "label": text(dataset, "StructureSetLabel"),
        "frame_uid": frame_uid,
        "refers_to": uids(series, "SeriesInstanceUID"),
        "slice_uids": uids(image for s in series for image in items(s, "ContourImageSequence")),
        "has_volumes": has_volumes,
        "marks_isocentre": any(text(o, "RTROIInterpretedType") == "ACQ_ISOCENTER" for o in observations),
    }, payload


def _describe_plan(dataset: Dataset) -> _Description:
    return {
        "label": text(dataset, "RTPlanLabel"),
        "refers_to": uids(items(dataset, "ReferencedStructureSetSequence")),
        "verification": text(dataset, "PlanIntent").upper() == "VERIFICATION",
    }, []


def _describe_registration(dataset: Dataset) -> _Description:
    entries = items(dataset, "RegistrationSequence")
    studies = [dataset, *items(dataset, "StudiesContainingOtherReferencedInstancesSequence")]
    series = [each for study in studies for each in items(study, "ReferencedSeriesSequence")]
    payload = [_texts([dataset], "ContentDate", "ContentTime")]
    for entry in entries:
        matrices = items(entry, "MatrixRegistrationSequence", "MatrixSequence")
        payload += [
            _texts([entry], "FrameOfReferenceUID"),
            _texts(items(entry, "ReferencedImageSequence"), "ReferencedSOPInstanceUID"),
            _texts(matrices, "FrameOfReferenceTransformationMatrix"),
        ]
    return {
        "label": text(dataset, "ContentLabel"),
        "refers_to": uids([dataset, *entries], "FrameOfReferenceUID"),
        "series_uids": uids(series, "SeriesInstanceUID"),
    }, payload


_DESCRIBERS = {
    Kind.CT: _describe_ct,
    Kind.STRUCTURES: _describe_structures,
    Kind.TREATMENT_PLAN: _describe_plan,
    Kind.REGISTRATION: _describe_registration,
}
