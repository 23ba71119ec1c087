"""Changes in volume that a reviewer has accepted for a course, such as a shrinking parotid's."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from couchside.errors import InputError
from couchside.report import Report, case_reason
from db.actions import note
from db.database import Database
from db.models import Case, ExpectedChange

_CHECK = "volume"
_SLACK = 0.05  # of the planned volume, so that the noise between two days does not count as growth


class Accepted(NamedTuple):
    volume_change: float
    case_id: int


def can_expect(entry: Mapping[str, Any]) -> bool:
    return _CHECK in entry["failed_checks"]


def limit(accepted: Accepted | ExpectedChange) -> float:
    return round(accepted.volume_change + math.copysign(_SLACK, accepted.volume_change), 3)


def standing(session: Session, structure_set_id: int) -> dict[str, ExpectedChange]:
    query = select(ExpectedChange).filter_by(structure_set_id=structure_set_id, withdrawn=False)
    return {each.structure: each for each in session.scalars(query)}


def accepted_for(session: Session, structure_set_id: int) -> dict[str, Accepted]:
    return {n: Accepted(e.volume_change, e.case_id) for n, e in standing(session, structure_set_id).items()}


def accept(session: Session, case: Case, name: str, actor: str) -> None:
    assert case.plan and case.report
    key = {"structure_set_id": case.plan.structure_set_id, "structure": name}
    change = case.report["structures"][name]["volume_change"]
    session.execute(update(ExpectedChange).filter_by(**key).values(withdrawn=True))
    session.add(ExpectedChange(**key, case_id=case.id, volume_change=change, by=actor))
    note(session, "change_accepted", actor, case.id, structure=name, volume_change=change)


def withdraw(database: Database, expected_id: int, actor: str) -> None:
    with database.write() as session:
        if (accepted := session.get(ExpectedChange, expected_id)) is None or accepted.withdrawn:
            raise InputError(f"there is no accepted change {expected_id}")
        _withdraw(session, accepted, actor)


def withdraw_from(session: Session, case: Case, actor: str) -> None:
    """What was accepted on a case falls when the case is rejected."""
    for accepted in session.scalars(select(ExpectedChange).filter_by(case_id=case.id, withdrawn=False)).all():
        _withdraw(session, accepted, actor)


def _withdraw(session: Session, accepted: ExpectedChange, actor: str) -> None:
    accepted.withdrawn = True
    note(session, "change_withdrawn", actor, accepted.case_id, structure=accepted.structure)


def excuse(report: Report, accepted: Mapping[str, Accepted]) -> None:
    """Turn each flag for a change that is within what was accepted into a note."""
    for name, entry in report.structures.items():
        if name not in accepted or _CHECK not in entry.failed_checks:
            continue
        source = (
            f"the {abs(accepted[name].volume_change):.0%} that was accepted in case {accepted[name].case_id}"
        )
        if not 0 < (entry.volume_change or 0) / limit(accepted[name]) <= 1:
            entry.notes.append(f"its change in volume is beyond {source}")
            continue
        reason = entry.reasons.pop(entry.failed_checks.index(_CHECK))
        entry.failed_checks.remove(_CHECK)
        report.reasons.remove(case_reason(name, reason))
        entry.notes.append(f"{reason}, in line with {source}")
        entry.flagged = bool(entry.reasons)
