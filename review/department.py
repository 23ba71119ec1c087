"""The department's figures."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import UTC, date, timedelta
from typing import Annotated, Any, TypeVar

import numpy as np
from fastapi import Query
from sqlalchemy import select

from db.models import Case, CaseState, Role
from db.search import midnight
from review.access import Store, router_for
from review.schemas import DayFigures, Department, Figures, MachineFigures

ROUTERS = (viewer,) = (router_for(Role.VIEWER),)
Key = TypeVar("Key", str, date)


def _figures(cases: Sequence[Any]) -> dict[str, Any]:
    def quantile(values: list[float], share: float) -> float | None:
        return round(float(np.quantile(values, share)), 1) if values else None

    flagged, scores = [c for c in cases if c.flagged], [c.mean_dice for c in cases if c.mean_dice is not None]
    seconds = [(c.finished_at - c.matched_at).total_seconds() for c in cases]
    reviews = [(c.decided_at - c.finished_at).total_seconds() for c in flagged if c.decided_at]
    return {
        "cases": len(cases),
        "flagged": len(flagged),
        "flag_rate": round(len(flagged) / len(cases), 4) if cases else None,
        "median_seconds": quantile(seconds, 0.5),
        "p95_seconds": quantile(seconds, 0.95),
        "median_review_seconds": quantile(reviews, 0.5),
        "mean_dice": round(float(np.mean(scores)), 4) if scores else None,
    }


def _grouped(cases: Sequence[Any], key: Callable[[Any], Key]) -> list[tuple[Key, list[Any]]]:
    groups: dict[Key, list[Any]] = defaultdict(list)
    for case in cases:
        groups[key(case)].append(case)
    return sorted(groups.items())


def _by_day(cases: Sequence[Any]) -> list[DayFigures]:
    days = _grouped(cases, lambda case: case.created_at.replace(tzinfo=UTC).astimezone().date())
    return [DayFigures(day=day, **_figures(group)) for day, group in days]


@viewer.get("/department")
def department(database: Store, days: Annotated[int, Query(ge=1, le=731)] = 90) -> Department:
    """Flag rate, latency and mean score of the last days, in all, by day and by machine."""
    times = Case.created_at, Case.matched_at, Case.finished_at, Case.decided_at
    query = select(*times, Case.machine, Case.flagged, Case.mean_dice).where(
        Case.created_at >= midnight(date.today() - timedelta(days - 1)),
        Case.finished_at.is_not(None),
        Case.state != CaseState.SUPERSEDED,
        ~Case.historic,
    )
    with database.read() as session:
        cases = session.execute(query).all()
    machines = [
        MachineFigures(machine=machine, days=_by_day(group), **_figures(group))
        for machine, group in _grouped(cases, lambda case: case.machine)
    ]
    return Department(total=Figures(**_figures(cases)), days=_by_day(cases), machines=machines)
