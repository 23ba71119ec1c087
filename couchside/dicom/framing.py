"""Split a DICOM file into its elements, in a walk that shows it to be whole and within our limits.

pydicom decodes the values. Its own reader inflates without bound, spends a kilobyte on each empty
item of eight bytes, and copies the pixels.
"""

import io
import struct
import zlib
from functools import lru_cache
from typing import Any, BinaryIO

import pydicom
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.datadict import DicomDictionary
from pydicom.dataelem import RawDataElement
from pydicom.tag import BaseTag, Tag
from pydicom.valuerep import EXPLICIT_VR_LENGTH_32

from couchside.errors import InputError

CONTOUR_DATA = 0x30060050
PIXEL_DATA = 0x7FE00010
MAX_OBJECT_BYTES = 256 << 20
MAX_ITEMS = 200_000
MAX_ELEMENTS = 1_000_000
MAX_POINTS = 5_000_000
_MAX_DEPTH = 32
_MAX_META_BYTES = 1 << 16
_MAX_LONG_VALUE_BYTES = 4 << 20
_ITEM, _ITEM_END, _SEQUENCE_END = 0xFFFEE000, 0xFFFEE00D, 0xFFFEE0DD
_UNDEFINED = 0xFFFFFFFF
_TRANSFER_SYNTAX = 0x00020010
_UNPACKERS = [[struct.Struct(order + form).unpack_from for form in ("HHI", "H", "I")] for order in "><"]
tag_of = lru_cache(maxsize=1 << 13)(Tag)
"""The same object each time, which spares a dictionary pydicom's slow comparison."""
_raw = RawDataElement._make
_VRS = {tag: entry[0].encode() for tag, entry in DicomDictionary.items()}
_GROUPS_READ = {0x0008, 0x0010, 0x0018, 0x0020, 0x0028, 0x0070, 0x3006}


def parse(source: BinaryIO) -> tuple[Dataset, int]:
    """Return a file's dataset, and about how many bytes of memory it takes. No preamble is needed.

    Of the file meta, only the transfer syntax is kept.
    """
    syntax, data, start = _split(source)
    implicit = not _is_vr(data[start + 4 : start + 6])
    little = syntax != uid.ExplicitVRBigEndian if syntax else implicit or data[start + 1] < 4
    explicit = uid.ExplicitVRLittleEndian if little else uid.ExplicitVRBigEndian
    walk = _Walk(data, little)
    walk.dataset(start, len(data), implicit, 0)
    dataset = Dataset(walk.found[0])
    dataset.file_meta = _file_meta(syntax or (uid.ImplicitVRLittleEndian if implicit else explicit))
    return dataset, len(data) + 1500 * walk.items + 250 * walk.elements


def parse_start(source: BinaryIO) -> Dataset:
    """Return what the first kilobytes of a file say up to its series, whatever comes later."""
    syntax, start = _syntax(head := source.read(_MAX_META_BYTES))
    body = head[start:]
    if syntax == uid.DeflatedExplicitVRLittleEndian:
        body = zlib.decompressobj(-zlib.MAX_WBITS).decompress(body, _MAX_META_BYTES)
    return pydicom.filereader.read_partial(io.BytesIO(body), lambda tag, *_: tag > 0x0020000E, force=True)


def split_items(sequence: RawDataElement) -> list[dict[BaseTag, Any]]:
    """Return the elements of each item, still encoded. A dataset for each would take ten times as long."""
    walk = _Walk(sequence.value or b"", sequence.is_little_endian, kept_depth=1)
    walk.sequence(0, len(walk.data), sequence.is_implicit_VR, 0, False)
    return walk.found


@lru_cache(maxsize=32)
def _file_meta(syntax: str) -> FileMetaDataset:
    meta = FileMetaDataset()
    meta.TransferSyntaxUID = uid.UID(syntax)
    return meta


def _syntax(data: bytes) -> tuple[str, int]:
    """Return the transfer syntax that the file meta names, if any, and where the dataset starts."""
    walk = _Walk(data, little=True)
    start = walk.dataset(132 if data[128:132] == b"DICM" else 0, len(data), False, 0, only_group=2)
    element = walk.found[0].get(tag_of(_TRANSFER_SYNTAX))
    return (element.value or b"").strip(b" \0").decode("latin-1") if element else "", start


def _split(source: BinaryIO) -> tuple[str, bytes, int]:
    """Return the transfer syntax, and the inflated bytes with where the dataset starts in them."""
    over = InputError(f"the DICOM object is over the limit of {MAX_OBJECT_BYTES >> 20} MiB")
    here = source.tell()
    if source.seek(0, io.SEEK_END) - here > MAX_OBJECT_BYTES:
        raise over
    source.seek(here)
    syntax, start = _syntax(data := source.read())
    if syntax != uid.DeflatedExplicitVRLittleEndian:
        return syntax, data, start
    inflater, inflated = zlib.decompressobj(-zlib.MAX_WBITS), io.BytesIO()
    for at in range(start, len(data), 1 << 14):  # deflate swells by at most 1,032 times
        inflated.write(inflater.decompress(data[at : at + (1 << 14)]))
        if inflated.tell() > MAX_OBJECT_BYTES:
            raise over
        if inflater.eof:
            return syntax, inflated.getvalue(), 0
    raise _cut_short()


def _is_vr(letters: bytes) -> bool:
    return letters.isalpha() and letters.isupper()


def _cut_short() -> InputError:
    return InputError("the DICOM object is cut short")


class _Walk:
    """Steps over elements (PS3.5 7.1 and 7.5) as pydicom would, counts them, and keeps those of one depth."""

    def __init__(self, data: bytes, little: bool, kept_depth: int = 0) -> None:
        self.data, self.little, self.kept_depth = data, little, kept_depth
        self.head, self.short, self.long = _UNPACKERS[little]
        self.items = self.elements = self.numbers = self.long_values = 0
        self.found: list[dict[BaseTag, Any]] = []

    def dataset(
        self, at: int, end: int, implicit: bool, depth: int, delimited: bool = False, only_group: int = 0
    ) -> int:
        data, head, little = self.data, self.head, self.little
        found: dict[BaseTag, Any] = {}
        if keep := depth == self.kept_depth:
            self.found.append(found)
        while end - at >= 8:
            group, number, length = head(data, at)
            if only_group and group != only_group:
                return at
            tag, vr, at = group << 16 | number, data[at + 4 : at + 6], at + 8
            if tag == _ITEM_END:
                return at
            self.elements += 1
            if self.elements > MAX_ELEMENTS:
                raise InputError(f"the DICOM object is over the limit of {MAX_ELEMENTS:,} elements")
            written = None if implicit or not b"AA" <= vr <= b"ZZ" else vr.decode("latin-1")
            if written in EXPLICIT_VR_LENGTH_32:
                (length,), at = self.long(data, at), at + 4
            elif written:
                (length,) = self.short(data, at - 2)
            if not written or vr == b"UN":
                vr = _VRS.get(tag, b"UN")
            start = at
            if length == _UNDEFINED:
                written = "SQ" if vr in (b"SQ", b"UN") else written or "OB"
                at = self.sequence(at, end, implicit, depth, True, fragments=written != "SQ")
                length = at - start - 8
            elif (at := at + length) > end:
                raise _cut_short()
            elif vr == b"SQ" and group % 2 == 0:  # we never open a private one
                self.sequence(start, at, implicit, depth, False)
            elif length > 128 or tag == CONTOUR_DATA:
                self._long_value(tag, vr, start, length, depth)
            if keep and group % 2 == 0:
                value = (memoryview(data) if tag == PIXEL_DATA else data)[start : start + length]
                key = tag_of(tag)
                found[key] = _raw((key, written, length, value, 0, implicit, little, True, False))
        if delimited:
            raise _cut_short()
        return at

    def _long_value(self, tag: int, vr: bytes, at: int, length: int, depth: int) -> None:
        if tag == CONTOUR_DATA:
            self.numbers += self.data.count(b"\\", at, at + length) + 1
            if self.numbers > 3 * MAX_POINTS:
                raise InputError(f"the structure set is over the limit of {MAX_POINTS:,} points")
        elif tag in _VRS and b"O" not in vr and vr != b"UT" and (not depth or tag >> 16 in _GROUPS_READ):
            self.long_values += length  # pydicom makes an object of every number in one that we read
            if self.long_values > _MAX_LONG_VALUE_BYTES:
                raise InputError("the DICOM object has values far longer than the standard allows")

    def sequence(
        self, at: int, end: int, implicit: bool, depth: int, delimited: bool, fragments: bool = False
    ) -> int:
        if depth >= _MAX_DEPTH:
            raise InputError(f"the DICOM object is over the limit of {_MAX_DEPTH} nested sequences")
        while end - at >= 8:
            group, number, length = self.head(self.data, at)
            tag, at = group << 16 | number, at + 8
            if tag == _SEQUENCE_END:
                return at
            self.items += 1
            if self.items > MAX_ITEMS:
                raise InputError(f"the DICOM object is over the limit of {MAX_ITEMS:,} sequence items")
            if tag != _ITEM:
                raise InputError("the DICOM object has a damaged sequence")
            inner = implicit or not _is_vr(self.data[at + 4 : at + 6])
            if length == _UNDEFINED and not fragments:
                at = self.dataset(at, end, inner, depth + 1, True)
            elif at + length > end:
                raise _cut_short()
            elif fragments:
                at += length
            else:
                at = self.dataset(at, at + length, inner, depth + 1)
        if delimited:
            raise _cut_short()
        return at
