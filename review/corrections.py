"""The contours that came back from the planning system."""

import io
import zipfile
from collections.abc import Iterator
from typing import Annotated

from fastapi import Query
from fastapi.responses import StreamingResponse
from sqlalchemy import select
from sqlalchemy.orm import joinedload

from db.corrections import RETURNED, training_files
from db.models import Case, Role, StructureResult
from review.access import Caller, Store, router_for
from review.downloads import audit, download, giving
from review.rows import patient_row
from review.schemas import Correction

ROUTERS = viewer, admin = router_for(Role.VIEWER), router_for(Role.ADMIN)


@viewer.get("/corrections")
def list_corrections(
    database: Store, limit: Annotated[int, Query(ge=1, le=20000)] = 2000
) -> list[Correction]:
    """True against predicted Dice for each organ and target that came back, the newest case first."""
    query = select(StructureResult, Case).join(Case).where(*RETURNED, StructureResult.true_dice.is_not(None))
    query = query.options(joinedload(Case.patient), joinedload(Case.series))
    with database.read() as session:
        return [
            Correction(
                case=case.id,
                patient=patient_row(case.patient),
                scanned=case.series.scanned,
                received=case.created_at,
                structure=row.name,
                **{
                    key: getattr(row, key)
                    for key in ("true_dice", "predicted_dice", "dice_lower_bound", "threshold", "edited")
                },
            )
            for row, case in session.execute(query.order_by(Case.id.desc(), StructureResult.id).limit(limit))
        ]


class _Pipe(io.BytesIO):
    """A file with no position, which has `zipfile` write each byte once and in order."""

    def tell(self) -> int:
        raise io.UnsupportedOperation

    def drain(self) -> bytes:
        data = self.getvalue()
        self.truncate(self.seek(0))
        return data


@admin.get("/corrections.zip", **giving("application/zip"))
def export_corrections(caller: Caller, database: Store) -> StreamingResponse:
    """The plans, CBCTs and corrected contours of the cases that came back edited. They are not anonymised."""

    def chunks() -> Iterator[bytes]:
        pipe = _Pipe()
        with zipfile.ZipFile(pipe, "w") as archive:
            for path, data in training_files(database):
                archive.writestr(f"cases/{path}", data)
                yield pipe.drain()
        yield pipe.drain()

    audit(database, "corrections_exported", caller.name)
    return StreamingResponse(chunks(), media_type="application/zip", headers=download("corrections.zip"))
