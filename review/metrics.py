"""Figures for Prometheus. They are read from the database, so any web process tells of all hosts.

All are gauges over a recent window, since a count of rows would fall when a patient is deleted.
"""

import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import numpy as np
from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily as Gauge
from sqlalchemy import ColumnElement, func, or_, select
from sqlalchemy.orm import Session

from couchside.settings import Settings
from db.attention import OPEN_IDS
from db.database import Database
from db.files import has_room
from db.heartbeats import Service, missing_services
from db.models import (
    AuditEvent,
    Case,
    CaseState,
    Export,
    ExportState,
    Heartbeat,
    Instance,
    Patient,
    Refusal,
    Result,
    clock,
    now,
)
from db.transitions import NEEDS_PERSON

MEDIA_TYPE = "text/plain; version=0.0.4"
_HOUR, _DAY = 3600, 86400
_TIMED_CASES, _QUANTILES = 200, (0.5, 0.95)
_OPEN_STATES = (*sorted(NEEDS_PERSON), CaseState.QUEUED, CaseState.RUNNING)


def _gauge(name: str, meaning: str, values: Mapping[Any, float] | float | None, *labels: str) -> Gauge:
    """None leaves it without a sample. With several labels, a key is a tuple."""
    gauge = Gauge(f"couchside_{name}", meaning, labels=labels)
    for key, value in (values if isinstance(values, Mapping) else {(): values}).items():
        if value is not None:
            gauge.add_metric(list(map(str, key if isinstance(key, tuple) else [key])), value)
    return gauge


def _age(moment: datetime | None) -> float:
    return max((now() - moment).total_seconds(), 0) if moment else 0


def _waiting(session: Session, settings: Settings) -> Iterator[Gauge]:
    since = func.coalesce(Case.finished_at, Case.matched_at, Case.created_at)
    live = Case.id.in_(OPEN_IDS), ~Case.historic
    query = select(Case.state, func.count(), func.min(since)).where(*live).group_by(Case.state)
    found = {state: (count, oldest) for state, count, oldest in session.execute(query)}
    rows = {state: found.get(state, (0, None)) for state in _OPEN_STATES}
    counts, ages = {k: count for k, (count, _) in rows.items()}, {k: _age(at) for k, (_, at) in rows.items()}
    yield _gauge("open_cases", "Open cases, but for old imports and the quiet list.", counts, "state")
    yield _gauge("oldest_case_seconds", "How long the oldest of those has waited.", ages, "state")
    due = session.scalar(select(func.min(Patient.due_at)))
    yield _gauge("intake_delay_seconds", "How long received objects have waited to be sorted.", _age(due))

    leaving = Export.state.in_([ExportState.PENDING, ExportState.SENDING])
    exports = select(Export.destination, func.count()).join(Case).group_by(Export.destination)
    failed = exports.where(or_(Export.state == ExportState.FAILED, leaving & Export.failing), ~Case.dismissed)
    for name, meaning, some in (
        ("pending_exports", "Exports that are still being tried.", exports.where(leaving)),
        ("failed_exports", "Exports whose last attempt failed, unless they were dismissed.", failed),
    ):
        values = dict.fromkeys(settings.all_destinations, 0) | dict(session.execute(some).all())
        yield _gauge(name, meaning, values, "destination")


def _quantiles(values: Sequence[float]) -> dict[float, float]:
    return dict(zip(_QUANTILES, np.quantile(values, _QUANTILES).tolist(), strict=True)) if values else {}


def _last_day(session: Session) -> Iterator[Gauge]:
    query = select(Case.id, Case.machine, Case.flagged).where(
        Case.created_at > now(-_DAY), Case.finished_at.is_not(None), ~Case.historic
    )
    cases = session.execute(query.order_by(Case.created_at)).all()
    counts, flagged = Counter(c.machine for c in cases), Counter(c.machine for c in cases if c.flagged)
    rates = {machine: flagged[machine] / count for machine, count in counts.items()}
    yield _gauge("day_cases", "Live cases of the last 24 hours that got a result.", counts, "machine")
    yield _gauge("day_flagged_ratio", "The share of those that was flagged.", rates, "machine")

    newest, stages = cases[-_TIMED_CASES:], defaultdict(list)
    times = select(Result.report["seconds"]).where(Result.case_id.in_([c.id for c in newest]))
    for seconds in session.scalars(times):
        for stage, value in (seconds or {}).items():
            stages[stage].append(value)
    by_stage = {(stage, q): v for stage, values in stages.items() for q, v in _quantiles(values).items()}
    yield _gauge("stage_seconds", "Stage times of the newest 200 of those.", by_stage, "stage", "share")

    last_slice = select(func.max(Instance.received_at)).filter_by(series_id=Case.series_id).scalar_subquery()
    passed = [c.id for c in newest if not c.flagged]
    # Asked by case alone: given the event too, SQLite can read every export's instead.
    first_sent = select(func.min(AuditEvent.at).filter(AuditEvent.event == "export_sent"))
    pairs = select(last_slice, first_sent.where(AuditEvent.case_id == Case.id).scalar_subquery())
    rows = session.execute(pairs.select_from(Case).where(Case.id.in_(passed)))
    waits = [(end - start).total_seconds() for start, end in rows if start and end]
    meaning = "From the last slice to the first delivery, for those of them that passed."
    yield _gauge("delivery_seconds", meaning, _quantiles(waits), "share")


def _count(session: Session, *where: ColumnElement[bool]) -> int:
    return session.scalars(select(func.count()).where(*where)).one()


def _health(session: Session, database: Database) -> Iterator[Gauge]:
    yield _gauge("build_info", "The release of this web process.", {version("couchside"): 1}, "version")
    alive = Counter(session.scalars(select(Heartbeat.service).where(Heartbeat.expires_at > clock())))
    processes = {service: alive[service] for service in Service}
    yield _gauge("service_processes", "Processes that are alive, on all hosts.", processes, "service")
    yield _gauge("ready", "1 if /readyz answers 200.", not missing_services(database))
    disk = shutil.disk_usage(database.files.root)
    yield _gauge("disk_free_bytes", "Free space for the data folder.", disk.free)
    yield _gauge("disk_size_bytes", "The size of its file system.", disk.total)
    yield _gauge("disk_full", "1 if the listener refuses objects for it.", not has_room(database.files.root))
    refusals = _count(session, Refusal.at > now(-_HOUR))
    yield _gauge("hour_refusals", "Objects and senders that were refused in the last hour.", refusals)
    problems = _count(session, AuditEvent.event == "alert", AuditEvent.at > now(-_HOUR))
    yield _gauge(
        "hour_problems", "Alerts in the last hour, such as of sent contours that are void.", problems
    )


def _upkeep(session: Session) -> Iterator[Gauge]:
    for name, event, key, meaning in (
        ("backup", "backup_made", "damaged", "Stored files that it found missing or damaged."),
        ("constancy", "constancy_checked", "deviations", "Its figures that were out of tolerance."),
    ):
        last = session.scalar(
            select(AuditEvent).filter_by(event=event).order_by(AuditEvent.id.desc()).limit(1)
        )
        at = last.at.replace(tzinfo=UTC).timestamp() if last else 0
        yield _gauge(f"last_{name}_timestamp_seconds", f"When the last {name} run ended, or 0.", at)
        yield _gauge(f"last_{name}_{key}", meaning, last.detail[key] if last else None)


@dataclass(frozen=True)
class _Collector:
    database: Database
    settings: Settings

    def collect(self) -> Iterator[Gauge]:
        with self.database.read() as session:
            yield from _health(session, self.database)
            yield from _waiting(session, self.settings)
            yield from _last_day(session)
            yield from _upkeep(session)


def exposition(database: Database, settings: Settings) -> bytes:
    return generate_latest(_Collector(database, settings))
