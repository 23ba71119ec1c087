"""The cases as a spreadsheet, and the audit trail."""

import json
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Annotated, Any

from fastapi import Query
from fastapi.responses import StreamingResponse
from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import joinedload, selectinload

from couchside.spreadsheet import csv_line
from db import queue, search, views
from db.database import Database
from db.models import AuditEvent, Case, Role
from review.access import Caller, Store, router_for
from review.downloads import audit, download, giving
from review.rows import event_row
from review.schemas import AuditQuery, CaseFilter, Event

ROUTERS = viewer, admin = router_for(Role.VIEWER), router_for(Role.ADMIN)
_BATCH = 200
_CASE_COLUMNS = (
    *("case", "received", "scanned", "patient_id", "patient_name", "machine", "state", "delivery"),
    *("decided_by", "tg132_level", "comment"),
)
_FIGURES = (
    *("role", "rule", "predicted_dice", "dice_lower_bound", "threshold", "volume_cc", "plan_volume_cc"),
    *("volume_change", "seen", "flagged"),
)
_MEASURED = ("predicted_dice", "dice_lower_bound", "volume_cc", "volume_change", "shift_mm")
_STRUCTURE_COLUMNS = (
    *("structure", "kept", *_FIGURES),
    *("shift_left_mm", "shift_posterior_mm", "shift_superior_mm", "true_dice"),
)


def _stamp(time: datetime) -> str:
    return f"{time:%Y-%m-%dT%H:%M:%S}Z"


def _csv(name: str, columns: Iterable[str], batches: Iterable[list[list[Any]]]) -> StreamingResponse:
    def chunks() -> Iterator[str]:
        yield "\ufeff" + csv_line(columns)  # without the mark, Excel misreads names beyond ASCII
        yield from ("".join(map(csv_line, rows)) for rows in batches)

    return StreamingResponse(chunks(), media_type="text/csv", headers=download(name))


def _case_lines(case: Case) -> Iterator[list[Any]]:
    last = case.decisions[-1] if case.decisions else None
    start: list[Any] = [
        case.id,
        _stamp(case.created_at),
        case.series.scanned,
        case.patient.dicom_id,
        case.patient.name,
    ]
    start += [case.machine, case.state, queue.delivery(case)]
    start += [last.by, last.level, last.comment] if last else [None] * 3
    entries = case.report["structures"] if case.report else {}
    true_dice = {row.name: row.true_dice for row in case.structures} if case.returned_id else {}
    for name, entry in entries.items():
        if (kept := views.kept(case, name)) != "result":  # the figures are not that contour's
            entry = entry | dict.fromkeys(_MEASURED)
        figures = [*(entry[key] for key in _FIGURES), *(entry["shift_mm"] or [None] * 3), true_dice.get(name)]
        yield [*start, name, kept, *figures, "; ".join(entry["reasons"]), " ".join(case.reasons)]
    if not entries:
        yield [*start, *[None] * (len(_STRUCTURE_COLUMNS) + 1), " ".join(case.reasons)]


def _case_batches(database: Database, filters: list[ColumnElement[bool]]) -> Iterator[list[list[Any]]]:
    """Each batch is a transaction of its own, so that a slow download holds nothing open."""
    query = select(Case).where(*filters).order_by(Case.id).limit(_BATCH)
    query = query.options(joinedload(Case.patient), joinedload(Case.series))
    query = query.options(*map(selectinload, (Case.result, Case.exports, Case.decisions)))
    last = 0
    while True:
        with database.read() as session:
            if not (cases := session.scalars(query.where(Case.id > last)).all()):
                return
            last, lines = cases[-1].id, [line for case in cases for line in _case_lines(case)]
        yield lines


@viewer.get("/cases.csv", **giving("text/csv"))
def export_cases(given: Annotated[CaseFilter, Query()], caller: Caller, database: Store) -> StreamingResponse:
    """A row for each structure of each case that fits, or one for a case with no result."""
    audit(database, "cases_exported", caller.name)
    batches = _case_batches(database, search.cases_matching(**given.model_dump()))
    return _csv("cases.csv", (*_CASE_COLUMNS, *_STRUCTURE_COLUMNS, "reasons", "case_reasons"), batches)


@admin.get("/audit")
def list_events(given: Annotated[AuditQuery, Query()], database: Store) -> list[Event]:
    """The audit trail, the newest first."""
    query = select(AuditEvent).order_by(AuditEvent.id.desc()).limit(given.limit)
    same = {"case_id": given.case, "event": given.event}
    query = query.filter_by(**{key: value for key, value in same.items() if value})
    if given.before:
        query = query.where(AuditEvent.id < given.before)
    with database.read() as session:
        return list(map(event_row, session.scalars(query)))


@admin.get("/audit.csv", **giving("text/csv"))
def export_events(caller: Caller, database: Store) -> StreamingResponse:
    """The whole audit trail, the newest first."""

    def batches() -> Iterator[list[list[Any]]]:
        before = None
        while events := list_events(AuditQuery(before=before, limit=1000), database):
            before = events[-1].id
            yield [
                [e.id, _stamp(e.at), e.event, e.case, e.actor, json.dumps(e.detail, ensure_ascii=False)]
                for e in events
            ]

    audit(database, "audit_exported", caller.name)
    return _csv("audit.csv", ("id", "at", "event", "case", "actor", "detail"), batches())
