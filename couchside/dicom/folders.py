"""Find the DICOM objects in a folder as people copy it, or in a zip."""

import io
import os
import re
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO

from pydicom import Dataset, uid

from couchside.dicom.elements import readable
from couchside.dicom.framing import MAX_OBJECT_BYTES, parse
from couchside.dicom.objects import Header, Kind, describe, read_object
from couchside.dicom.pixels import PixelPool
from couchside.dicom.series import Objects, Source
from couchside.errors import InputError

MAX_ZIP_BYTES = 16 << 30
_KEPT_BYTES = 256 << 20
_CHUNK_BYTES = 1 << 20
_SYSTEM_FOLDERS = {"$RECYCLE.BIN", "System Volume Information", "lost+found", ".Trashes"}
_BARE = re.compile(rb"[\x02\x08]\0[\0-\x18]\0(?:[A-Z]{2}|.\0\0\0)", re.DOTALL)
"""How a file with no preamble starts."""

_Open = Callable[[], IO[bytes]]
_Damaged = Callable[[InputError], None]


def _stop(error: InputError) -> None:
    raise error


def walk(path: Path) -> Iterator[tuple[str, bytes]]:
    """Yield the name and bytes of each DICOM object in a folder, a zip or a single file.

    An object that is too large is cut just past the limit, for `read_object` to refuse.
    """
    for name, opener in _files(path):
        if (data := _read(name, opener)) is not None:
            yield name, data


def read_folder(path: Path, *, keep: bool = True, damaged: _Damaged = _stop) -> Objects:
    """Read the objects that we use. Other files are passed over; a damaged DICOM file or zip is not.

    Its error is raised, or given to `damaged`. Without `keep`, only the headers stay in memory.
    """
    objects: dict[str, tuple[Source, Header]] = {}
    room, pool = _KEPT_BYTES * keep, PixelPool()
    for name, opener in _files(path, damaged):
        try:
            if (data := _read(name, opener)) is None:
                continue
            with readable("the DICOM object"):
                dataset, cost = parse(io.BytesIO(data))
                header = describe(dataset)
        except InputError as error:
            damaged(error if name in str(error) else InputError(f"{name}: {error}"))
            continue
        if header.kind is not Kind.OTHER and header.content not in objects:
            if (room := room - cost) < 0:
                objects[header.content] = partial(_read_again, name, opener, header), header
            else:
                pool.move_pixels_of(dataset)
                objects[header.content] = dataset, header
        del data, dataset
    return list(objects.values())


def _read_again(name: str, opener: _Open, header: Header) -> Dataset:
    dataset, now = read_object(io.BytesIO(_read(name, opener) or b""))
    if now != header:
        raise InputError(f"{name} changed while it was being read")
    return dataset


def _read(name: str, opener: _Open) -> bytes | None:
    """Return a file's bytes if it is, or is named as, a DICOM object."""
    with readable(name), opener() as file:
        head = file.read(256)
        looks = head[128:132] == b"DICM" or _BARE.match(head) or name.lower().endswith(".dcm")
        if not looks or uid.MediaStorageDirectoryStorage.encode() in head:
            return None
        file.seek(0)
        if len(start := file.read(_CHUNK_BYTES)) < _CHUNK_BYTES:
            return start
        data = io.BytesIO()
        data.write(start)
        while data.tell() <= MAX_OBJECT_BYTES and (chunk := file.read(_CHUNK_BYTES)):
            data.write(chunk)
        return data.getvalue()


def _is_stray(name: str) -> bool:
    return name.upper() == "DICOMDIR" or name.startswith("._")  # macOS keeps a `._` twin of each file


def _files(path: Path, damaged: _Damaged = _stop) -> Iterator[tuple[str, _Open]]:
    if not path.is_dir() and not path.is_file():
        raise InputError(f"{path} is not a folder or a zip")
    for file in _tree(path) if path.is_dir() else [path]:
        if file.suffix.lower() == ".zip":
            try:
                yield from _members(file)
            except InputError as error:
                damaged(error)
        else:
            yield str(file), partial(_open, file)


def _open(file: Path) -> IO[bytes]:
    return file.open("rb")


def _tree(root: Path) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise error

    seen = set()
    for folder, inner, names in os.walk(root, onerror=fail, followlinks=True):
        if (real := Path(folder).resolve()) in seen:
            inner.clear()
            continue
        seen.add(real)
        inner[:] = sorted(set(inner) - _SYSTEM_FOLDERS)
        files = (Path(folder, name) for name in sorted(names) if not _is_stray(name))
        yield from filter(Path.is_file, files)


def _members(path: Path) -> Iterator[tuple[str, _Open]]:
    with readable(str(path)):
        archive = zipfile.ZipFile(path)  # closes itself when its last opener goes
    members = [m for m in archive.infolist() if not _is_stray(Path(m.filename).name)]
    if sum(member.file_size for member in members) > MAX_ZIP_BYTES:
        raise InputError(f"{path} unpacks to over the limit of {MAX_ZIP_BYTES >> 30} GiB")
    for member in sorted(members, key=lambda member: member.filename):
        # Python unpacks the other methods with no bound on memory.
        if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise InputError(
                f"{path} is encrypted, or packed by another method than deflate: unpack it first"
            )
        if member.header_offset < 0:
            raise InputError(f"{path} is damaged")
        name = "".join(letter if letter.isprintable() else "?" for letter in member.filename)
        yield f"{path}/{name}", partial(archive.open, member)
