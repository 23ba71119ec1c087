"""Load the stored objects that a plan or a case was made from."""

import io

from sqlalchemy import select
from sqlalchemy.orm import Session

from couchside.dicom.inputs import Objects
from couchside.dicom.objects import read_object
from db.database import Database
from db.models import Instance


def slice_files(session: Session, series_id: int | None, slices: int) -> list[str]:
    """Return the files of a series as it stood when it had this many slices."""
    query = select(Instance.file).where(Instance.series_id == series_id).order_by(Instance.id)
    return list(session.scalars(query.limit(slices)))


def read_objects(database: Database, files: list[str]) -> Objects:
    return [read_object(io.BytesIO(database.files.get(file))) for file in files]
