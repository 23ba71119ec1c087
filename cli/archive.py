"""Query an archive and retrieve from it, series by series, in the study root model (PS3.4 Annex C)."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date
from typing import Any

from pydicom import Dataset, uid
from pynetdicom import build_context, build_role, evt
from pynetdicom.association import Association
from pynetdicom.events import Event

from couchside.dicom.elements import readable, text
from couchside.dicom.frames import TRANSFER_SYNTAXES
from couchside.errors import InputError
from couchside.settings import Address, Archive, Settings
from db import holdings
from db.arrivals import record_fetch
from dicom_listener.contexts import USED_CLASSES
from dicom_listener.inbox import Inbox
from dicom_listener.transfer import Transfer
from workers.calling import PeerError, associate

FIND, MOVE, GET = (f"1.2.840.10008.5.1.4.1.2.2.{number}" for number in (1, 2, 3))
# The last two also call themselves REG, and a refusal would fail their whole series.
GET_CLASSES = (*USED_CLASSES, uid.DeformableSpatialRegistrationStorage, uid.RawDataStorage)
_PENDING = (0xFF00, 0xFF01)
_UNKNOWN_DESTINATION = 0xA801
_RETRIEVAL_SECONDS = 600  # an archive may be silent until a whole series has moved
_RECORDING_SECONDS = 10


@dataclass(frozen=True)
class Listed:
    """A series as the archive lists it. It need not tell the date or the number of objects."""

    study_uid: str
    uid: str
    modality: str
    date: str
    objects: int | None


def _query(level: str, **keys: Any) -> Dataset:
    query = Dataset()
    for keyword, value in {"QueryRetrieveLevel": level, **keys}.items():
        setattr(query, keyword, value)
    if not all(str(value).isascii() for value in keys.values()):
        query.SpecificCharacterSet = "ISO_IR 192"
    return query


def _failure(status: Dataset, operation: str) -> str:
    code = status.get("Status")
    return (
        f"the archive answered {operation} with status 0x{code:04X}" if code else "the archive did not answer"
    )


class Puller:
    def __init__(self, settings: Settings, archive: Archive, inbox: Inbox) -> None:
        self.settings, self.archive, self.inbox, self.database = settings, archive, inbox, inbox.database
        self.address = Address.parse(archive.address)

    def pull(self, patient_id: str, since: date | None) -> Iterator[tuple[Listed, str | None]]:
        """Fetch what we lack of a patient's plans, and of the CTs since a day. Yield each with any failure.

        Plans come first, so that no scan is matched while one of them is still on its way.
        """
        listed = self.find(patient_id)
        yield from self._fetch([each for each in listed if each.modality in ("RTSTRUCT", "RTPLAN", "REG")])
        planning = holdings.planning_series(self.database, patient_id)
        yield from self._fetch([each for each in listed if each.uid in planning])
        if since:
            scans = (each for each in listed if each.modality == "CT" and each.uid not in planning)
            yield from self._fetch(
                [each for each in scans if not each.date or each.date >= f"{since:%Y%m%d}"]
            )

    def find(self, patient_id: str) -> list[Listed]:
        if not patient_id or set(patient_id) & set("*?\\"):
            raise InputError("a patient ID to pull must not be empty, or hold *, ? or \\")
        wanted = dict.fromkeys(
            ("SeriesInstanceUID", "Modality", "SeriesDate", "NumberOfSeriesRelatedInstances"), ""
        )
        with self._link([build_context(FIND)]) as link, readable("the archive's answer"):
            studies = self._matches(link, _query("STUDY", PatientID=patient_id, StudyInstanceUID=""))
            # An archive may match without regard to case, or by prefix.
            own = sorted(
                {text(s, "StudyInstanceUID") for s in studies if text(s, "PatientID") == patient_id} - {""}
            )
            listed = [
                Listed(
                    study,
                    text(found, "SeriesInstanceUID"),
                    text(found, "Modality"),
                    text(found, "SeriesDate"),
                    int(found.get("NumberOfSeriesRelatedInstances") or 0) or None,
                )
                for study in own
                for found in self._matches(link, _query("SERIES", StudyInstanceUID=study, **wanted))
                if text(found, "SeriesInstanceUID")
            ]
        if not listed:
            raise InputError("the archive has nothing under that patient ID")
        return sorted(listed, key=lambda each: each.date)

    @contextmanager
    def _link(self, contexts: list[Any], roles: tuple[Any, ...] = ()) -> Iterator[Association]:
        tls = self.settings.tls_towards(self.archive)
        try:
            with associate(self.settings.ae_title, self.address, "archive", contexts, tls, roles) as link:
                yield link
        except PeerError as error:
            raise InputError(str(error)) from None

    def _matches(self, link: Association, query: Dataset) -> list[Dataset]:
        answers = list(link.send_c_find(query, FIND))
        if answers[-1][0].get("Status") != 0:
            raise InputError(_failure(answers[-1][0], "C-FIND"))
        return [found for status, found in answers if status.Status in _PENDING and found]

    def _fetch(self, listed: list[Listed]) -> Iterator[tuple[Listed, str | None]]:
        for series in listed:
            have = series.objects and holdings.count_objects(self.database, series.uid) >= series.objects
            if not have or holdings.is_incomplete(self.database, series.uid):
                yield series, self._retrieve(series)

    def _retrieve(self, series: Listed) -> str | None:
        record_fetch(self.database, series.uid, series.objects)
        query = _query("SERIES", StudyInstanceUID=series.study_uid, SeriesInstanceUID=series.uid)
        status = self._get(query) if self.archive.retrieve == "get" else self._move(query)
        done, failed = (status.get(f"NumberOf{word}Suboperations") or 0 for word in ("Completed", "Failed"))
        if failed:
            record_fetch(self.database, series.uid, max(series.objects or 0, done + failed))
            return f"{failed} of its {done + failed} objects could not be sent to us"
        if status.get("Status") not in (0, 0xB000):
            return _failure(status, f"C-{self.archive.retrieve.upper()}")
        deadline = time.monotonic() + _RECORDING_SECONDS
        while holdings.count_objects(self.database, series.uid) < done:
            if time.monotonic() > deadline:
                return f"the archive sent it to {self.settings.ae_title}, but not to our listener"
            time.sleep(0.05)
        return None

    def _get(self, query: Dataset) -> Dataset:
        transfer, status = Transfer(self.inbox, self.address.ae_title), Dataset()

        def store(event: Event) -> int:
            return transfer.store([event.encoded_dataset()], str(event.context.abstract_syntax)).status

        # A context for each syntax, so that an archive can send an object as it has stored it.
        contexts = [build_context(each, syntax) for each in GET_CLASSES for syntax in TRANSFER_SYNTAXES]
        roles = tuple(build_role(each, scp_role=True) for each in GET_CLASSES)
        try:
            with self._link([build_context(GET), *contexts], roles) as link:
                if not any(context.abstract_syntax == GET for context in link.accepted_contexts):
                    raise InputError('the archive does not offer C-GET: set archive.retrieve to "move"')
                link.bind(evt.EVT_C_STORE, store)
                *_, (status, _) = link.send_c_get(query, GET)
        finally:
            transfer.end(status.get("Status") == 0, 0)
            self.inbox.file_away()
        return status

    def _move(self, query: Dataset) -> Dataset:
        with self._link([build_context(MOVE)]) as link:
            link.dimse_timeout = link.network_timeout = _RETRIEVAL_SECONDS
            *_, (status, _) = link.send_c_move(query, self.settings.ae_title, MOVE)
        if status.get("Status") == _UNKNOWN_DESTINATION:
            raise InputError(f"the archive does not know where {self.settings.ae_title} listens")
        return status
