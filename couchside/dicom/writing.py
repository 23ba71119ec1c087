"""What all the objects that we write have in common."""

import io
import uuid
from importlib.metadata import version
from typing import Any

from pydicom import Dataset, FileMetaDataset, charset, uid

from couchside.dicom.elements import readable, text
from couchside.dicom.objects import OUR_MODEL

_ALWAYS_COPIED = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "StudyInstanceUID", "StudyDate"),
    *("StudyTime", "StudyID", "AccessionNumber", "ReferringPhysicianName", "FrameOfReferenceUID"),
    "PositionReferenceIndicator",
)
_COPIED_IF_PRESENT = ("IssuerOfPatientID", "StudyDescription")


def item(**values: Any) -> Dataset:
    dataset = Dataset()
    for keyword, value in values.items():
        setattr(dataset, keyword, value)
    return dataset


def derived_uid(source: str, purpose: str) -> str:
    """Return a UID that is the same each time for this source and purpose (PS3.5 B.2)."""
    return f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, f'{source} {purpose}').int}"


def new_object(tags: Dataset, words: str, **values: Any) -> Dataset:
    """Return an object in the patient, study and frame of a scan. `words` is all other text in it."""
    with readable("the scan's patient or study"):
        dataset = item(
            SeriesNumber=1,
            InstanceNumber=1,
            Manufacturer=OUR_MODEL,
            ManufacturerModelName=OUR_MODEL,
            SoftwareVersions=version("couchside"),
            **{keyword: text(tags, keyword) for keyword in _ALWAYS_COPIED},
            **{keyword: text(tags, keyword) for keyword in _COPIED_IF_PRESENT if keyword in tags},
        )
        words += "".join(str(element.value) for element in dataset)
        if character_set := _character_set(tags, words):
            dataset.SpecificCharacterSet = character_set
    dataset.update(item(**values))
    return dataset


def encode(dataset: Dataset) -> bytes:
    """Return a whole DICOM file in implicit VR, the only syntax that holds any contour's length."""
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    buffer = io.BytesIO()
    with readable("a value that the result takes from the scan or the plan"):
        dataset.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()


def _character_set(tags: Dataset, words: str) -> Any:
    """Return the scan's character set if it can spell the words, and otherwise UTF-8."""
    own = tags.get("SpecificCharacterSet")
    codecs = charset.convert_encodings(own) if own else ["ascii"]
    if all(any(letter.encode(codec, "ignore") for codec in codecs) for letter in set(words)):
        return own
    return "ISO_IR 192"
