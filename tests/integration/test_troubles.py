"""Trouble with the destination, the disk and the workers."""

import pytest

from db.files import patient_folder
from tests.integration.faults import PROFILES, STORING, breakable, full, is_whole, results
from tests.integration.small import SmallPatient


@pytest.fixture(scope="module", params=PROFILES)
def stack(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    with breakable(request.param, folder, lease_seconds=6, job_seconds=15, settle_seconds=0.2) as stack:
        yield stack


@pytest.fixture
def patient(stack):
    patient = SmallPatient()
    stack.wait_ready()
    stack.store(patient.plan)
    return patient


def waiting_scan(stack):
    """Its case exists before any worker starts on it."""
    patient = SmallPatient()
    stack.store(scan := patient.scan())
    stack.case(patient.id, state="waiting_for_plan")
    return patient, scan


def says(stack, patient, text):
    return stack.wait(lambda: any(text in " ".join(row["reasons"]) for row in stack.cases(patient.id)))


def trail(stack, case):
    return str(stack.get(f"/api/cases/{case['id']}")["events"])


def delivered_once(stack, patient, scan):
    case = stack.case(patient.id, delivery="sent")
    (result,) = set(results(stack, scan))
    assert is_whole(result, scan)
    return case


def test_a_destination_that_is_down_refuses_stalls_and_warns_gets_one_result(stack, patient):
    stack.stop("planning")
    stack.answer(0xA700)
    stack.store(scan := patient.scan())
    says(stack, patient, "cannot be reached")
    assert stack.cases(patient.id)[0]["urgency"] == "now"
    stack.start("planning")
    says(stack, patient, "status 0xA700")
    stack.answer(0xB000, delay=2)
    delivered_once(stack, patient, scan)
    says(stack, patient, "warning 0xB000")
    stack.answer()


def test_a_full_disk_refuses_loses_nothing_and_recovers(stack, patient):
    if not stack.disk:
        pytest.skip("only root can mount a small disk")
    computed, refused = patient.scan(), patient.scan()
    with stack.traps.set("storing.wait", STORING) as caught:
        stack.store(computed)
        stack.wait(caught)
        stack.store(queued := patient.scan())
        with full(stack.disk):
            (stack.traps.folder / "storing.wait").unlink()
            assert stack.send(refused) == [0xA700] * len(refused)
            if stack.servers:
                says(stack, patient, "No space left on device")
            assert not results(stack, queued)
    stack.store(refused)
    stack.wait(lambda: [row["delivery"] for row in stack.cases(patient.id)] == ["sent"] * 3)
    assert [len(set(results(stack, scan))) for scan in (computed, queued, refused)] == [1, 1, 1]
    assert "the disk is nearly full" in stack.couchside("cases")


def test_a_damaged_file_is_shown_and_cured_by_sending_it_again(stack):
    patient, scan = waiting_scan(stack)
    path = next((stack.data / patient_folder(patient.id, "")).glob("*.dcm"))
    path.write_bytes(path.read_bytes()[:-2] + b"\7\7")
    stack.store(patient.plan)
    assert "missing or damaged" in stack.case(patient.id, state="failed")["reasons"][0]
    stack.store(scan)
    delivered_once(stack, patient, scan)


@pytest.mark.parametrize(("trap", "cause"), [("hang", "it took over 15 s"), ("memory", "ran out of memory")])
def test_a_worker_that_hangs_or_lacks_memory_is_replaced(stack, trap, cause):
    patient, scan = waiting_scan(stack)
    with stack.traps.set(f"once.{trap}", STORING) as caught:
        stack.store(patient.plan)
        case = delivered_once(stack, patient, scan)
        assert caught() and stack.process("compute", child=True).pid not in caught()
    assert cause in trail(stack, case)


def test_a_case_that_always_crashes_its_worker_fails_alone(stack, patient):
    poison = SmallPatient()
    with stack.traps.set("always.crash", f"{patient_folder(poison.id, '')}.*{STORING}") as caught:
        stack.store(poison.plan + poison.scan())
        stack.wait(caught)
        stack.store(scan := patient.scan())
        failed = stack.case(poison.id, state="failed")
    assert "gave up after" in failed["reasons"][0] and failed["urgency"] == "now"
    assert "stopped answering" not in trail(stack, delivered_once(stack, patient, scan))
    assert not stack.received(poison.id)
