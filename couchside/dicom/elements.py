"""Read values out of a dataset, quickly and with errors that name no patient."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from pydicom import Dataset
from pydicom.dataelem import RawDataElement
from pydicom.multival import MultiValue

from couchside.errors import CouchsideError, InputError

CONTOUR_DATA = 0x30060050
CONTOUR_TYPE = 0x30060042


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
    value = dataset.get(keyword)
    parts = value if isinstance(value, MultiValue) else ["" if value is None else value]
    return "\\".join(map(str, parts)).replace("\0", "").strip()


def required(dataset: Dataset, keyword: str) -> Any:
    value = dataset.get(keyword)
    if value is None or value == "":
        raise InputError(f"the DICOM object has no {keyword}")
    return value


def items(dataset: Dataset, *path: str) -> list[Dataset]:
    """Return all items at the end of a path of nested sequences, any of which may be absent."""
    found = [dataset]
    for keyword in path:
        found = [item for parent in found for item in parent.get(keyword) or []]
    return found


def uids(found: Iterable[Dataset], keyword: str = "ReferencedSOPInstanceUID") -> list[str]:
    return sorted({text(item, keyword) for item in found} - {""})


def raw(dataset: Dataset, tag: int) -> bytes:
    """Return ASCII values as they were encoded: pydicom would take ten times as long on contours."""
    element = dataset.get_item(tag, keep_deferred=True)
    if element is None:
        return b""
    value = element.value or b""
    if not isinstance(element, RawDataElement) and not isinstance(value, bytes):
        value = text(dataset, element.keyword).encode()
    return bytes(value).strip(b" \0")
