"""What leaves as a record: the printable report, the audit trail, CSV, and cases for training."""

import base64
import hashlib
import io
import json
import zipfile
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from importlib.resources import files
from typing import Annotated, Any

import jinja2
from fastapi import Query
from fastapi.responses import HTMLResponse, StreamingResponse
from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import joinedload, selectinload

from couchside.spreadsheet import csv_line
from db import queue, search, views
from db.actions import note
from db.corrections import training_files
from db.database import Database
from db.models import AuditEvent, Case, Role, now
from review.access import Caller, Id, Store, router_for
from review.cases import download, giving
from review.guard import POLICY
from review.rows import case_detail, event_row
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
    *(
        "structure",
        "kept",
        *_FIGURES,
        "shift_left_mm",
        "shift_posterior_mm",
        "shift_superior_mm",
        "true_dice",
    ),
)
_STYLE = files("review").joinpath("report.css").read_text()
_STYLE_HASH = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
_PAGES = jinja2.Environment(
    loader=jinja2.PackageLoader("review", "."), autoescape=True, undefined=jinja2.StrictUndefined
)
_PAGES.filters |= {
    "local": lambda time: f"{time.replace(tzinfo=UTC).astimezone():%Y-%m-%d %H:%M:%S %Z}",
    "figure": lambda value, form: "" if value is None else format(value, form),
    "day": lambda d: f"{d[:4]}-{d[4:6]}-{d[6:8]} {d[8:10]}:{d[10:]}".strip("-: "),
}


def _stamp(time: datetime) -> str:
    return f"{time:%Y-%m-%dT%H:%M:%S}Z"


def _note(database: Database, event: str, actor: str, case_id: int | None = None) -> None:
    with database.write() as session:
        note(session, event, actor, case_id)


@viewer.get("/cases/{id}/report", response_class=HTMLResponse)
def report(id: Id, caller: Caller, database: Store) -> HTMLResponse:
    """A page to print or save, which needs no other file."""
    case = case_detail(database, id)
    with database.read() as session:
        stored = session.get_one(Case, id)
        source = {
            "file": stored.final_file,
            "models": (stored.report or {}).get("models"),
            "scan": stored.series.uid,
        }
    _note(database, "report_printed", caller.name, id)
    page = _PAGES.get_template("report.html").render(
        case=case, style=_STYLE, by=caller.name, now=now(), **source
    )
    return HTMLResponse(
        page, headers={"Content-Security-Policy": f"{POLICY}; style-src 'sha256-{_STYLE_HASH}'"}
    )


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
    _note(database, "cases_exported", caller.name)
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

    _note(database, "audit_exported", caller.name)
    return _csv("audit.csv", ("id", "at", "event", "case", "actor", "detail"), batches())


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

    _note(database, "corrections_exported", caller.name)
    return StreamingResponse(chunks(), media_type="application/zip", headers=download("corrections.zip"))
