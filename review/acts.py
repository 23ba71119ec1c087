"""What a person does about a case. Each answers with the case as it then is."""

from typing import Annotated

from fastapi import Depends
from sqlalchemy import update

from db import actions, choices, decisions, views
from db.models import Alert, Case, Role, Series
from review.access import Caller, Configuration, Id, Store, found, router_for
from review.rows import case_detail
from review.schemas import CaseDetail, ChoosePlan, Decide, Dismiss, Resend

ROUTERS = viewer, reviewer = router_for(Role.VIEWER), router_for(Role.REVIEWER)


def _case(id: Id, database: Store) -> Case:
    with database.read() as session:
        return found(session, Case, id)


Named = Annotated[Case, Depends(_case)]


@viewer.post("/cases/{id}/opened", status_code=204)
def mark_opened(id: Id, caller: Caller, database: Store) -> None:
    """Audit the look, and hurry the case's view. A reviewer's look ends the reminders."""
    with database.write() as session:
        found(session, Case, id)
        actions.note(session, "case_opened", caller.name, id)
        views.hurry_view(session, id)
        if caller.may(Role.REVIEWER):
            session.execute(update(Alert).filter_by(case_id=id).values(opened=True))


@reviewer.post("/cases/{id}/decision")
def decide(
    case: Named, given: Decide, caller: Caller, database: Store, settings: Configuration
) -> CaseDetail:
    """Approve, release for editing, or reject the revision that the reviewer saw."""
    decisions.decide(database, settings, case.id, caller.name, decisions.Verdict(**given.model_dump()))
    return case_detail(database, case.id)


@reviewer.post("/cases/{id}/choose")
def choose_plan(case: Named, given: ChoosePlan, caller: Caller, database: Store) -> CaseDetail:
    """Give a held case its plan."""
    choices.choose_plan(database, case.id, given.plan, caller.name)
    return case_detail(database, case.id)


@reviewer.post("/cases/{id}/accept")
def accept_scan(case: Named, caller: Caller, database: Store) -> CaseDetail:
    """Use the case's incomplete CBCT as it stands. Its result is flagged."""
    actions.accept_series(database, case.series_id, caller.name)
    return case_detail(database, case.id)


@reviewer.post("/series/{id}/accept", status_code=204)
def accept_series(id: Id, caller: Caller, database: Store) -> None:
    """Use an incomplete planning CT as it stands. Its results are flagged."""
    with database.read() as session:
        found(session, Series, id)
    actions.accept_series(database, id, caller.name)


@reviewer.post("/cases/{id}/retry")
def retry(case: Named, caller: Caller, database: Store) -> CaseDetail:
    """Try a failed case, or its failed view, again."""
    actions.retry_case(database, case.id, caller.name)
    return case_detail(database, case.id)


@reviewer.post("/cases/{id}/resend")
def resend(case: Named, caller: Caller, database: Store, given: Resend | None = None) -> CaseDetail:
    """Send the final set again, or now if it was held. This never releases a flagged case."""
    given = given or Resend()
    actions.resend_case(database, case.id, caller.name, given.destination, given.confirm_stale)
    return case_detail(database, case.id)


@reviewer.post("/cases/{id}/dismiss")
def dismiss(case: Named, caller: Caller, database: Store, given: Dismiss | None = None) -> CaseDetail:
    """Move a held, failed or undelivered case to the quiet list."""
    actions.dismiss_case(database, case.id, caller.name, given.comment if given else "")
    return case_detail(database, case.id)
