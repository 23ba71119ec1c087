"""Parse a DICOM file, but only after a quick walk has shown that it is whole and within our limits.

pydicom inflates without bound, and spends a kilobyte on each empty item of eight bytes.
"""

import io
import struct
import zlib
from typing import BinaryIO

import pydicom
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.datadict import DicomDictionary
from pydicom.filereader import read_dataset, read_preamble
from pydicom.valuerep import EXPLICIT_VR_LENGTH_32

from couchside.dicom.elements import CONTOUR_DATA
from couchside.errors import InputError

MAX_OBJECT_BYTES = 256 << 20
MAX_ITEMS = 200_000
MAX_ELEMENTS = 1_000_000
MAX_POINTS = 5_000_000
_MAX_DEPTH = 32
_MAX_META_BYTES = 1 << 16
_MAX_LONG_VALUE_BYTES = 4 << 20
_ITEM, _ITEM_END, _SEQUENCE_END = 0xFFFEE000, 0xFFFEE00D, 0xFFFEE0DD
_UNDEFINED = 0xFFFFFFFF
_LONG_VRS = {vr.encode() for vr in EXPLICIT_VR_LENGTH_32}
_VRS = {tag: entry[0].encode() for tag, entry in DicomDictionary.items()}
_GROUPS_READ = {0x0008, 0x0010, 0x0018, 0x0020, 0x0028, 0x0070, 0x3006}


def parse(source: BinaryIO) -> tuple[Dataset, int]:
    """Return a file's dataset, and about how many bytes of memory it takes. No preamble is needed."""
    meta, data, start = _split(source)
    syntax = meta.get("TransferSyntaxUID")
    implicit = not _is_vr(data[start + 4 : start + 6])
    little = syntax != uid.ExplicitVRBigEndian if syntax else implicit or data[start + 1] < 4
    if not syntax:
        explicit = uid.ExplicitVRLittleEndian if little else uid.ExplicitVRBigEndian
        meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit
    walk = _Walk(data, little)
    walk.dataset(start, len(data), implicit, 0)
    buffer = io.BytesIO(data)
    buffer.seek(start)
    dataset = read_dataset(buffer, implicit, little)
    dataset.file_meta = meta
    return dataset, len(data) + 1500 * walk.items + 250 * walk.elements


def parse_start(source: BinaryIO) -> Dataset:
    """Return what the first kilobytes of a file say up to its series, whatever comes later."""
    meta, start = _meta(head := source.read(_MAX_META_BYTES))
    body = head[start:]
    if meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
        body = zlib.decompressobj(-zlib.MAX_WBITS).decompress(body, _MAX_META_BYTES)
    return pydicom.filereader.read_partial(io.BytesIO(body), lambda tag, *_: tag > 0x0020000E, force=True)


def _meta(head: bytes) -> tuple[FileMetaDataset, int]:
    buffer = io.BytesIO(head)
    read_preamble(buffer, force=True)
    meta = read_dataset(buffer, False, True, stop_when=lambda tag, *_: tag >> 16 != 2)
    return FileMetaDataset(meta), buffer.tell()


def _split(source: BinaryIO) -> tuple[FileMetaDataset, bytes, int]:
    """Return the file meta, and the inflated bytes with where the dataset starts in them."""
    over = InputError(f"the DICOM object is over the limit of {MAX_OBJECT_BYTES >> 20} MiB")
    here = source.tell()
    if source.seek(0, io.SEEK_END) - here > MAX_OBJECT_BYTES:
        raise over
    source.seek(here)
    data = source.read()
    meta, start = _meta(data[:_MAX_META_BYTES])
    if meta.get("TransferSyntaxUID") != uid.DeflatedExplicitVRLittleEndian:
        return meta, data, start
    inflater, inflated = zlib.decompressobj(-zlib.MAX_WBITS), io.BytesIO()
    for at in range(start, len(data), 1 << 14):  # deflate swells by at most 1,032 times
        inflated.write(inflater.decompress(data[at : at + (1 << 14)]))
        if inflated.tell() > MAX_OBJECT_BYTES:
            raise over
        if inflater.eof:
            return meta, inflated.getvalue(), 0
    raise _cut_short()


def _is_vr(letters: bytes) -> bool:
    return letters.isalpha() and letters.isupper()


def _cut_short() -> InputError:
    return InputError("the DICOM object is cut short")


class _Walk:
    """Steps over elements (PS3.5 7.1 and 7.5) as pydicom will, and counts them."""

    def __init__(self, data: bytes, little: bool) -> None:
        order = "<" if little else ">"
        self.data = data
        self.head, self.short, self.long = (struct.Struct(order + f).unpack_from for f in ("HHI", "H", "I"))
        self.items = self.elements = self.numbers = self.long_values = 0

    def dataset(self, at: int, end: int, implicit: bool, depth: int, delimited: bool = False) -> int:
        data = self.data
        while end - at >= 8:
            group, number, length = self.head(data, at)
            tag, vr, at = group << 16 | number, data[at + 4 : at + 6], at + 8
            if tag == _ITEM_END:
                return at
            self.elements += 1
            if self.elements > MAX_ELEMENTS:
                raise InputError(f"the DICOM object is over the limit of {MAX_ELEMENTS:,} elements")
            if implicit or not b"AA" <= vr <= b"ZZ":
                vr = b"UN"
            elif vr in _LONG_VRS:
                (length,), at = self.long(data, at), at + 4
            else:
                (length,) = self.short(data, at - 2)
            if vr == b"UN":
                vr = _VRS.get(tag, vr)
            if length == _UNDEFINED:
                at = self._sequence(at, end, implicit, depth, True, fragments=vr not in (b"SQ", b"UN"))
                continue
            if at + length > end:
                raise _cut_short()
            if vr == b"SQ" and group % 2 == 0:  # we never open a private one
                self._sequence(at, at + length, implicit, depth, False)
            elif length > 128 or tag == CONTOUR_DATA:
                self._long_value(tag, vr, at, length, depth)
            at += length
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

    def _sequence(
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
