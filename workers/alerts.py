"""Tell the webhook of each case that needs a person, and again until a reviewer opens it."""

import json
import logging
import urllib.request
from http.client import HTTPException

from sqlalchemy import select
from sqlalchemy.orm import Session

from couchside.settings import Settings
from db.attention import URGENCIES, urgency
from db.database import Database
from db.models import Alert, Case, CaseState, now
from db.transitions import raise_alert

log = logging.getLogger(__name__)
MAX_ALERTS = 10
_NEEDS = {
    CaseState.NEEDS_REVIEW: "needs review",
    CaseState.FAILED: "has failed",
    CaseState.WAITING_FOR_PLAN: "waits for its plan",
    CaseState.WAITING_FOR_SCAN: "has an incomplete scan",
}


def _take(session: Session, alert_id: int, settings: Settings) -> dict[str, object] | None:
    """Return the message of an alert that is still due and true. Reasons stay out: they can quote a plan."""
    alert = session.get(Alert, alert_id, with_for_update=True)
    if alert is None or alert.due_at is None or alert.due_at > now():
        return None
    case, rank = session.execute(select(Case, urgency()).where(Case.id == alert.case_id)).one()
    alert.due_at = None
    if alert.opened or alert is not case.alerts[-1] or URGENCIES[rank] not in ("now", "soon"):
        return None
    alert.times += 1
    if alert.times < MAX_ALERTS and URGENCIES[rank] == "now":
        alert.due_at = now(settings.remind_seconds)
    url, need = f"{settings.page_url}/#/cases/{case.id}", _NEEDS.get(case.state, "could not be delivered")
    text = f"Couchside: case {case.id} {need}{', and no one has opened it' * (alert.times > 1)}. {url}"
    return {"text": text, "case": case.id, "state": case.state, "reminder": alert.times - 1, "url": url}


def send_alerts(settings: Settings, database: Database) -> None:
    with database.read() as session:
        due = session.execute(select(Alert.id, Alert.case_id).where(Alert.due_at <= now())).all()
    for alert_id, case_id in sorted(due):
        with database.write() as session:
            message = _take(session, alert_id, settings)
        if message and settings.webhook_url and (cause := _post(settings.webhook_url, message)):
            log.warning("%s", cause, extra={"case": case_id})
            with database.write() as session:
                raise_alert(session, cause, case_id)


def _post(url: str, message: dict[str, object]) -> str | None:
    """Return why it failed, if it did, without the URL, which often holds a secret."""
    try:
        request = urllib.request.Request(
            url, json.dumps(message).encode(), {"Content-Type": "application/json"}
        )
        urllib.request.urlopen(request, timeout=5).close()
    except (OSError, HTTPException, ValueError) as error:
        return f"The webhook did not take the alert ({getattr(error, 'code', type(error).__name__)})."
    return None
