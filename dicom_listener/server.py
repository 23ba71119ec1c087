"""The storage provider (PS3.4 Annex B). It answers Success only once an object is on disk."""

import io
import logging
import socket
import threading
from collections import Counter
from dataclasses import dataclass, field
from functools import partial

from pydicom import Dataset, uid
from pynetdicom import AE, AllStoragePresentationContexts, evt
from pynetdicom.association import Association
from pynetdicom.events import Event
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]
from pynetdicom.transport import ThreadedAssociationServer
from sqlalchemy.exc import SQLAlchemyError

from couchside.dicom.objects import read_object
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
    refused: bool = False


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
        assert server is not None
        server.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
        return server

    def _on_request(self, event: Event) -> None:
        peer = event.assoc.requestor
        sender = f"{peer.primitive.calling_ae_title}@{peer.address}"  # type: ignore[union-attr]
        if self.settings.allowed_senders and sender not in self.settings.allowed_senders:
            event.assoc.acse.send_reject(0x01, 0x01, 0x03)  # permanent; calling AE title not recognised
            try:
                self._refuse(sender, "the sender is not in allowed_senders")
            finally:
                event.assoc.kill()

    def _on_store(self, event: Event) -> Dataset:
        sender, data = event.assoc.requestor.ae_title, event.encoded_dataset()
        transfer = self._transfers.setdefault(event.assoc, _Transfer())
        status, cause = CANNOT_UNDERSTAND, ""
        try:
            try:
                dataset, header = read_object(io.BytesIO(data))
                if dataset.SOPClassUID != event.request.AffectedSOPClassUID:
                    status = CLASS_MISMATCH
                    raise InputError("the object is not of the SOP class that it was sent as")
            except InputError as error:
                self._refuse(sender, cause := str(error), data)
            else:
                series_id = arrivals.record_object(
                    self.database, data, header, sender, self.settings.idle_seconds
                )
                if series_id is not None:
                    transfer.slices[series_id] += 1
                status = SUCCESS
        except (OSError, SQLAlchemyError) as error:
            log.error("could not store an object from %s: %s", sender, getattr(error, "orig", error))
            status, cause = OUT_OF_RESOURCES, "the object could not be stored; send it again"
        response = Dataset()
        response.Status = status
        if status != SUCCESS:
            response.ErrorComment = cause[:64]
            transfer.refused |= event.request.AffectedSOPClassUID == uid.CTImageStorage
        return response

    def _refuse(self, sender: str, cause: str, data: bytes | None = None) -> None:
        log.warning("refused %s: %s", sender, cause)
        arrivals.record_refusal(self.database, sender, cause, data)

    def _on_end(self, event: Event, clean: bool) -> None:
        transfer = self._transfers.pop(event.assoc, _Transfer())
        for series_id, count in transfer.slices.items():
            wait = self.settings.settle_seconds * (_ONE_BY_ONE if count == 1 else 1)
            # A refused slice may have been the last of its series, which would leave no gap.
            arrivals.record_end(self.database, series_id, clean and not transfer.refused, wait)


def listen(settings: Settings, stop: threading.Event) -> None:
    """Run until stopped."""
    database = Database(settings)
    server = Listener(settings, database).start()
    announce(database, Service.LISTENER)
    repeat(partial(look_at_due_patients, database, settings), 0.05, stop)
    server.shutdown()
