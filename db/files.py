"""Immutable files, named by their checksum. No text from a DICOM object becomes a path."""

import hashlib
import os
import tempfile
from pathlib import Path

from couchside.errors import InputError


def _sync_folder(folder: Path) -> None:
    handle = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


class FileStore:
    def __init__(self, root: Path) -> None:
        self.root = root

    def put(self, folder: str, data: bytes, suffix: str = ".dcm") -> str:
        """Return the file's name within the store, once it would survive a power cut."""
        name = f"{folder}/{hashlib.sha256(data).hexdigest()}{suffix}"
        path = self.root / name
        if not path.parent.is_dir():
            path.parent.mkdir(mode=0o700, exist_ok=True)
            _sync_folder(self.root)
        handle, temporary = tempfile.mkstemp(suffix=".part", dir=path.parent)
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(handle)
            Path(temporary).replace(path)
        except OSError:
            Path(temporary).unlink(missing_ok=True)
            raise
        _sync_folder(path.parent)
        return name

    def get(self, name: str) -> bytes:
        path = self.root / name
        if not path.exists() or hashlib.sha256(data := path.read_bytes()).hexdigest() != path.stem:
            raise InputError(f"the stored file {name} is missing or damaged")
        return data


def patient_folder(dicom_id: str, issuer: str) -> str:
    """All of a patient's files lie in one folder."""
    return "patient-" + hashlib.sha256(repr((dicom_id, issuer)).encode()).hexdigest()[:20]
