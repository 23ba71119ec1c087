"""Read values out of a dataset, quickly and with errors that name no patient."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache

from pydicom import Dataset
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import RawDataElement
from pydicom.multival import MultiValue
from pydicom.tag import BaseTag
from pydicom.uid import UID
from pydicom.valuerep import STR_VR

from couchside.dicom.framing import CONTOUR_DATA, PIXEL_DATA, split_items, tag_of
from couchside.errors import CouchsideError, InputError

CONTOUR_TYPE = 0x30060042
_vr_of = cache(dictionary_VR)
_ESCAPE = 0x1B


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


def text(dataset: Dataset, keyword: str) -> str:
    """Return a value as DICOM writes it in text, with a backslash between its parts."""
    element = dataset.get_item(tag_of(keyword), keep_deferred=True)
    if element is None:
        return ""
    if isinstance(element, RawDataElement) and (data := element.value) and len(data) < 256:
        vr = element.VR or _vr_of(keyword)
        # ASCII without an escape reads the same in every character set, and pydicom takes 20 times as long.
        if vr in STR_VR and data.isascii() and _ESCAPE not in data:
            return data.replace(b"\0", b"").decode().strip()
        if vr == "US" and len(data) == 2:
            return str(int.from_bytes(data, "little" if element.is_little_endian else "big"))
    value = dataset[element.tag].value
    parts = value if isinstance(value, MultiValue) else ["" if value is None else value]
    return "\\".join(map(str, parts)).replace("\0", "").strip()


def required(dataset: Dataset, keyword: str) -> str:
    if not (value := text(dataset, keyword)):
        raise InputError(f"the DICOM object has no {keyword}")
    return value


def items(dataset: Dataset, *path: str) -> list[Dataset]:
    """Return all items at the end of a path of nested sequences, any of which may be absent."""
    found = [dataset]
    for keyword in path:
        tag = tag_of(keyword)
        found = [item for parent in found if tag in parent for item in parent[tag].value or []]
    return found


def uids(found: Iterable[Dataset], keyword: str = "ReferencedSOPInstanceUID") -> list[str]:
    return sorted({text(item, keyword) for item in found} - {""})


def raw(dataset: Dataset, tag: int) -> bytes:
    """Return ASCII values as they were encoded: pydicom would take ten times as long on contours."""
    element = dataset.get_item(tag_of(tag), keep_deferred=True)
    if element is None:
        return b""
    value = element.value or b""
    if not isinstance(element, RawDataElement) and not isinstance(value, bytes):
        value = text(dataset, element.keyword).encode()
    return bytes(value).strip(b" \0")


def contours(drawing: Dataset) -> list[tuple[bytes, bytes]]:
    """Return the geometric type and the coordinates of each of an ROI's contours, as `raw` does."""
    sequence = drawing.get_item(tag_of("ContourSequence"), keep_deferred=True)
    if not isinstance(sequence, RawDataElement):
        return [
            (raw(each, CONTOUR_TYPE), raw(each, CONTOUR_DATA)) for each in items(drawing, "ContourSequence")
        ]

    def value(item: dict[BaseTag, RawDataElement], tag: int) -> bytes:
        return (element.value or b"").strip(b" \0") if (element := item.get(tag_of(tag))) else b""

    return [(value(each, CONTOUR_TYPE), value(each, CONTOUR_DATA)) for each in split_items(sequence)]


def pixel_data(dataset: Dataset) -> memoryview:
    element = dataset.get_item(tag_of(PIXEL_DATA), keep_deferred=True)
    if element is None or not element.value:
        raise InputError("the DICOM object has no PixelData")
    return memoryview(element.value)


def syntax_of(dataset: Dataset) -> UID:
    return dataset.file_meta[tag_of("TransferSyntaxUID")].value
