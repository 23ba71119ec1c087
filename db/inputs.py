"""Load the stored objects that a plan or a case was made from."""

import io
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from sqlalchemy import select
from sqlalchemy.orm import Session

from couchside.dicom.framing import parse
from couchside.dicom.objects import Header, Kind
from couchside.dicom.series import Objects, stack
from couchside.errors import IncompleteSeriesError
from db.database import Database
from db.models import Instance, Patient, Series

Stored = dict[str, Header]
"""Objects by their files."""


def slice_headers(session: Session, series: Series) -> list[Header]:
    return list(
        map(Header.from_json, session.scalars(select(Instance.header).filter_by(series_id=series.id)))
    )


def without_gaps(headers: Sequence[Header]) -> list[int]:
    """Return the indices of all slices or, if they have gaps, of their longest unbroken run."""
    try:
        stack(headers)
    except IncompleteSeriesError:
        planes = np.array([header.plane[:9] for header in headers])
        heights = planes[:, :3] @ np.cross(planes[0, 3:6], planes[0, 6:9])
        order = np.argsort(heights)
        steps = np.diff(heights[order])
        runs = np.split(order, np.flatnonzero(steps > 1.5 * steps.min(initial=np.inf)) + 1)
        return max(runs, key=len).tolist()
    return list(range(len(headers)))


def slice_objects(session: Session, series: Series, slices: int) -> Stored:
    """Return what to read of a series as it stood when it had this many slices."""
    query = select(Instance.file, Instance.header).filter_by(series_id=series.id).order_by(Instance.id)
    rows = [(row.file, Header.from_json(row.header)) for row in session.execute(query)]
    rows = rows[: sum(total <= slices for total in accumulate(header.frames for _, header in rows))]
    if series.accepted_slices == slices:
        return dict(rows[i] for i in without_gaps([header for _, header in rows]))
    return dict(rows)


def slice_files(session: Session, series: Series, slices: int) -> list[str]:
    return list(slice_objects(session, series, slices))


def registrations(session: Session, cbct: Header) -> Stored:
    """Return those that may hold this scan's couch match, oldest first."""
    query = select(Instance).join(Patient).filter_by(dicom_id=cbct.identity.patient_id)
    return {
        instance.file: header
        for instance in session.scalars(query.where(Instance.kind == Kind.REGISTRATION).order_by(Instance.id))
        if not (header := Header.from_json(instance.header)).ours
        and (cbct.frame_uid in header.refers_to or cbct.series_uid in header.series_uids)
    }


def read_objects(database: Database, objects: Stored) -> Objects:
    """A file that has its checksum has the header that it was recorded with."""
    return [(parse(io.BytesIO(database.files.get(file)))[0], header) for file, header in objects.items()]
