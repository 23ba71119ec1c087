"""Take in a folder or a zip as if it had been sent."""

from collections.abc import Iterator
from pathlib import Path

from couchside.dicom.folders import walk
from couchside.dicom.objects import Kind
from db.arrivals import record_fetch
from dicom_listener.inbox import Inbox
from dicom_listener.transfer import Outcome, Transfer


def import_files(inbox: Inbox, path: Path, sender: str) -> Iterator[tuple[str, Outcome]]:
    """Yield each object's name and fate.

    Nothing is recorded before the end, so that no scan is matched while a second plan is still to
    be read. Each folder is one transfer: an unreadable file casts doubt only on the series beside it.
    """
    transfers: dict[Path, Transfer] = {}
    marked, clean = set(), False
    try:
        for name, data in walk(path):
            outcome = transfers.setdefault(Path(name).parent, Transfer(inbox, sender)).store([data])
            if (header := outcome.header) and header.kind is Kind.CT and header.series_uid not in marked:
                record_fetch(inbox.database, header.series_uid)
                marked.add(header.series_uid)
            yield name, outcome
        clean = True
    finally:
        for transfer in transfers.values():
            transfer.end(clean, 0)
