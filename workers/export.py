"""Send a stored result by C-STORE."""

import io
import socket
from collections.abc import Iterable
from typing import Any

import pydicom
from pydicom.uid import ImplicitVRLittleEndian
from pynetdicom import AE, evt
from pynetdicom.status import STATUS_WARNING, code_to_category

from couchside.settings import Destination, Settings
from db import jobs
from db.database import Database
from db.models import Export, ExportState
from db.transitions import move_export


def send_at_once(event: Any) -> None:
    """Turn off Nagle's algorithm, which stalls each object for 40 ms."""
    event.assoc.dul.socket.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


class DeliveryError(Exception):
    """The destination did not take the object this time."""


def send(files: Iterable[bytes], calling_ae_title: str, destination: Destination) -> str | None:
    """Store objects over one association, and return the destination's last warning, if any."""
    datasets = [pydicom.dcmread(io.BytesIO(data)) for data in files]
    entity = AE(calling_ae_title)
    entity.connection_timeout, entity.acse_timeout, entity.dimse_timeout = 5, 15, 60
    for sop_class in {dataset.SOPClassUID for dataset in datasets}:
        entity.add_requested_context(sop_class, ImplicitVRLittleEndian)
    try:
        association = entity.associate(
            destination.host,
            destination.port,
            ae_title=destination.ae_title,
            evt_handlers=[(evt.EVT_CONN_OPEN, send_at_once)],
        )
    except OSError as error:
        raise DeliveryError(f"the destination cannot be reached: {error.strerror}") from error
    if not association.is_established:
        if association.is_rejected or association.rejected_contexts:
            raise DeliveryError("the destination refused the association or the SOP class")
        raise DeliveryError("the destination cannot be reached")
    warning = None
    try:
        for dataset in datasets:
            status = association.send_c_store(dataset).get("Status")
            if status is None:
                raise DeliveryError("the destination did not answer")
            if code_to_category(status) == STATUS_WARNING:
                warning = f"the destination answered with warning 0x{status:04X}"
            elif status:
                raise DeliveryError(f"the destination refused the object with status 0x{status:04X}")
    finally:
        association.release()
    return warning


def export(settings: Settings, database: Database, lease: jobs.Lease) -> None:
    with database.read() as session:
        row = session.get_one(Export, lease.subject_id)
        file, destination = str(row.case.rtstruct_file), Destination.parse(row.destination)
    warning = send([database.files.get(file)], settings.ae_title, destination)
    with database.write() as session:
        if isinstance(wanted := jobs.finish(session, lease), Export):
            move_export(session, wanted, ExportState.SENT, warning)
