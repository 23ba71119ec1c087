"""Each process and each server ends abruptly, while there is a scan at every stage."""

import signal
from contextlib import ExitStack, contextmanager, suppress

import httpx
import pytest
from pydicom import uid
from pynetdicom import AE

from tests.helpers import dataset_of
from tests.integration.faults import FILING, PROFILES, STORING, breakable, is_whole, results
from tests.integration.small import SmallPatient
from tests.integration.stack import SERVICES
from workers.calling import HANDLERS

in_a_department = pytest.mark.parametrize("stack", ["department"], indirect=True)


@pytest.fixture(scope="module", params=PROFILES)
def stack(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    with breakable(request.param, folder, lease_seconds=6, settle_seconds=0.2) as stack:
        yield stack


def states(stack, patient):
    with suppress(httpx.HTTPError):
        return sorted(row["delivery"] or row["state"] for row in stack.cases(patient.id))


@contextmanager
def at_every_stage(stack):
    """Five scans stand still until the block ends or releases them. Each must end as one delivered result."""
    patient = SmallPatient()
    scans = sending, computing, queued, unrecorded, arriving = [patient.scan() for _ in range(5)]
    with ExitStack() as held:
        held.callback(stack.answer)
        stack.answer(delay=600)
        stack.store(patient.plan + sending)
        stack.wait(lambda: results(stack, sending))
        computed = held.enter_context(stack.traps.set("storing.wait", STORING))
        stack.store(computing)
        stack.wait(computed)
        stack.store(queued)
        stack.wait(lambda: len(stack.cases(patient.id)) == 3)
        filed = held.enter_context(stack.traps.set("filing.wait", FILING))
        stack.store(unrecorded)
        stack.wait(filed)
        scanner = AE("SCANNER")
        scanner.add_requested_context(uid.CTImageStorage, uid.ImplicitVRLittleEndian)
        link = scanner.associate("127.0.0.1", stack.dicom_port, evt_handlers=HANDLERS)
        held.callback(link.abort)
        assert not any(link.send_c_store(dataset_of(data)).Status for data in arriving[:10])
        yield held.close
    stack.wait_ready()
    # Nothing that was acknowledged is sent again, but for one last slice in place of a lost release.
    stack.store(arriving[10:])
    stack.store(unrecorded[-1:])
    stack.wait(lambda: states(stack, patient) == ["sent"] * 5)
    for scan in scans:
        (result,) = set(results(stack, scan))
        assert is_whole(result, scan)
    assert "SECRET" not in stack.logs()


@pytest.mark.parametrize("name", SERVICES)
def test_a_killed_service_loses_nothing(stack, name):
    with at_every_stage(stack):
        stack.kill(name)


def test_killing_everything_at_once_loses_nothing(stack):
    with at_every_stage(stack):
        if stack.servers:
            stack.signal("postgres", signal.SIGQUIT, alone=True)  # it must then recover from its log
        stack.kill(*[*SERVICES, "redis"] if stack.servers else ["serve"])


@in_a_department
def test_a_restart_of_postgresql_loses_nothing(stack):
    with at_every_stage(stack):
        stack.stop("postgres")
        assert stack.http.get("/readyz").json()["waiting_for"] == ["database"]
        stack.start("postgres")


@in_a_department
def test_a_flush_or_a_restart_of_redis_loses_nothing(stack):
    workers = [stack.process(name) for name in ("compute", "export")]
    with at_every_stage(stack) as release:
        stack.stop("redis")
        release()  # jobs end while their messages cannot be acknowledged
        stack.wait(lambda: "broker" in stack.http.get("/readyz").json()["waiting_for"])
        stack.start("redis")
        stack.wait_ready()
        stack.flush_broker()
    assert workers == [stack.process(name) for name in ("compute", "export")]


@in_a_department
def test_of_two_workers_on_one_job_only_the_later_is_heard(stack):
    patient = SmallPatient()
    stack._add("compute-2", *stack.service("compute"))
    with stack.traps.set("storing.wait", STORING) as caught:
        stack.store(patient.plan + (scan := patient.scan()))
        (first,) = stack.wait(caught)
        stack.pause("compute")
    stack.start("compute-2")
    case = stack.case(patient.id, delivery="sent")
    stack.stop("compute-2")
    stack.resume("compute")
    stack.store(later := patient.scan())
    stack.wait(lambda: results(stack, later))
    assert stack.process("compute", child=True).pid == first  # so it came to the end of its attempt
    (result,) = set(results(stack, scan))
    stored = dataset_of(stack.http.get(f"/api/cases/{case['id']}/rtstruct").content)
    assert stored.SOPInstanceUID == dataset_of(result).SOPInstanceUID
    assert stack.cases(patient.id)[0]["revision"] == case["revision"]
