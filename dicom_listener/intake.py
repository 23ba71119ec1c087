"""Turn what a patient has in the database into plans and cases.

Each look starts from the stored facts alone, so the order of arrival does not matter, and a
restart loses nothing.
"""

import logging

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from couchside.dicom.inputs import belongs_to, plan_reasons
from couchside.dicom.objects import OUR_MODEL, Header, Kind
from couchside.errors import InputError
from couchside.settings import Settings
from db import transitions
from db.arrivals import lock_patients
from db.database import Database
from db.models import (
    AuditEvent,
    Case,
    CaseState,
    Instance,
    Patient,
    Plan,
    PlanState,
    Series,
    SeriesRole,
    SeriesState,
    now,
)
from dicom_listener.matching import choose_plan
from dicom_listener.sealing import judge, slice_headers

log = logging.getLogger(__name__)
_RETRY_SECONDS = 60


def look_at_due_patients(database: Database, settings: Settings) -> None:
    with database.read() as session:
        due = session.execute(select(Patient.id, Patient.dicom_id).where(Patient.due_at <= now())).all()
    for key, dicom_id in due:
        try:
            with database.write() as session:
                _Look(session, settings, lock_patients(session, dicom_id), key).run()
        except Exception as error:  # one patient's trouble must not hold up the next
            log.exception("intake failed for patient row %d", key)
            with database.write() as session:
                session.execute(update(Patient).filter_by(id=key).values(due_at=now(_RETRY_SECONDS)))
                detail = {
                    "sender": "intake",
                    "cause": f"Patient row {key} could not be sorted ({type(error).__name__}).",
                }
                session.add(AuditEvent(event="alert", detail=detail))


class _Look:
    def __init__(self, session: Session, settings: Settings, kin: list[Patient], key: int) -> None:
        self.session, self.settings = session, settings
        self.patient = next(patient for patient in kin if patient.id == key)
        ids = [patient.id for patient in kin]
        self.series = {
            series: Header.from_json(series.header)
            for series in session.scalars(
                select(Series).where(Series.patient_id.in_(ids)).order_by(Series.id)
            )
        }
        kinds = (Kind.STRUCTURES, Kind.TREATMENT_PLAN, Kind.REGISTRATION)
        objects = (
            select(Instance)
            .where(Instance.patient_id.in_(ids), Instance.kind.in_(kinds))
            .order_by(Instance.id)
        )
        self.objects = {instance: Header.from_json(instance.header) for instance in session.scalars(objects)}
        self.sets = {
            instance: h
            for instance, h in self.objects.items()
            if h.kind is Kind.STRUCTURES and h.model != OUR_MODEL
        }

    def run(self) -> None:
        for series, header in self.series.items():
            lists = [each for each in self.sets.values() if series.uid in each.refers_to]
            if (
                header.suggests_cbct
                or series.sender in self.settings.cbct_senders
                or any(each.marks_isocentre for each in lists)
            ):
                series.role = SeriesRole.CBCT
            judge(self.session, series, lists, self.settings)
        plans = {
            header.content: plan
            for instance, header in self.sets.items()
            if header.has_volumes and (plan := self._update_plan(instance, header))
        }
        own = [series for series in self.series if series.patient_id == self.patient.id]
        for series in own:
            if series.role is SeriesRole.CBCT:
                self._update_case(series, plans)
        waits = [max(s.quiet_at, now(0.1)) for s in self.series if s.state is SeriesState.RECEIVING]
        self.patient.due_at = min(waits, default=None)

    def _update_plan(self, instance: Instance, header: Header) -> Plan | None:
        """Return the set's current plan, or None if it was drawn on a CBCT."""
        session = self.session
        current = select(Plan).where(Plan.structure_set_id == instance.id, Plan.state != PlanState.SUPERSEDED)
        plan = session.scalar(current.with_for_update(key_share=True))
        drawn_on = [series for series, first in self.series.items() if belongs_to(header, first)]
        scans = [series for series in drawn_on if series.role is not SeriesRole.CBCT]
        on_cbct = bool(drawn_on and not scans and (header.refers_to or (plan and plan.series)))
        ct = scans[0] if len(scans) == 1 else None
        if plan and (
            on_cbct or (plan.series and (plan.series is not ct or plan.slices != plan.series.slices))
        ):
            transitions.move_plan(session, plan, PlanState.SUPERSEDED)
            plan = None
        if on_cbct:
            return None
        if plan is None:
            plan = Plan(structure_set=instance, state=PlanState.WAITING_FOR_CT, reasons=[])
            session.add(plan)
            session.flush()
        for series in scans:
            series.role = SeriesRole.PLANNING
        if plan.series is not None:
            return plan
        if ct is None or ct.state is not SeriesState.SEALED:
            why = "several CT series fit it" if len(scans) > 1 else "its planning CT has not been received"
            if ct is not None:
                arriving = ct.state is SeriesState.RECEIVING
                why = (
                    "its planning CT is arriving"
                    if arriving
                    else f"its planning CT cannot be used: {ct.reason}"
                )
            transitions.move_plan(session, plan, PlanState.WAITING_FOR_CT, [why])
            return plan
        plan.series, plan.slices = ct, ct.slices
        try:
            transitions.move_plan(
                session, plan, PlanState.READY, plan_reasons(header, slice_headers(session, ct))
            )
        except InputError as error:
            transitions.move_plan(session, plan, PlanState.UNUSABLE, [str(error)])
        return plan

    def _update_case(self, series: Series, plans: dict[str, Plan]) -> None:
        session = self.session
        current = select(Case).where(Case.series_id == series.id, Case.state != CaseState.SUPERSEDED)
        case = session.scalar(current.with_for_update(key_share=True))
        if case and case.state not in transitions.HELD and (cause := self._outdated(case)):
            transitions.supersede_case(session, case, cause)
            case = None
        if case is None and series.state is SeriesState.RECEIVING:
            return
        case = case or transitions.open_case(session, series)
        if case.state not in transitions.HELD:
            return
        case.slices = series.slices
        if series.state is not SeriesState.SEALED:
            state = CaseState.FAILED if series.state is SeriesState.UNUSABLE else CaseState.WAITING_FOR_SCAN
            why = "more slices are arriving" if series.state is SeriesState.RECEIVING else series.reason
            transitions.move_case(session, case, state, [f"The CBCT cannot be used: {why}."])
            return
        try:
            candidates = [header for header in self.sets.values() if header.content in plans]
            chosen = choose_plan(self.series[series], candidates, list(self.objects.values()))
            plan = plans[chosen.content]
            if plan.state is not PlanState.READY:
                raise InputError(f"The plan {chosen.label!r} is not ready: {'; '.join(plan.reasons)}.")
        except InputError as error:
            transitions.move_case(session, case, CaseState.WAITING_FOR_PLAN, [str(error)])
        else:
            transitions.queue_case(session, case, plan)

    def _outdated(self, case: Case) -> str | None:
        if case.slices != case.series.slices:
            return "More slices of the CBCT arrived."
        if case.series.state is SeriesState.INCOMPLETE:
            return "A slice list showed that the CBCT was incomplete."
        if case.plan and case.plan.state is PlanState.SUPERSEDED:
            return "The planning CT changed."
        if case.plan:
            try:
                choose_plan(
                    self.series[case.series],
                    [self.objects[case.plan.structure_set]],
                    [*self.objects.values()],
                )
            except InputError as error:
                return f"A later object shows that the plan was the wrong one. {error}"
        return None
