"""A reviewer's verdict on one revision of a case, and the structure set that it releases."""

from dataclasses import dataclass, field
from datetime import datetime

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from couchside.dicom.own_sets import Pick, combine
from couchside.errors import InputError
from couchside.settings import Settings
from db import expected, transitions, views
from db.actions import Conflict, FieldError, lock_case, note, require_latest
from db.database import Database
from db.files import folder_of
from db.models import Case, CaseState, Decision, now

STATES = {"approve": CaseState.APPROVED, "edit": CaseState.RELEASED_FOR_EDITING, "reject": CaseState.REJECTED}
_WORST_APPROVABLE_LEVEL = 2


@dataclass(frozen=True)
class Verdict:
    """`review.schemas.Decide` describes the fields."""

    revision: int
    verdict: str
    choices: dict[str, str] = field(default_factory=dict)
    comment: str = ""
    level: int | None = None
    expected: list[str] = field(default_factory=list)
    confirm_stale: bool = False
    confirm_sent: bool = False

    @property
    def releases(self) -> bool:
        return self.verdict != "reject"

    @property
    def changes(self) -> dict[str, str]:
        return {name: kept for name, kept in self.choices.items() if kept != "result" and self.releases}


def verdicts(case: Case) -> list[str]:
    return [verdict for verdict, state in STATES.items() if transitions.can_move(case, state)]


def decide(database: Database, settings: Settings, case_id: int, actor: str, given: Verdict) -> None:
    """Record a verdict if the case is still as the reviewer saw it, and start its exports."""
    file = None
    # Writing the set takes a while, so it is done unlocked, and the case is then checked again.
    with database.read() as session:
        case = session.get_one(Case, case_id)
        _require_unchanged(case, given)
        _check_fields(case, given)
        if given.releases:
            require_latest(session, case, given.confirm_stale)
            file = database.files.put(
                folder_of(str(case.rtstruct_file)), _release(database, session, case, actor, given)
            )
    with database.write() as session:
        case = lock_case(session, case_id)
        _require_unchanged(case, given)
        stale = given.releases and require_latest(session, case, given.confirm_stale)
        values = {"revision": given.revision, "verdict": given.verdict, "choices": given.changes}
        values |= {"comment": given.comment.strip(), "level": given.level, "file": file}
        session.add(Decision(case_id=case_id, by=actor, **values))
        note(session, "decision", actor, case_id, stale=stale, **values)
        transitions.move_case(session, case, STATES[given.verdict], case.reasons)
        case.decided_at = case.decided_at or now()
        if given.releases:
            cause = "A reviewer has released other contours." if given.changes else None
            transitions.withdraw_exports(session, case, cause)
            case.released_file = file
            transitions.create_exports(session, case, settings)
            for name in dict.fromkeys(given.expected):
                expected.accept(session, case, name, actor)
        else:
            _reject(session, case, actor, given.confirm_sent)


def has_left(case: Case) -> bool:
    return any(transitions.may_have_left(export) for export in case.exports)


def _reject(session: Session, case: Case, actor: str, confirmed: bool) -> None:
    transitions.lock_exports(session, case)
    if has_left(case) and not confirmed:
        raise Conflict(
            "confirm_sent",
            f"case {case.id} has been sent, and cannot be recalled: delete it in the planning system",
        )
    transitions.withdraw_exports(session, case, "A reviewer rejected the case.")
    expected.withdraw_from(session, case, actor)


def _require_unchanged(case: Case, given: Verdict) -> None:
    if case.revision != given.revision:
        who = f", by {case.decisions[-1].by}" if case.decisions and case.state in STATES.values() else ""
        raise Conflict(
            "changed", f"case {case.id} has changed since you opened it: it is now {case.state}{who}"
        )
    if given.verdict not in verdicts(case):
        raise InputError(f"case {case.id} is {case.state}, so it cannot become {STATES[given.verdict]}")
    assert case.plan and case.plan.series
    # Intake supersedes the case a moment after such a slice is recorded.
    if (case.slices, case.plan.slices) != (case.series.slices, case.plan.series.slices):
        raise Conflict(
            "changed", f"more slices have arrived for case {case.id}, and a new case will replace it"
        )


def _check_fields(case: Case, given: Verdict) -> None:
    assert case.report
    entries = case.report["structures"]
    if not given.releases:
        if not given.comment.strip():
            raise FieldError("comment", "say why the case is rejected")
        if given.expected:
            raise FieldError("expected", "a change cannot be accepted on a case that is rejected")
        return
    if given.verdict == "approve" and (given.level or 0) > _WORST_APPROVABLE_LEVEL:
        raise FieldError(
            "level", "contours at this level cannot be approved: release them for editing, or reject"
        )
    for name, kept in given.choices.items():
        if name not in entries:
            raise FieldError(f"choices.{name}", "the plan has no such structure")
        if kept not in (allowed := views.options(case, name) or ["result", "leave_out"]):
            raise FieldError(f"choices.{name}", f"this can be {' or '.join(allowed)}")
    if all(
        not entry["exported_as"] or given.choices.get(name) == "leave_out" for name, entry in entries.items()
    ):
        raise FieldError("choices", "every structure is left out: reject the case instead")
    for name in given.expected:
        if name not in entries or not expected.can_expect(entries[name]):
            raise FieldError("expected", f"{name!r} is not flagged for its volume")
        if name in given.changes:
            raise FieldError("expected", f"the change in {name!r} is that of a contour that you did not keep")


def _release(database: Database, session: Session, case: Case, actor: str, given: Verdict) -> bytes:
    assert case.report
    picks = [
        Pick(
            entry["exported_as"],
            kept,
            None if kept == "result" else f"Rule: {kept}, chosen by {actor}; not scored",
        )
        for name, entry in case.report["structures"].items()
        if entry["exported_as"] and (kept := given.choices.get(name, "result")) != "leave_out"
    ]
    ways = {"result", *(pick.source for pick in picks)}
    sets = {way: database.files.get(str(views.set_file(case, way))) for way in ways}
    earlier = select(func.count()).select_from(Decision).join(Case).where(Case.series_id == case.series_id)
    number = session.scalars(earlier.where(Decision.file.is_not(None))).one() + 1
    status = ("OK" if given.verdict == "approve" else "EDIT") + (str(min(number, 99)) if number > 1 else "")
    when = case.series.scanned
    label = " ".join(filter(None, [when[4:8], when[8:], status]))
    return combine(sets, picks, label, _describe(case, actor, given))


def _describe(case: Case, actor: str, given: Verdict) -> str:
    """The most important comes first, since DICOM allows only so much."""
    assert case.report
    done = "Approved" if given.verdict == "approve" else "To be corrected before use. Released for editing"
    parts = [
        f"{done} by {actor} on {datetime.now():%Y-%m-%d %H:%M} (case {case.id}, revision {given.revision}).",
        "Made by Couchside, which is research software.",
        case.report["notice"],
    ]
    if given.level is not None:
        parts.append(f"TG-132 level {given.level}.")
    for kept, title in (
        ("leave_out", "Left out"),
        ("deform", "Only deformed"),
        ("rigid", "Only moved rigidly"),
    ):
        if names := [name for name, each in given.changes.items() if each == kept]:
            parts.append(f"{title}: {', '.join(names)}.")
    if given.comment.strip():
        parts.append(f"Comment: {given.comment}")
    if case.report["reasons"]:
        parts += ["It was flagged:", *case.report["reasons"]]
    return " ".join(parts)
