"""Leases, export and the schema, on SQLite and PostgreSQL."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import event, insert, select

from db import jobs, models, queue, schedule
from db.heartbeats import Service
from db.models import Base, Job, JobKind, clock
from tests.helpers import dataset_of, only_on_sqlite, tiny_plan, tiny_series
from tests.servers import Receiver, free_port
from workers.reconciler import Reconciler
from workers.tasks import perform

SLICES = tiny_series(slices=11)
RESULT = tiny_plan()[-1]


@pytest.fixture
def queued(clinic):
    clinic.bring(tiny_plan() + SLICES[:-1])
    return clinic


def job_id(clinic, kind):
    with clinic.database.read() as session:
        return session.scalar(select(Job.id).filter_by(kind=kind).order_by(Job.id))


def claim(clinic, kind=JobKind.ADAPT):
    with clinic.database.write() as session:
        return jobs.claim(session, job_id(clinic, kind), 60)


def reconcile(clinic):
    Reconciler(clinic.settings, clinic.database).step()


def finish(clinic, lease, destination=None, reasons=()):
    if destination:
        clinic.configure(send_to=destination)
    return clinic.finish(RESULT, reasons, lease)


def export(clinic):
    clinic.let_time_pass()
    perform(clinic.settings, clinic.database, job_id(clinic, JobKind.EXPORT))
    case = queue.show_case(clinic.database, 1)
    return case["export"], " ".join(case["reasons"])


def test_migrations_build_the_models_and_can_run_again(database):
    database.migrate()
    with database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []


def test_one_of_many_workers_gets_a_job(queued):
    with ThreadPoolExecutor(6) as pool:
        leases = list(pool.map(lambda _: claim(queued), range(6)))
    assert sum(lease is not None for lease in leases) == 1
    assert queued.states == ["running"]


def test_a_worker_whose_lease_ended_cannot_write_its_result(queued):
    first = claim(queued)
    reconcile(queued)
    assert queued.states == ["running"]
    queued.let_time_pass()
    reconcile(queued)
    second = claim(queued)
    assert not finish(queued, first) and finish(queued, second) and not finish(queued, second)
    assert queued.cases == [("passed", "Not sent: no destination is set for its sender.")]


def test_a_case_that_keeps_killing_its_worker_fails_visibly(queued):
    for _ in range(3):
        assert claim(queued)
        queued.let_time_pass()
        reconcile(queued)
    assert queued.cases == [("failed", "its worker stopped answering; gave up after 3 attempts")]
    assert claim(queued) is None


def test_leases_go_by_the_databases_clock(queued, monkeypatch):
    with queued.database.read() as session:
        ahead = session.scalar(select(clock(3600))) - models.now()
    assert timedelta(minutes=55) < ahead < timedelta(minutes=65)
    claim(queued)

    class Tomorrow(models.datetime):
        @classmethod
        def now(cls, tz):
            return super().now(tz) + timedelta(days=1)

    monkeypatch.setattr(models, "datetime", Tomorrow)
    reconcile(queued)
    assert queued.states == ["running"]


@only_on_sqlite
def test_one_message_waits_while_there_is_a_job_and_a_lost_one_is_replaced(queued):
    folder = queued.settings.data / "queue"
    for _ in range(2):
        reconcile(queued)
        reconcile(queued)
        (message,) = folder.glob("*/*")
        assert message.parent.name == "compute"
        message.unlink()
    claim(queued), claim(queued, JobKind.PREPARE)
    reconcile(queued)
    assert not list(folder.glob("*/*"))


@only_on_sqlite
def test_a_broker_that_is_down_does_not_stop_the_reconciler(clinic):
    clinic.configure(broker_url=f"redis://127.0.0.1:{free_port()}/0")
    reconciler = Reconciler(clinic.settings, clinic.database)
    reconciler.step()
    assert "refused" in reconciler.broker.error


def test_free_workers_take_live_scans_first_and_then_share_the_rest(queued):
    queued.bring(tiny_plan("P2") + tiny_series(patient_id="P2"))
    taken = []
    while job := schedule.next_job(queued.database, Service.COMPUTE):
        with queued.database.write() as session:
            taken.append(jobs.claim(session, job, 60).kind)
    assert taken == ["adapt", "adapt", "prepare", "prepare"]


@only_on_sqlite
def test_the_next_job_is_found_in_as_few_steps_behind_an_import(queued):
    steps = []
    queued.database.engine.dispose()
    event.listen(
        queued.database.engine, "connect", lambda c, _: c.set_progress_handler(lambda: steps.append(1), 1)
    )

    def count():
        schedule.survey(queued.database)
        steps.clear()
        assert schedule.survey(queued.database).wanted == ["compute"]
        return len(steps)

    finish(queued, claim(queued)), claim(queued, JobKind.PREPARE)
    counts = []
    for rows in (2, 10_000):
        with queued.database.write() as session:
            session.execute(insert(Job), [{"kind": "adapt", "subject_id": 1, "background": True}] * rows)
        counts.append(count())
    assert 0 < counts[1] <= counts[0]


def test_a_slow_destination_holds_up_no_other(queued):
    queued.configure(destinations={name: {"address": f"{name}@127.0.0.1:1"} for name in "AB"})
    queued.finish()
    queued.bring(tiny_series(slices=10))
    queued.finish()
    claim(queued, JobKind.EXPORT)
    with queued.database.write() as session:
        second = jobs.claim(session, schedule.next_job(queued.database, Service.EXPORT), 60)
        assert session.get(models.Export, second.subject_id).destination == "B"
    assert len(queued.due_jobs("export")) == 2 and queued.next_job(Service.EXPORT) is None


def test_a_result_for_a_superseded_case_is_dropped(queued):
    lease = claim(queued)
    queued.bring(SLICES[-1:])
    assert not finish(queued, lease, "TPS@127.0.0.1:1")
    assert queued.states == ["superseded", "queued"] and job_id(queued, JobKind.EXPORT) is None


def test_a_flagged_case_is_not_exported(queued):
    finish(queued, claim(queued), "TPS@127.0.0.1:1", ["Doubtful."])
    assert queued.cases == [("needs_review", "Doubtful.")] and job_id(queued, JobKind.EXPORT) is None


def test_export_is_retried_with_the_same_uid_until_it_is_taken(queued):
    port = free_port()
    finish(queued, claim(queued), f"TPS@127.0.0.1:{port}")
    assert export(queued) == (
        "pending",
        f"Export to TPS@127.0.0.1:{port} pending: the destination cannot be reached",
    )
    assert claim(queued, JobKind.EXPORT) is None  # not before its pause is over
    with Receiver(port, 0xA700) as refused:
        assert "status 0xA700" in export(queued)[1]
    with Receiver(port, 0xB000) as taken:
        assert export(queued)[0] == export(queued)[0] == "sent"
    assert refused.received == taken.received == [("TPS", dataset_of(RESULT))]


@pytest.mark.parametrize("sent", [False, True])
def test_a_late_slice_cancels_the_export_or_raises_an_alert(queued, sent):
    port = free_port()
    finish(queued, claim(queued), f"TPS@127.0.0.1:{port}")
    with Receiver(port) as tps:
        if sent:
            export(queued)
        queued.bring(SLICES[-1:])
        assert export(queued)[0] == ("sent" if sent else "cancelled")
    assert len(tps.received) == sent
    assert ("do not use them" in queued.problems) == sent
