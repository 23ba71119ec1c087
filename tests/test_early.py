"""Computing during the settle time shows nothing, and counts only for the scan as it is sealed."""

import pytest
from sqlalchemy import func, select, update

from couchside.errors import RegistrationError
from db import jobs
from db.models import Alert, Case, ExpectedChange, Job, Patient, Series, now
from tests.clinic import registration
from tests.helpers import only_on_sqlite, tiny_plan, tiny_series
from workers import compute

PLAN, SLICES = tiny_plan(), tiny_series(slices=12)
LONG = 3600


def arrive(clinic, files, **options):
    clinic.bring(files, settle=False, wait=LONG, **options)
    clinic.look()


def seal(clinic):
    with clinic.database.write() as session:
        session.execute(update(Series).values(quiet_at=now(-1)))
        session.execute(update(Patient).values(due_at=now(-1)))
    clinic.look()


def count(clinic, table, **where):
    with clinic.database.read() as session:
        return session.scalar(select(func.count()).select_from(table).filter_by(**where))


def stored(clinic):
    return len(list(clinic.settings.data.glob("results/*")))


@pytest.fixture
def settling(clinic):
    clinic.configure(send_to="TPS@127.0.0.1:1")
    clinic.bring(PLAN)
    arrive(clinic, SLICES[:10])
    return clinic


def test_work_begun_in_the_settle_time_is_the_sealed_cases_result(settling, computed):
    def meanwhile():
        settling.look()
        assert not settling.cases and not settling.problems
        seal(settling)
        assert settling.states == ["running"] and settling.next_job()[0] == "prepare"

    computed.meanwhile.append(meanwhile)
    settling.work("early")
    assert settling.states == ["passed"] and len(computed.inputs) == len(settling.due_jobs("export")) == 1


def test_a_start_that_no_worker_took_becomes_the_cases_job(settling):
    (early,) = settling.due_jobs("early")
    seal(settling)
    assert settling.states == ["queued"] and settling.due_jobs("adapt") == [early]


@only_on_sqlite
def test_a_result_waits_for_the_seal_and_is_dropped_without_it(settling, computed, monkeypatch):
    monkeypatch.setattr(compute, "_SEAL_SECONDS", 0)
    settling.work("early")
    assert computed.inputs and not settling.cases and not stored(settling)
    seal(settling)
    settling.work("adapt")
    assert settling.states == ["passed"]


@pytest.mark.parametrize("late", [10, 11], ids=["in one association", "alone"])
def test_a_late_slice_leaves_no_trace_of_the_early_start(settling, computed, late):
    def meanwhile():
        arrive(settling, SLICES[10:] if late == 10 else SLICES[10:11])
        seal(settling)

    computed.meanwhile.append(meanwhile)
    settling.work("early")
    settling.work("adapt")
    assert [len(each.slices) for each in computed.inputs] == [10, 22 - late]
    assert settling.states == ["passed"] and not settling.problems and not count(settling, Alert)
    assert stored(settling) == 2 and len(settling.due_jobs("export")) == 1


@only_on_sqlite
@pytest.mark.parametrize("field", ["registrations", "plan_id", "reasons", "accepted"])
def test_a_result_from_other_inputs_is_made_again(settling, computed, field):
    def meanwhile():
        other = tiny_plan(label="Replan", FrameOfReferenceUID="1.2.9")
        if field == "registrations":
            settling.bring([registration(SLICES[0], PLAN[0])], settle=False)
        elif field == "plan_id":
            settling.bring([*other, registration(SLICES[0], other[0])], settle=False)
        seal(settling)
        with settling.database.write() as session:
            case = session.scalars(select(Case)).one()
            if field == "reasons":
                case.series.reason = "Doubtful."
            elif field == "accepted":
                key = {"structure_set_id": case.plan.structure_set_id, "case_id": case.id}
                session.add(ExpectedChange(**key, structure="GTV", volume_change=-0.4, by="x"))

    computed.meanwhile.append(meanwhile)
    settling.work("early")
    first, second = (getattr(each, field) for each in computed.inputs)
    assert first != second and stored(settling) == 2
    assert settling.states == ["needs_review" if field == "reasons" else "passed"]


@only_on_sqlite
@pytest.mark.parametrize("late", [True, False])
def test_a_failure_counts_only_on_the_sealed_scan(settling, computed, late):
    def meanwhile():
        arrive(settling, SLICES[10:] * late)
        seal(settling)
        raise RegistrationError("Too little is seen.")

    computed.meanwhile.append(meanwhile)
    settling.work("early")
    assert settling.cases == [("passed", "") if late else ("failed", "Too little is seen.")]


@only_on_sqlite
def test_a_second_plan_in_the_settle_time_holds_the_case(settling, computed):
    def meanwhile():
        settling.bring(tiny_plan(label="Replan"), settle=False)
        seal(settling)

    computed.meanwhile.append(meanwhile)
    settling.work("early")
    assert settling.states == ["waiting_for_plan"] and not stored(settling)


@pytest.mark.parametrize("sealed_first", [True, False])
def test_a_worker_that_dies_on_an_early_start_loses_nothing(settling, sealed_first):
    with settling.database.write() as session:
        lease = jobs.claim(session, settling.due_jobs("early")[0], 0)
    if sealed_first:
        seal(settling)
    with settling.database.write() as session:
        jobs.expire(session, lease.job_id)
    seal(settling)
    assert settling.states == ["queued"] and settling.next_job() == ("adapt", 1)


@only_on_sqlite
@pytest.mark.parametrize("why", ["abort", "gap", "one by one", "no plan", "short"])
def test_a_doubtful_scan_gets_no_early_start(clinic, why):
    clinic.bring(PLAN[: -1 if why == "no plan" else None])
    for _ in range(3 if why == "short" else 0):
        clinic.bring(tiny_series(slices=14))
    if why == "one by one":
        for data in SLICES:
            arrive(clinic, [data])
    else:
        arrive(clinic, SLICES[:5] + SLICES[5 + (why == "gap") :], abort=why == "abort")
    assert not count(clinic, Job, kind="early")
