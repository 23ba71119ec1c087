"""Find cases and patients."""

from datetime import UTC, date, datetime, time, timedelta

from sqlalchemy import ColumnElement, Select, case, func, select
from sqlalchemy.orm import Session, joinedload, selectinload

from db.attention import OPEN_IDS, QUIET_IDS, urgency
from db.models import Case, Patient, Result, search_key


def midnight(day: date) -> datetime:
    """Return the start of a local day as the tables keep time."""
    return datetime.combine(day, time()).astimezone(UTC).replace(tzinfo=None)


def patients_matching(words: str) -> list[ColumnElement[bool]]:
    return [Patient.search.contains(word, autoescape=True) for word in search_key(words).split()]


def cases_matching(
    q: str, state: str | None, machine: str | None, since: date | None, until: date | None
) -> list[ColumnElement[bool]]:
    found: list[ColumnElement[bool]] = []
    if named := patients_matching(q):
        found.append(Case.patient_id.in_(select(Patient.id).where(*named)))
    if state:
        found.append(Case.state == state)
    if machine:
        found.append(Case.machine == machine)
    if since:
        found.append(Case.created_at >= midnight(since))
    if until:
        found.append(Case.created_at < midnight(until + timedelta(days=1)))
    return found


def listed(name: str) -> Select[int]:
    """Return the ids of the `open`, `quiet` or `all` list, in order.

    Of patients who may be on the couch, the one who has waited longest comes first.
    """
    if name == "open":
        rank = urgency()
        return (
            select(Case.id)
            .where(Case.id.in_(OPEN_IDS))
            .order_by(rank, case((rank == 1, -Case.id), else_=Case.id))
        )
    newest = select(Case.id).order_by(Case.id.desc())
    return newest.where(Case.id.in_(QUIET_IDS)) if name == "quiet" else newest


def with_urgency(ids: list[int]) -> Select[Case, int]:
    """Return cases with all that a row of the queue shows."""
    return (
        select(Case, urgency())
        .where(Case.id.in_(ids))
        .options(
            joinedload(Case.patient),
            joinedload(Case.series),
            joinedload(Case.result).load_only(Result.view),
            selectinload(Case.exports),
            selectinload(Case.alerts),
        )
    )


def machines(session: Session) -> list[str]:
    """Step through the index, where DISTINCT would read all of it."""
    found: list[str] = []
    while name := session.scalar(
        select(func.min(Case.machine)).where(Case.machine > (found[-1] if found else ""))
    ):
        found.append(name)
    return found
