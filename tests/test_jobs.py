"""Leases, export and the schema, on SQLite and PostgreSQL."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import select, update

from db import jobs, queue
from db.models import Base, Job, JobKind, JobState, now
from tests.helpers import dataset_of, tiny_plan, tiny_series
from tests.servers import Receiver, free_port
from workers.app import make_app
from workers.reconciler import reconcile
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


def let_time_pass(clinic):
    with clinic.database.write() as session:
        session.execute(update(Job).values(due_at=now(-1)))


def finish(clinic, lease, destination=None, reasons=()):
    if destination:
        clinic.configure(send_to=destination)
    return clinic.finish(RESULT, reasons, lease)


def export(clinic):
    let_time_pass(clinic)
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
    app, first = make_app(queued.settings), claim(queued)
    reconcile(app, queued.database, 60)
    assert queued.states == ["running"]
    let_time_pass(queued)
    reconcile(app, queued.database, 60)
    let_time_pass(queued)
    second = claim(queued)
    assert not finish(queued, first) and finish(queued, second) and not finish(queued, second)
    assert queued.cases == [("passed", "Not sent: no destination is set for its sender.")]


def test_a_case_that_keeps_killing_its_worker_fails_visibly(queued):
    for _ in range(3):
        assert claim(queued)
        let_time_pass(queued)
        reconcile(make_app(queued.settings), queued.database, 60)
        let_time_pass(queued)
    assert queued.cases == [("failed", "its worker stopped answering; gave up after 3 attempts")]
    assert claim(queued) is None


def test_a_message_is_published_once_and_again_if_it_may_be_lost(queued):
    app, folder = make_app(queued.settings), queued.settings.data / "queue" / "compute"
    for republish_seconds, messages in ((60, 1), (60, 1), (0, 2)):
        reconcile(app, queued.database, republish_seconds)
        assert len(list(folder.glob("*.json"))) == messages


def test_plans_are_prepared_one_at_a_time_and_after_cases(queued):
    def next_kinds():
        with queued.database.read() as session:
            return [job.kind for job in jobs.needing_attention(session, 60)]

    queued.bring(tiny_plan("P2"))
    assert next_kinds() == [JobKind.ADAPT]
    finish(queued, claim(queued))
    assert next_kinds() == [JobKind.PREPARE]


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


def test_a_damaged_stored_file_fails_the_case_with_its_cause(queued):
    for path in queued.settings.data.glob("patient-*/*.dcm"):
        path.write_bytes(path.read_bytes()[:-2] + b"\x07\x07")
    perform(queued.settings, queued.database, job_id(queued, JobKind.ADAPT))
    assert queued.states == ["failed"] and "missing or damaged" in queued.cases[0][1]
    with queued.database.read() as session:
        assert session.get(Job, job_id(queued, JobKind.ADAPT)).state is JobState.DONE
