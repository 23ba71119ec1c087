"""Which cases need a person, how urgently, and what that person can do."""

from sqlalchemy import ColumnElement, Select, and_, case, or_, select, union

from db.models import Case, CaseState, Export, ExportState, SeriesState, ViewState, now
from db.transitions import HELD, NEEDS_PERSON

URGENCIES = ("now", "soon", "working", "none")
_ON_THE_COUCH_SECONDS = 2 * 3600
_STUCK = (ExportState.FAILED, ExportState.HELD)
_LEAVING = (ExportState.PENDING, ExportState.SENDING)
_COMPUTING = (CaseState.QUEUED, CaseState.RUNNING)
_QUIET = or_(Case.planless, Case.dismissed)


def _unfinished(quiet: ColumnElement[bool]) -> Select[int]:
    """Each half has an index, so this takes no longer with many finished cases."""
    by_state = select(Case.id).where(Case.state.in_([*NEEDS_PERSON, *_COMPUTING]), quiet)
    by_export = select(Case.id).join(Export).where(Export.state.in_([*_STUCK, *_LEAVING]), quiet)
    return select(union(by_state, by_export).subquery().c.id)


OPEN_IDS, QUIET_IDS = _unfinished(~_QUIET), _unfinished(_QUIET)


def urgency() -> ColumnElement[int]:
    """Return a case's index in `URGENCIES`."""
    unsent = select(Export.case_id).where(Export.state.in_([*_STUCK, *_LEAVING]))
    stuck = unsent.where(or_(Export.state.in_(_STUCK), Export.failing))
    needy = or_(Case.state.in_(NEEDS_PERSON), Case.id.in_(stuck))
    live = and_(~Case.historic, Case.stale_by.is_(None), Case.created_at > now(-_ON_THE_COUCH_SECONDS))
    working = or_(Case.state.in_(_COMPUTING), Case.id.in_(unsent))
    return case((_QUIET, 3), (and_(needy, live), 0), (needy, 1), (working, 2), else_=3)


def remedies(case: Case) -> list[str]:
    """Return the acts that could move a case on, the likeliest first."""
    stuck = any(export.state in _STUCK or export.failing for export in case.final_exports)
    possible = {
        "review": case.state is CaseState.NEEDS_REVIEW,
        "choose": case.state is CaseState.WAITING_FOR_PLAN and not case.planless,
        "accept": case.state is CaseState.WAITING_FOR_SCAN and case.series.state is SeriesState.INCOMPLETE,
        "retry": (case.state is CaseState.FAILED and case.series.state is not SeriesState.UNUSABLE)
        or (case.result is not None and case.result.view is ViewState.FAILED),
        "resend": stuck,
        "dismiss": (case.state in (*HELD, CaseState.FAILED) or (stuck and case.state not in NEEDS_PERSON))
        and not (case.planless or case.dismissed),
    }
    return [remedy for remedy, fits in possible.items() if fits]
