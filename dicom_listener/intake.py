"""Turn what a patient has in the database into plans and cases.

Each look starts from the stored facts alone, so the order of arrival does not matter, and a
restart loses nothing.
"""

import logging
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from couchside.dicom.inputs import belongs_to, plan_reasons
from couchside.dicom.objects import Header, Kind
from couchside.errors import InputError
from couchside.settings import Settings
from db import corrections, early, installation, same_day, transitions
from db.arrivals import lock_patients
from db.choices import choices
from db.database import OUTAGES, Database
from db.inputs import slice_headers
from db.models import (
    Case,
    CaseState,
    Fetch,
    Instance,
    Patient,
    Plan,
    PlanState,
    Refusal,
    Series,
    SeriesRole,
    SeriesState,
    now,
)
from dicom_listener.matching import Known, choose_plan, possible_plans
from dicom_listener.sealing import Evidence, judge

log = logging.getLogger(__name__)
_RETRY_SECONDS = 60
_SAME_EXPORT_SECONDS = 600  # a second plan within this time was there all along, and is no replan
_FRESH = timedelta(hours=12)


def due_patients(database: Database, limit: int | None = None) -> dict[int, str]:
    """The latest come first, so that a scan that is sent does not wait for a whole import."""
    due = select(Patient.id, Patient.dicom_id).where(Patient.due_at <= now()).order_by(Patient.due_at.desc())
    with database.read() as session:
        return dict(session.execute(due.limit(limit)).all())


def look_at_due_patients(database: Database, settings: Settings, limit: int | None = None) -> None:
    for key, dicom_id in reversed(due_patients(database, limit).items()):
        try:
            with database.write() as session:
                _Look(session, settings, lock_patients(session, dicom_id), key).run()
        except OUTAGES:
            raise
        except Exception as error:  # one patient's trouble must not hold up the next
            log.exception("intake failed for patient row %d", key)
            with database.write() as session:
                session.execute(update(Patient).filter_by(id=key).values(due_at=now(_RETRY_SECONDS)))
                cause = f"Patient row {key} could not be sorted ({type(error).__name__})."
                transitions.raise_alert(session, cause)


def look_again_at_unclaimed(database: Database) -> None:
    """The settings may now say that their sender is a CBCT."""
    with database.write() as session:
        unclaimed = select(Series.patient_id).filter_by(role=SeriesRole.UNKNOWN)
        session.execute(update(Patient).where(Patient.id.in_(unclaimed)).values(due_at=now()))


def _is_fresh(scanned: str) -> bool:
    """Whether a scan is from the last hours, by this machine's clock and time zone."""
    try:
        if len(scanned) < 12:
            return scanned[:8] == f"{datetime.now():%Y%m%d}"
        return abs(datetime.now() - datetime.strptime(scanned, "%Y%m%d%H%M")) < _FRESH
    except ValueError:
        return False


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
        self.objects = {
            instance.id: Header.from_json(instance.header) for instance in session.scalars(objects)
        }
        self.sets = {n: h for n, h in self.objects.items() if h.kind is Kind.STRUCTURES and not h.ours}
        self.cbct_uids = {uid for h in self.sets.values() if h.marks_isocentre for uid in h.refers_to}
        uids = [series.uid for series in self.series]
        self.fetches = {
            f.series_uid: f.objects for f in session.scalars(select(Fetch).where(Fetch.series_uid.in_(uids)))
        }
        self.refusals = session.scalars(select(Refusal).where(Refusal.series_uid.in_(uids))).all()

    def run(self) -> None:
        settling = []
        for series, header in self.series.items():
            if (
                header.suggests_cbct
                or series.sender in self.settings.cbct_senders
                or series.uid in self.cbct_uids
            ):
                series.role = SeriesRole.CBCT
            evidence = Evidence(
                [each for each in self.sets.values() if series.uid in each.refers_to],
                {refusal.sop_uid for refusal in self.refusals if refusal.series_uid == series.uid},
                self.fetches.get(series.uid),
            )
            if judge(self.session, series, evidence, self.settings):
                settling.append(series)
        plans = {
            number: plan
            for number, header in self.sets.items()
            if header.has_volumes and (plan := self._update_plan(number, header)) and not plan.verification
        }
        known = Known(
            {number: self.sets[number] for number in plans},
            self.objects,
            [header for series, header in self.series.items() if series.role is SeriesRole.CBCT],
            [header for series, header in self.series.items() if series.role is SeriesRole.UNKNOWN],
            choices(self.session, self.patient.dicom_id, plans),
        )
        planned = bool(plans) or any(
            h.kind is Kind.TREATMENT_PLAN and not h.verification for h in self.objects.values()
        )
        scans = [s for s in self.series if s.patient_id == self.patient.id and s.role is SeriesRole.CBCT]
        current = select(Case).where(Case.patient_id == self.patient.id, Case.state != CaseState.SUPERSEDED)
        earlier = {c.series_id: c for c in self.session.scalars(current.with_for_update(key_share=True))}
        cases = []
        for series in scans:
            if case := self._update_case(series, earlier.get(series.id), plans, known):
                cases.append(case)
                transitions.mark_planless(self.session, case, not planned and case.plan is None)
                corrections.notice_returned(self.session, case, self.sets)
        same_day.mark_stale(cases)
        early.expect(
            self.session, {s: self._likely_plan(s, plans, known) if s in settling else None for s in scans}
        )
        waits = [max(s.quiet_at, now(0.1)) for s in self.series if s.state is SeriesState.RECEIVING]
        self.patient.due_at = min(waits, default=None)

    def _update_plan(self, number: int, header: Header) -> Plan | None:
        """Return the set's current plan, or None if it was drawn on a CBCT."""
        session = self.session
        current = select(Plan).where(Plan.structure_set_id == number, Plan.state != PlanState.SUPERSEDED)
        plan = session.scalar(current.with_for_update(key_share=True))
        drawn_on = [series for series, first in self.series.items() if belongs_to(header, first)]
        scans = [series for series in drawn_on if series.role is not SeriesRole.CBCT]
        named = header.refers_to or (plan and plan.series)
        on_cbct = not scans and bool((drawn_on and named) or self.cbct_uids.intersection(header.refers_to))
        ct = scans[0] if len(scans) == 1 else None
        if plan and (on_cbct or (plan.series and not _stands_on(plan, ct))):
            transitions.move_plan(session, plan, PlanState.SUPERSEDED)
            plan = None
        if on_cbct:
            return None
        if plan is None:
            plan = Plan(structure_set_id=number, state=PlanState.WAITING_FOR_CT, reasons=[])
            session.add(plan)
            session.flush()
        users = [
            h
            for h in self.objects.values()
            if h.kind is Kind.TREATMENT_PLAN and header.sop_uid in h.refers_to
        ]
        plan.verification = bool(users) and all(user.verification for user in users)
        for series in scans:
            series.role = SeriesRole.PLANNING
        if plan.state is not PlanState.WAITING_FOR_CT:
            return plan
        if ct is None or ct.state is not SeriesState.SEALED:
            transitions.move_plan(session, plan, PlanState.WAITING_FOR_CT, [_why_no_ct(scans)])
            return plan
        plan.series, plan.slices = ct, ct.slices
        try:
            reasons = [*plan_reasons(header, slice_headers(session, ct)), *filter(None, [ct.reason])]
            transitions.move_plan(session, plan, PlanState.READY, reasons)
        except InputError as error:
            transitions.move_plan(session, plan, PlanState.UNUSABLE, [str(error)])
        return plan

    def _update_case(
        self, series: Series, case: Case | None, plans: dict[int, Plan], known: Known
    ) -> Case | None:
        session = self.session
        if case and case.state not in transitions.HELD and (cause := self._outdated(case, known)):
            transitions.supersede_case(session, case, cause)
            case = None
        if case is None and series.state is SeriesState.RECEIVING:
            return None
        case = case or transitions.open_case(session, series)
        if case.state in transitions.HELD:
            self._match(case, plans, known)
        return case

    def _match(self, case: Case, plans: dict[int, Plan], known: Known) -> None:
        session, series = self.session, case.series
        case.slices = series.slices
        if series.state is not SeriesState.SEALED:
            state = CaseState.FAILED if series.state is SeriesState.UNUSABLE else CaseState.WAITING_FOR_SCAN
            why = "more slices are arriving" if series.state is SeriesState.RECEIVING else series.reason
            transitions.move_case(session, case, state, [f"The CBCT cannot be used: {why}."])
            return
        try:
            plan = self._ready_plan(series, plans, known)
        except InputError as error:
            transitions.move_case(session, case, CaseState.WAITING_FOR_PLAN, [str(error)])
        else:
            transitions.queue_case(session, case, plan, self._is_historic(series))

    def _is_historic(self, series: Series) -> bool:
        old = series.uid in self.fetches and not _is_fresh(series.scanned)
        return old or installation.was_restored(self.session, series.id)

    def _ready_plan(self, series: Series, plans: dict[int, Plan], known: Known) -> Plan:
        number = choose_plan(self.series[series], known)
        plan, label = plans[number], self.sets[number].label
        if plan.state is not PlanState.READY:
            raise InputError(f"The plan {label!r} is not ready: {'; '.join(plan.reasons)}.")
        return plan

    def _likely_plan(self, series: Series, plans: dict[int, Plan], known: Known) -> Plan | None:
        """Return the plan to start on while a live scan settles."""
        with suppress(InputError):
            return None if self._is_historic(series) else self._ready_plan(series, plans, known)
        return None

    def _outdated(self, case: Case, known: Known) -> str | None:
        if case.slices != case.series.slices:
            return "More slices of the CBCT arrived."
        if case.series.state is SeriesState.INCOMPLETE:
            return f"The CBCT turned out to be incomplete: {case.series.reason}."
        if case.plan is None:
            return None
        if case.plan.state is PlanState.SUPERSEDED:
            return "The planning CT changed."
        cbct, used = self.series[case.series], case.plan.structure_set_id
        try:
            if case.matched_at and case.matched_at > now(-_SAME_EXPORT_SECONDS):
                right = choose_plan(cbct, known) == used
            else:  # a replan says nothing about the days before it
                right = used in possible_plans(
                    cbct, replace(known, candidates=known.candidates | {used: self.sets[used]})
                )
        except InputError as error:
            return f"Later evidence puts the plan in doubt. {error}"
        return None if right else "Later evidence shows that the plan was the wrong one."


def _stands_on(plan: Plan, ct: Series | None) -> bool:
    """Whether the CT is still as it was when the plan was made from it."""
    return (
        ct is not None and plan.series is ct and plan.slices == ct.slices and ct.state is SeriesState.SEALED
    )


def _why_no_ct(scans: list[Series]) -> str:
    if len(scans) != 1:
        return "several CT series fit it" if scans else "its planning CT has not been received"
    if scans[0].state is SeriesState.RECEIVING:
        return "its planning CT is arriving"
    return f"its planning CT, series {scans[0].id}, cannot be used: {scans[0].reason}"
