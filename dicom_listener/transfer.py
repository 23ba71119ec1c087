"""Take in the objects of one association, import or retrieval."""

import io
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from functools import partial
from itertools import chain
from typing import NamedTuple

from pydicom import uid
from sqlalchemy.exc import SQLAlchemyError

from couchside.dicom.elements import readable, syntax_of, text
from couchside.dicom.frames import PLAIN_SYNTAXES
from couchside.dicom.framing import parse_start
from couchside.dicom.objects import Header, Kind, read_object, scan_time
from couchside.errors import InputError
from db.arrivals import Arrival, record_end, record_refusal
from db.models import now
from dicom_listener.inbox import Inbox, Spooled, TooLargeError

SUCCESS, OUT_OF_RESOURCES, CLASS_MISMATCH, CANNOT_UNDERSTAND = 0x0000, 0xA700, 0xA900, 0xC000
CT_CLASSES = (uid.CTImageStorage, uid.EnhancedCTImageStorage, uid.LegacyConvertedEnhancedCTImageStorage)
_ONE_BY_ONE = 5  # times the settle time, for a sender that opens an association per slice
_HEAD_BYTES = 1 << 16
_LARGE_BYTES = 1 << 24
_MAX_KEY_LETTERS = 256  # four times what the standard allows
_one_large_object = threading.Lock()


class Outcome(NamedTuple):
    status: int
    cause: str = ""
    header: Header | None = None


class _ClassMismatchError(InputError):
    pass


def _examine(file: Spooled, sop_class: str = "") -> Arrival:
    with _one_large_object if file.path.stat().st_size > _LARGE_BYTES else nullcontext():
        dataset, header = read_object(file.path)
        arrival = Arrival(header, file.sender)
        if header.kind is Kind.CT:
            with readable("the DICOM object"):
                syntax = syntax_of(dataset)
                arrival = Arrival(
                    header, file.sender, scan_time(dataset), "" if syntax in PLAIN_SYNTAXES else str(syntax)
                )
        del dataset
    if sop_class not in ("", header.sop_class):
        raise _ClassMismatchError("the object is not of the SOP class that it was sent as")
    keys = header.identity.patient_id, header.identity.issuer, header.series_uid, header.sop_uid
    if max(map(len, keys)) > _MAX_KEY_LETTERS:
        raise InputError(f"the object has a patient ID or UID of over {_MAX_KEY_LETTERS} characters")
    return arrival


def salvage_uids(head: bytes) -> tuple[str, str, str]:
    """Return what the start of a bad object tells of its class, series and instance."""
    keywords = ["SOPClassUID", "SeriesInstanceUID", "SOPInstanceUID"]
    with suppress(InputError), readable("the UIDs"):
        dataset = parse_start(io.BytesIO(head))
        sop_class, series_uid, sop_uid = (ascii(text(dataset, k))[1:-1][:_MAX_KEY_LETTERS] for k in keywords)
        return sop_class, series_uid, sop_uid
    return "", "", ""


def recover(inbox: Inbox) -> None:
    """Take in what a crash left. Nothing says that its transfer was complete."""
    for file in inbox.take_leftovers():
        try:
            inbox.add(file, _examine(file))
        except InputError as error:
            with file.path.open("rb") as source:
                inbox.refuse(file, str(error), *salvage_uids(source.read(_HEAD_BYTES))[1:])
    inbox.file_away()


class Transfer:
    def __init__(self, inbox: Inbox, sender: str) -> None:
        self.inbox, self.sender = inbox, sender
        self._carried: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
        self._frames: Counter[tuple[str, str]] = Counter()
        self._lost_something = False
        """Whether it may have brought a slice, of a series that we cannot tell, that was not stored."""

    def store(self, chunks: Iterable[bytes], sop_class: str = "") -> Outcome:
        """Take one DICOM file. Success means that it would survive a power cut.

        `sop_class` is what the sender announced. A refusal can leave chunks unread.
        """
        head, rest, file = bytearray(), iter(chunks), None
        try:
            # The start comes first, so that a refusal can name its series even if nothing can be written.
            while len(head) < _HEAD_BYTES and (chunk := next(rest, None)) is not None:
                head += chunk
            file = self.inbox.write(chain([bytes(head)], rest), self.sender)
            arrival = self.inbox.sync(file, partial(_examine, file, sop_class))
        except TooLargeError as error:
            outcome = Outcome(OUT_OF_RESOURCES, str(error))
        except InputError as error:
            outcome = Outcome(
                CLASS_MISMATCH if isinstance(error, _ClassMismatchError) else CANNOT_UNDERSTAND, str(error)
            )
        except (OSError, MemoryError) as error:
            why = getattr(error, "strerror", None) or "out of memory"
            outcome = Outcome(OUT_OF_RESOURCES, f"the object could not be stored ({why}); send it again")
        except Exception:
            self._refuse("the transfer broke off within an object", bytes(head), sop_class, None)
            raise
        else:
            self.inbox.add(file, arrival)
            if (header := arrival.header).kind is Kind.CT:
                self._carried[header.identity.patient_id, header.series_uid].add(header.content)
                self._frames[header.identity.patient_id, header.series_uid] += header.frames
            return Outcome(SUCCESS, header=header)
        if file and outcome.status == OUT_OF_RESOURCES:
            file.path.unlink(missing_ok=True)
            file = None
        self._refuse(outcome.cause, bytes(head), sop_class, file)
        return outcome

    def _refuse(self, cause: str, head: bytes, announced: str, file: Spooled | None) -> None:
        # A refused slice may be the last of its series, which would leave no gap to show it.
        sop_class, series_uid, sop_uid = salvage_uids(head[:_HEAD_BYTES])
        may_be_a_slice = (announced or sop_class) in ("", *CT_CLASSES)
        uids = (series_uid, sop_uid) if may_be_a_slice and series_uid and sop_uid else ("", "")
        self._lost_something |= may_be_a_slice and not any(uids)
        try:
            if file:
                self.inbox.refuse(file, cause, *uids)
            else:
                record_refusal(self.inbox.database, self.sender, cause, None, *uids)
        except (OSError, SQLAlchemyError):
            self.inbox.note(partial(record_refusal, self.inbox.database, self.sender, cause, None, *uids))

    def end(self, clean: bool, settle_seconds: float) -> None:
        """Leave word of how the transfer ended, for the inbox to record."""
        clean = clean and not self._lost_something
        for key, contents in self._carried.items():
            singly = self._frames[key] == 1
            wait = settle_seconds * (_ONE_BY_ONE if singly else 1)
            self.inbox.note(
                partial(record_end, self.inbox.database, *key, contents, clean, singly, now(wait))
            )
        self._carried.clear()
