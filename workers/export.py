"""Send a stored result by C-STORE."""

import io
import ssl
import time
from collections.abc import Iterable

import pydicom
from pydicom.uid import ImplicitVRLittleEndian
from pynetdicom import build_context
from pynetdicom.status import STATUS_WARNING, code_to_category

from couchside.dicom.keyholes import with_keyholes
from couchside.errors import InputError
from couchside.settings import Address, Destination, Settings
from db import jobs
from db.database import Database
from db.models import Case, CaseState, Export, ExportState
from db.transitions import SHADOW_REMARK, move_export
from workers.calling import NoAnswerError, PeerError, associate


def send(
    files: Iterable[bytes], calling_ae_title: str, peer: Address, tls: ssl.SSLContext | None = None
) -> str | None:
    """Store objects over one association, and return the destination's last warning, if any."""
    datasets = [pydicom.dcmread(io.BytesIO(data)) for data in files]
    contexts = [build_context(each, ImplicitVRLittleEndian) for each in {d.SOPClassUID for d in datasets}]
    warning = None
    with associate(calling_ae_title, peer, "destination", contexts, tls) as association:
        for dataset in datasets:
            status = association.send_c_store(dataset).get("Status")
            if status is None:
                raise NoAnswerError("the destination did not answer")
            if code_to_category(status) == STATUS_WARNING:
                warning = f"the destination answered with warning 0x{status:04X}"
            elif status:
                raise PeerError(f"the destination refused the object with status 0x{status:04X}")
    return warning


def _deliver(
    settings: Settings, database: Database, case: Case, structures: str, destination: Destination
) -> str | None:
    """Send the contours first: a destination that takes no registrations must still get them."""

    def store(data: bytes) -> str | None:
        return send(
            [data], settings.ae_title, Address.parse(destination.address), settings.tls_towards(destination)
        )

    rtstruct = database.files.get(structures)
    remarks = [store(with_keyholes(rtstruct) if destination.holes == "keyhole" else rtstruct)]
    for kind, wanted, file in (
        ("rigid", destination.rigid_reg, case.rigid_reg_file),
        ("deformable", destination.deformable_reg, case.deformable_reg_file),
    ):
        try:
            if wanted:
                remarks.append(
                    store(database.files.get(file)) if file else f"the case has no {kind} registration"
                )
        except (PeerError, InputError) as error:
            remarks.append(f"the {kind} registration was not delivered: {error}")
    return "; ".join(filter(None, remarks)) or None


def export(settings: Settings, database: Database, lease: jobs.Lease) -> None:
    with database.read() as session:
        row = session.get_one(Export, lease.subject_id)
        case, destination = row.case, settings.routes(row.case.series.sender).get(row.destination)
    if destination is None:
        raise InputError(f"the settings no longer route this sender to a destination {row.destination!r}")
    if row.address != destination.address and not destination.shadow:
        with database.write() as session:
            session.get_one(Export, row.id).address = destination.address
    began = time.monotonic()
    remark: str | None
    if destination.shadow:
        state, remark = ExportState.SHADOW, SHADOW_REMARK
    elif row.state is not ExportState.SENDING:  # withdrawn since it was claimed
        state, remark = row.state, None
    elif case.state is CaseState.NEEDS_REVIEW and destination.flagged == "hold":
        state, remark = ExportState.HELD, "the destination is now set to hold flagged cases"
    else:
        state, remark = ExportState.SENT, _deliver(settings, database, case, row.file, destination)
    seconds = time.monotonic() - began
    with database.write() as session:
        if isinstance(wanted := jobs.finish(session, lease, seconds), Export):
            move_export(session, wanted, state, remark)
