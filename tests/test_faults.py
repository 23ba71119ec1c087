"""Faults that need no process of their own. Those that do are in tests/integration."""

import errno
import io
import os
import shutil
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from pydicom import uid
from pynetdicom import build_context
from sqlalchemy import text, update
from sqlalchemy.exc import InternalError, OperationalError

from couchside.dicom.inputs import read_cbct
from couchside.settings import Address
from db import database as database_module
from db import jobs
from db.database import OUTAGES
from db.files import patient_folder
from db.heartbeats import Service
from db.inputs import read_objects, slice_objects
from db.leftovers import sweep
from db.models import Case, Result
from dicom_listener import intake
from tests.clinic import exports
from tests.helpers import dataset_of, only_on_sqlite, tiny_plan, tiny_series, wait_for
from tests.servers import Receiver
from workers import calling, plans, reconciler, tasks, watch
from workers.tasks import SpoiltError

PLAN, SLICES = tiny_plan(), tiny_series(slices=11)
only_on_postgres = pytest.mark.parametrize("settings", ["postgresql"], indirect=True)


@pytest.fixture
def queued(clinic):
    clinic.bring(PLAN + SLICES[:-1])
    return clinic


def raising(error):
    def act(*_):
        raise error

    return act


def database_down():
    return OperationalError("", {}, ConnectionError("down"))


def damage(clinic, original, missing=False):
    (path,) = (path for path in clinic.settings.data.glob("*/*.dcm") if path.read_bytes() == original)
    path.unlink() if missing else path.write_bytes(original[:-2] + b"\7\7")


def compressed(data):
    dataset, packed = dataset_of(data), io.BytesIO()
    dataset.compress(uid.RLELossless, generate_instance_uid=False)
    dataset.save_as(packed)
    return packed.getvalue()


@pytest.mark.parametrize("how", ["damaged", "missing", "compressed"])
def test_a_damaged_slice_fails_its_case_until_it_is_sent_again(queued, computed, how):
    def read():
        assert read_cbct(read_objects(queued.database, computed.inputs[-1].slices)).volume.grid.shape[0] == 10

    computed.meanwhile += [read, read]
    damage(queued, SLICES[3], missing=how == "missing")
    queued.work("adapt")
    assert queued.states == ["failed"] and "missing or damaged: send it again" in queued.cases[0][1]
    queued.bring(SLICES[:3])
    assert queued.states == ["failed"]
    queued.bring([compressed(SLICES[3]) if how == "compressed" else SLICES[3]])
    queued.work("adapt")
    assert queued.states == ["passed"]


@only_on_sqlite
def test_a_damaged_planning_ct_holds_its_cases_until_it_is_sent_again(clinic, monkeypatch):
    monkeypatch.setattr(plans, "warm", lambda _: (None, None))
    clinic.bring(PLAN)
    damage(clinic, PLAN[2])
    clinic.work("prepare")
    clinic.bring(SLICES)
    assert clinic.states == ["waiting_for_plan"] and "missing or damaged" in clinic.cases[0][1]
    clinic.bring(PLAN)
    assert clinic.states == ["queued"] and not clinic.problems
    with clinic.database.read() as session:
        plan = session.get_one(Case, 1).plan
        objects = slice_objects(session, plan.series, plan.slices)
    assert len(read_objects(clinic.database, objects)) == 10


@only_on_sqlite
def test_a_damaged_result_is_never_sent(queued):
    with Receiver() as tps:
        queued.configure(send_to=tps.address())
        queued.finish(result := tiny_plan()[-1])
        damage(queued, result)
        assert exports(queued) == {"send_to": "failed"}
    assert not tps.received and "missing or damaged" in queued.cases[0][1]


@only_on_sqlite
@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"), "ran out of memory"),
        (MemoryError(), "ran out of memory"),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), "an internal error"),
    ],
)
def test_an_unexplained_error_ends_the_process_and_the_third_fails_the_case(queued, computed, error, cause):
    computed.meanwhile += [raising(error)] * 3
    for state in ("queued", "queued", "failed"):
        queued.let_time_pass()
        with pytest.raises(SpoiltError):
            queued.work("adapt")
        assert queued.states == [state] and cause in queued.cases[0][1]


def test_torchs_own_error_for_a_failed_allocation_is_known():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(1 << 60, dtype=torch.uint8)
    assert tasks._cause(caught.value) == "its worker ran out of memory"


@only_on_sqlite
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), database_down()])
def test_an_outage_is_shown_and_costs_a_case_none_of_its_attempts(queued, computed, error):
    computed.meanwhile += [raising(error)] * 5
    for _ in range(5):
        queued.work("adapt")
        queued.let_time_pass()
    assert queued.states == ["queued"] and "cannot be used" in queued.cases[0][1]
    assert queued.problems.count("It is held up") == 1
    queued.work("adapt")
    assert queued.states == ["passed"]


@only_on_sqlite
def test_no_lease_is_taken_back_for_running_out_while_the_database_was_down(queued, monkeypatch):
    queued.configure(lease_seconds=600)
    with queued.database.write() as session:
        jobs.claim(session, queued.due_jobs("adapt")[0], 0)
    own = reconciler.Reconciler(queued.settings, queued.database)
    with monkeypatch.context() as patch, pytest.raises(OperationalError):
        patch.setattr(queued.database, "read", raising(database_down()))
        own.step()
    own.step()
    assert queued.states == ["running"]
    own._grace_ends = 0
    own.step()
    assert queued.states == ["queued"]


@only_on_sqlite
def test_an_outage_during_intake_refuses_nothing_and_delays_no_one(clinic, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(InternalError):
        patch.setattr(clinic.database, "write", raising(InternalError("", {}, Exception("read-only"))))
        clinic.bring(PLAN + SLICES)
    with monkeypatch.context() as patch, pytest.raises(OperationalError):
        patch.setattr(intake, "judge", raising(database_down()))
        clinic.look()
    clinic.look()
    assert clinic.states == ["queued"] and not clinic.problems


@only_on_sqlite
def test_a_nearly_full_disk_refuses_objects_and_open_cases_still_finish(queued, computed, monkeypatch):
    later, usage = tiny_series(), shutil.disk_usage(".")._replace(total=1 << 40, free=100 << 20)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: usage)
        assert queued.send(later) == [0xA700] * 10
        queued.work("adapt")
    assert queued.states == ["passed"] and "the disk is nearly full" in queued.problems
    assert not any(queued.send(later)) and queued.states == ["passed", "queued"]


@only_on_sqlite
def test_a_slice_refused_for_room_holds_its_series(clinic, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=0)
    clinic.bring(PLAN)
    with clinic.association() as link, monkeypatch.context() as patch:
        assert not any(link.send_c_store(dataset_of(data)).Status for data in SLICES[:-1])
        patch.setattr(shutil, "disk_usage", lambda _: usage)
        assert link.send_c_store(dataset_of(SLICES[-1])).Status == 0xA700
    clinic.settle()
    assert clinic.states == ["waiting_for_scan"] and "1 of its slices" in clinic.cases[0][1]
    clinic.send(SLICES[-1:])
    assert clinic.states == ["queued"]


@contextmanager
def failing_once(monkeypatch, module, name, error):
    real, errors = getattr(module, name), [error]
    with monkeypatch.context() as patch:
        patch.setattr(module, name, lambda *a: raising(errors.pop())() if errors else real(*a))
        yield


@pytest.mark.parametrize("holes", ["nested", "keyhole"])
def test_an_export_that_arrived_but_was_not_recorded_is_sent_again_the_same(queued, monkeypatch, holes):
    with Receiver() as tps:
        queued.configure(destinations={"tps": {"address": tps.address(), "holes": holes}})
        queued.finish()
        with failing_once(monkeypatch, jobs, "finish", database_down()):
            assert exports(queued) == {"tps": "pending"}
        queued.let_time_pass()
        assert exports(queued) == {"tps": "sent"}
    first, second = tps.received
    assert first == second


@only_on_sqlite
@pytest.mark.parametrize("end", ["killed", "silent", "refused"])
def test_withdrawing_contours_that_may_have_arrived_raises_an_alert(queued, end):
    class Silent(Receiver):
        def _store(self, event):
            event.assoc.abort()

    with Silent() if end == "silent" else Receiver(status=0xA700) as tps:
        queued.configure(send_to=tps.address())
        queued.finish()
        if end == "killed":
            with queued.database.write() as session:
                jobs.expire(session, jobs.claim(session, queued.due_jobs("export")[0], 0).job_id)
        else:
            assert exports(queued) == {"send_to": "pending"}
    queued.bring(SLICES[-1:])
    assert ("do not use them" in queued.problems) == (end != "refused")


@only_on_sqlite
def test_a_worker_that_sleeps_through_a_job_is_found_out(queued, monkeypatch):
    def looks(service=Service.COMPUTE):
        return [own.is_deaf(queued.database, service) for _ in range(10)]

    own, missing = watch.Watch(), ["broker"]
    monkeypatch.setattr(watch, "missing_services", lambda _: missing)
    assert not any(looks())
    missing.clear()
    with own.awake():
        assert not any(looks())
    assert not any(looks(Service.EXPORT)) and looks() == [False] * 9 + [True]


def test_an_answer_is_not_lost_when_pynetdicoms_thread_fails_to_pause():
    dataset = dataset_of(PLAN[-1])
    with Receiver() as tps:
        address, contexts = Address.parse(tps.address()), [build_context(dataset.SOPClassUID)]
        with calling.associate("US", address, "destination", contexts, None) as link:
            link.dimse.send_msg = partial(answered_first, link, link.dimse.send_msg)
            assert link.send_c_store(dataset).get("Status") == 0


def answered_first(link, send, *message):
    send(*message)
    wait_for(link.dimse.msg_queue.qsize)
    link.dimse.get_msg(block=False)  # as its thread does


@only_on_postgres
def test_a_stalled_transaction_loses_its_locks_and_delays_no_other_lease(queued, monkeypatch):
    with queued.database.write() as session:
        limits = "SELECT name FROM pg_settings WHERE source = 'session' AND setting <> '0'"
        assert {"statement_timeout", "lock_timeout", "tcp_keepalives_idle"} < {*session.scalars(text(limits))}
        leases = [jobs.claim(session, queued.due_jobs(kind)[0], 0) for kind in ("adapt", "prepare")]
    step = reconciler.Reconciler(queued.settings, queued.database).step
    with pytest.raises(OUTAGES), queued.database.write() as stalled:
        jobs.wanted(stalled, leases[0])
        step()
        assert queued.states == ["running"] and queued.due_jobs("prepare")
        stalled.execute(text(database_module._PROMPT.replace("10s", "50ms")))
        wait_for(lambda: step() or queued.states == ["queued"])
        jobs.finish(stalled, leases[0])


@only_on_sqlite
def test_only_old_working_files_that_nothing_needs_are_swept(queued):
    queued.finish()
    folder = queued.settings.data / patient_folder("P1", "")
    for name in ("a.part", "b.motion-1", "needed.motion-2", "new.part", "new.motion-3"):
        (folder / name).touch()
    for path in folder.iterdir():
        if not path.name.startswith("new"):
            os.utime(path, (0, 0))
    with queued.database.write() as session:
        session.execute(update(Result).values(motion_file=f"{folder.name}/needed.motion-2"))
    before = set(folder.iterdir())
    sweep(queued.settings, queued.database)
    assert {path.name for path in before - set(folder.iterdir())} == {"a.part", "b.motion-1"}
