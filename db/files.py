"""Immutable files, named by their checksum. No text from a DICOM object becomes a path."""

import hashlib
import os
import shutil
import tempfile
from pathlib import Path

from couchside.errors import InputError

PART = ".part"
_RESERVE_BYTES = 500 << 20


class DamagedFileError(InputError):
    """Its text holds the file's name, by which a good copy finds what failed for want of it."""

    def __init__(self, name: str) -> None:
        super().__init__(f"the stored file {name} is missing or damaged: send it again, or restore a backup")


def checksum_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def has_room(root: Path) -> bool:
    """Whether to take in more. The reserve lets open cases finish, and the database tell of the trouble."""
    disk = shutil.disk_usage(root)
    return disk.free >= min(_RESERVE_BYTES, disk.total // 20)


def sync(path: Path) -> None:
    """Wait until a file's bytes, or a folder's names, are on the disk."""
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


class FileStore:
    def __init__(self, root: Path) -> None:
        self.root = root

    def make_folder(self, folder: str) -> Path:
        path = self.root / folder
        if not path.is_dir():
            path.mkdir(mode=0o700, exist_ok=True)
            sync(self.root)
        return path

    def adopt(self, folder: str, files: dict[str, Path]) -> dict[str, str]:
        """Like `put`, for files that are already synced. Both dictionaries are keyed by checksum."""
        path = self.make_folder(folder)
        for checksum, source in files.items():
            try:
                os.link(source, path / f"{checksum}.dcm")
            except OSError:  # it is there, perhaps damaged, or the volume has no hard links
                self.put(folder, source.read_bytes())
        sync(path)
        return {checksum: f"{folder}/{checksum}.dcm" for checksum in files}

    def put(self, folder: str, data: bytes, suffix: str = ".dcm") -> str:
        """Return the file's name within the store, once it would survive a power cut."""
        path = self.make_folder(folder) / f"{hashlib.sha256(data).hexdigest()}{suffix}"
        handle, temporary = tempfile.mkstemp(suffix=PART, dir=path.parent)
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(handle)
            Path(temporary).replace(path)
        except OSError:
            Path(temporary).unlink(missing_ok=True)
            raise
        sync(path.parent)
        return f"{folder}/{path.name}"

    def get(self, name: str) -> bytes:
        path = self.root / name
        if not path.exists() or hashlib.sha256(data := path.read_bytes()).hexdigest() != path.stem:
            raise DamagedFileError(name)
        return data

    def is_sound(self, name: str) -> bool:
        try:
            self.get(name)
        except DamagedFileError:
            return False
        return True

    def remove(self, name: str) -> None:
        (self.root / name).unlink(missing_ok=True)


def patient_folder(dicom_id: str, issuer: str) -> str:
    """All of a patient's files lie in one folder."""
    return "patient-" + hashlib.sha256(repr((dicom_id, issuer)).encode()).hexdigest()[:20]


def folder_of(file: str) -> str:
    """Return the folder of a stored file, so that what is made from it can lie beside it."""
    return file.split("/")[0]
