"""Whose the objects in `incoming/` and `refused/` are, which no row says."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

from couchside.dicom.elements import readable, text
from couchside.dicom.framing import parse_start
from couchside.errors import InputError
from db.files import FileStore, patient_folder

_HEAD_BYTES = 1 << 16
_SHORTEST_CLUE = 4


@dataclass(frozen=True)
class Loose:
    """An object, and what its start tells. A value that cannot be read is empty."""

    path: Path
    head: bytes
    patient_id: str = ""
    issuer: str = ""
    series_uid: str = ""

    @property
    def folder(self) -> str:
        return patient_folder(self.patient_id, self.issuer)

    def mentions(self, clues: Collection[str]) -> bool:
        """Whether its bytes hold one of these IDs or UIDs, other than as part of a longer one."""
        words = [re.escape(clue.encode()) for clue in clues if len(clue) >= _SHORTEST_CLUE]
        return bool(words and re.search(rb"(?<![\w.])(%b)(?![\w.])" % b"|".join(words), self.head))


def _read(files: FileStore, pattern: str) -> Iterator[Loose]:
    for path in files.root.glob(pattern):
        try:
            with path.open("rb") as file:
                head = file.read(_HEAD_BYTES)
        except FileNotFoundError:
            continue
        values = []
        with suppress(InputError), readable("the object"):
            dataset = parse_start(BytesIO(head))
            values = [text(dataset, key) for key in ("PatientID", "IssuerOfPatientID", "SeriesInstanceUID")]
        yield Loose(path, head, *values)


def incoming(files: FileStore) -> Iterator[Loose]:
    return _read(files, "incoming/*/*")


def refused(files: FileStore) -> Iterator[Loose]:
    return _read(files, "refused/*")
