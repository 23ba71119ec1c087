"""The storage provider (PS3.4 Annex B). It answers Success only once an object is on disk."""

import io
import logging
import socket
import threading
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import cast

from pydicom import Dataset, uid
from pynetdicom import AE, AllStoragePresentationContexts, evt
from pynetdicom.association import Association
from pynetdicom.dimse_primitives import C_STORE
from pynetdicom.events import Event
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]
from pynetdicom.transport import ThreadedAssociationServer
from sqlalchemy.exc import SQLAlchemyError

from couchside.dicom.objects import read_object, salvage_series_uid
from couchside.errors import InputError
from couchside.settings import Settings
from db import arrivals
from db.database import Database
from db.heartbeats import Service, announce, repeat
from dicom_listener.intake import look_at_due_patients

log = logging.getLogger(__name__)

TRANSFER_SYNTAXES = [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian]
SUCCESS, OUT_OF_RESOURCES, CLASS_MISMATCH, CANNOT_UNDERSTAND = 0x0000, 0xA700, 0xA900, 0xC000
_ONE_BY_ONE = 5  # times the settle time, for a sender that opens an association per slice


@dataclass
class _Transfer:
    """What one association has carried."""

    slices: Counter[int] = field(default_factory=Counter)
    lost_something: bool = False
    """Whether it may have brought a slice, of a series that we cannot tell, that was not stored."""


class Listener:
    def __init__(self, settings: Settings, database: Database) -> None:
        self.settings, self.database = settings, database
        self._transfers: dict[Association, _Transfer] = {}

    def start(self) -> ThreadedAssociationServer:
        entity = AE(self.settings.ae_title)
        entity.maximum_pdu_size, entity.maximum_associations = 1 << 20, 64
        entity.add_supported_context(Verification)
        for context in AllStoragePresentationContexts:
            entity.add_supported_context(str(context.abstract_syntax), TRANSFER_SYNTAXES)
        handlers = [
            (evt.EVT_REQUESTED, self._on_request),
            (evt.EVT_C_STORE, self._on_store),
            (evt.EVT_RELEASED, partial(self._on_end, clean=True)),
            (evt.EVT_ABORTED, partial(self._on_end, clean=False)),
        ]
        address = self.settings.dicom_host, self.settings.dicom_port
        try:
            server = entity.start_server(address, block=False, evt_handlers=handlers)  # type: ignore[arg-type]
        except OSError as error:
            raise InputError(
                f"cannot listen for DICOM on {address[0]}:{address[1]}: {error.strerror}"
            ) from error
        assert server and server.socket
        server.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
        return server

    def _on_request(self, event: Event) -> None:
        peer = event.assoc.requestor
        sender = f"{peer.primitive.calling_ae_title}@{peer.address}"  # type: ignore[union-attr]
        if self.settings.allowed_senders and sender not in self.settings.allowed_senders:
            event.assoc.acse.send_reject(0x01, 0x01, 0x03)  # permanent; calling AE title not recognised
            try:
                arrivals.record_refusal(self.database, sender, "the sender is not in allowed_senders")
            finally:
                event.assoc.kill()

    def _on_store(self, event: Event) -> Dataset:
        transfer = self._transfers.setdefault(event.assoc, _Transfer())
        try:
            status, cause = self._store(event, transfer)
        except (OSError, SQLAlchemyError) as error:
            log.error("could not store an object: %s", getattr(error, "orig", error))
            status, cause = OUT_OF_RESOURCES, "the object could not be stored; send it again"
            transfer.lost_something = True
        response = Dataset()
        response.Status = status
        if cause:
            response.ErrorComment = cause[:64]
        return response

    def _store(self, event: Event, transfer: _Transfer) -> tuple[int, str]:
        """Return the status, and its cause unless it is Success."""
        sender, data = event.assoc.requestor.ae_title, event.encoded_dataset()
        request = cast(C_STORE, event.request)
        try:
            dataset, header = read_object(io.BytesIO(data))
        except InputError as error:
            status, cause = CANNOT_UNDERSTAND, str(error)
        else:
            if dataset.SOPClassUID == request.AffectedSOPClassUID:
                series_id = arrivals.record_object(
                    self.database, data, header, sender, self.settings.idle_seconds
                )
                if series_id is not None:
                    transfer.slices[series_id] += 1
                return SUCCESS, ""
            status, cause = CLASS_MISMATCH, "the object is not of the SOP class that it was sent as"
        # A refused slice may be the last of its series, which would leave no gap to show it.
        series_uid, sop_uid = salvage_series_uid(io.BytesIO(data)), str(request.AffectedSOPInstanceUID)
        transfer.lost_something |= not series_uid and request.AffectedSOPClassUID == uid.CTImageStorage
        arrivals.record_refusal(self.database, sender, cause, data, series_uid=series_uid, sop_uid=sop_uid)
        return status, cause

    def _on_end(self, event: Event, clean: bool) -> None:
        transfer = self._transfers.pop(event.assoc, _Transfer())
        for series_id, count in transfer.slices.items():
            wait = self.settings.settle_seconds * (_ONE_BY_ONE if count == 1 else 1)
            arrivals.record_end(self.database, series_id, clean and not transfer.lost_something, wait)


def listen(settings: Settings, stop: threading.Event) -> None:
    """Run until stopped."""
    database = Database(settings)
    server = Listener(settings, database).start()
    announce(database, Service.LISTENER)
    repeat(partial(look_at_due_patients, database, settings), 0.05, stop)
    server.shutdown()
