"""What a person can do about a case. Each act is audited under the actor's name.

An act that cannot be done raises an `InputError` that says why, and changes nothing. Intake and the
workers carry on from what is recorded here.
"""

from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from couchside.dicom.series import stack
from couchside.errors import InputError
from db.arrivals import wake
from db.attention import remedies
from db.database import Database
from db.inputs import slice_headers, without_gaps
from db.models import (
    AuditEvent,
    Case,
    CaseState,
    ExportState,
    Instance,
    Patient,
    Plan,
    PlanState,
    Series,
    SeriesState,
    ViewState,
)
from db.repairs import try_again
from db.same_day import later_scan
from db.transitions import lock_exports, start_export
from db.views import queue_view


class Conflict(InputError):
    """The act needs a fresh look, or a confirmation. `code` says which, for programs."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class FieldError(InputError):
    def __init__(self, field: str, message: str) -> None:
        super().__init__(f"{field}: {message}")
        self.field = field


def note(session: Session, event: str, actor: str, case_id: int | None = None, **detail: Any) -> None:
    if not actor.strip():
        raise InputError("the name of whoever does this is needed")
    session.add(AuditEvent(event=event, case_id=case_id, detail={"actor": actor.strip(), **detail}))


def lock_case(session: Session, case_id: int, *states: CaseState) -> Case:
    """Lock a case, which must be in one of `states` if any are given, after its patient, as intake does."""
    dicom_id = session.scalar(select(Patient.dicom_id).join(Series).join(Case).where(Case.id == case_id))
    if dicom_id is None:
        raise InputError(f"there is no case {case_id}")
    wake(session, dicom_id)
    case = session.get_one(Case, case_id, with_for_update={"key_share": True})
    if states and case.state not in states:
        raise InputError(f"case {case_id} is {case.state}, and this is for one that is {' or '.join(states)}")
    return case


def require_latest(session: Session, case: Case, confirmed: bool) -> bool:
    """Return whether the patient was scanned again that day, which a release must confirm."""
    stale = later_scan(session, case.series) is not None
    if stale and not confirmed:
        raise Conflict("confirm_stale", f"case {case.id} is stale: the patient was scanned again that day")
    return stale


def accept_series(database: Database, series_id: int, actor: str) -> None:
    """Use an incomplete CBCT or planning CT as it stands. Every result from it is flagged.

    Of a series with gaps, the longest unbroken run of slices is used.
    """
    with database.write() as session:
        if (series := session.get(Series, series_id)) is None:
            raise InputError(f"there is no series {series_id}")
        wake(session, series.patient.dicom_id)
        session.refresh(series)
        if series.state is not SeriesState.INCOMPLETE:
            raise InputError(f"the series is {series.state}, and only an incomplete one can be accepted")
        headers = slice_headers(session, series)
        try:
            stack([headers[i] for i in without_gaps(headers)])
        except InputError as error:
            raise InputError(f"too little of the series is unbroken: {error}") from None
        series.accepted_slices = series.slices
        case_id = session.scalar(select(Case.id).filter_by(series=series, state=CaseState.WAITING_FOR_SCAN))
        note(session, "series_accepted", actor, case_id, series=series_id, reason=series.reason)


def retry_case(database: Database, case_id: int, actor: str) -> None:
    """Match and compute a failed case again, and prepare again any plan of its patient that failed.

    Of a case with a result, only a failed view is made again.
    """
    with database.write() as session:
        if (case := lock_case(session, case_id)).result and case.result.view is ViewState.FAILED:
            note(session, "view_retried", actor, case_id)
            return queue_view(session, case, urgent=True)
        case = lock_case(session, case_id, CaseState.FAILED, CaseState.WAITING_FOR_PLAN)
        if case.series.state is SeriesState.UNUSABLE:
            raise InputError(f"trying again cannot help: {case.series.reason}")
        query = select(Plan).join(Instance, Plan.structure_set).join(Patient)
        query = query.where(
            Patient.dicom_id == case.series.patient.dicom_id, Plan.state == PlanState.UNUSABLE
        )
        failed = session.scalars(query.with_for_update(key_share=True, of=Plan)).all()
        if case.state is not CaseState.FAILED and not failed:
            raise InputError(f"case {case_id} has not failed: it waits for its plan")
        note(session, "case_retried", actor, case_id)
        try_again(session, failed, [case])


def resend_case(
    database: Database, case_id: int, actor: str, destination: str | None = None, confirm_stale: bool = False
) -> list[str]:
    """Send a case's exports again, or those that were held, and return their addresses.

    `destination` names one, as the settings do. This never releases a flagged case, and shadow mode
    still sends nothing.
    """
    with database.write() as session:
        case = lock_case(session, case_id)
        if case.state in (CaseState.SUPERSEDED, CaseState.REJECTED):
            raise InputError(f"case {case_id} is {case.state}, so its contours must not be sent")
        exports = [
            each
            for each in lock_exports(session, case)
            if each.file == case.final_file and destination in (None, each.destination)
        ]
        if not exports:
            raise InputError(
                f"case {case_id} is {case.state}, and has no export{' there' * bool(destination)}"
            )
        idle = [
            each
            for each in exports
            if each.state is not ExportState.SENDING
            and (each.failing or each.state is not ExportState.PENDING)
        ]
        if not idle:
            raise InputError(f"case {case_id} is being sent already")
        require_latest(session, case, confirm_stale)
        case.dismissed = False
        for export in idle:
            note(session, "export_resent", actor, case_id, destination=export.address)
            start_export(session, export)
        return [export.address for export in idle]


def dismiss_case(database: Database, case_id: int, actor: str, comment: str) -> None:
    """Move a held, failed or undelivered case to the quiet list, until something about it changes."""
    with database.write() as session:
        case = lock_case(session, case_id)
        if "dismiss" not in remedies(case):
            raise InputError(f"case {case_id} is not held, failed or undelivered, or is quiet already")
        case.dismissed = True
        note(session, "case_dismissed", actor, case_id, comment=comment)
