"""Each profile as a black box: DCMTK sends the scans, and the planning system receives the contours."""

import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest
from pydicom import uid
from pynetdicom import AE

from benchmarks.scoring import score_masks
from couchside.dicom.read_structures import read_structures
from tests.helpers import dataset_of, program
from tests.integration.small import SmallPatient
from tests.integration.stack import SCANNERS, children_of, is_gone
from tests.integration.steps import catch_running, peak_megabytes
from workers.calling import HANDLERS

STACK = {"lease_seconds": 10}
only_embedded = pytest.mark.parametrize("stack", ["embedded"], indirect=True)


def test_cbct_goes_in_and_contours_come_back(stack, course, fraction, stranger, patient):
    stack.store(course.plan_files + stranger.files)
    stack.case(course.patient_id, state="needs_review")
    stack.store(fraction.files)
    case = stack.case(course.patient_id, state="passed", delivery="sent")
    listing = stack.couchside("cases")
    assert "needs_review" in listing and "matches the planning CT poorly" in listing

    (dataset,), grid = stack.received(course.patient_id), fraction.volume.grid
    assert dataset.ApprovalStatus == "UNAPPROVED"
    assert dataset.FrameOfReferenceUID == dataset_of(fraction.files[0]).FrameOfReferenceUID
    organs = ("Bone_Mandible", "Parotid_L", "Parotid_R", "Brainstem", "SpinalCord")
    truth = {name: (fraction.motion.pull(patient.organs[name].distance, grid) < 0).numpy() for name in organs}
    scores = score_masks(read_structures(dataset), truth, grid, fraction.volume.array > -1000)
    assert sum(score["dice"] for score in scores.values()) / len(organs) >= 0.92
    (path,) = (each for each in stack.received_files() if course.patient_id.encode() in each.read_bytes())
    verdict = subprocess.run([program("dciodvfy"), path], capture_output=True, text=True).stderr
    assert "RTStructureSet" in verdict and "Error" not in verdict, verdict

    log = stack.logs()
    assert f"case={case['id']}: passed" in log
    assert not any(word in log for word in ("SECRET-", "Phantom", "Traceback")), log
    assert stack.http.get("/api/cases", headers={"Authorization": ""}).status_code == 401


def test_only_one_process_loads_torch(local):
    stack = local
    mains = [stack.process(name) for name in stack.services]
    family = [each for main in mains for each in (main, *children_of(main))]
    family += [] if stack.servers else [stack.process("serve")]
    assert sum(any("libtorch" in part.path for part in each.memory_maps()) for each in family) == 1


def test_ten_scanners_at_once_all_get_their_results(stack):
    patients = {scanner: SmallPatient() for scanner in SCANNERS[1:]}
    scans = {scanner: patient.scan() for scanner, patient in patients.items()}
    stack.store([data for patient in patients.values() for data in patient.plan])
    with ThreadPoolExecutor(len(scans)) as pool:
        list(pool.map(stack.store, scans.values(), scans))
    assert len(patients) == 10
    for scanner, patient in patients.items():
        assert stack.case(patient.id, state="passed", delivery="sent")["machine"] == scanner
        (result,) = stack.received(patient.id)
        assert result.FrameOfReferenceUID == dataset_of(scans[scanner][0]).FrameOfReferenceUID
    for name in ("listener", "review"):
        assert peak_megabytes(stack.process(name)) < 300


def test_a_stranger_cannot_send(stack):
    assert stack.send(SmallPatient().plan, "STRANGER") == []
    stack.wait(lambda: any("STRANGER" in problem["about"] for problem in stack.get("/api/problems")))


def test_stored_files_are_private(local):
    stack, patient = local, SmallPatient()
    stack.store(patient.plan + patient.scan())
    stack.case(patient.id, delivery="sent")
    modes = {}
    for path in stack.data.rglob("*"):
        with suppress(FileNotFoundError):
            modes[path] = path.stat().st_mode & 0o077
    assert len(modes) > 49 and not any(modes.values())


@only_embedded
def test_real_scans_end_flagged_or_waiting(stack, tmp_path, real_data):
    pancreas, varian = real_data("pancreas"), real_data("varian-obi")
    folders = (pancreas / "cbct", pancreas / "plan", varian / "head-2012")
    files = [path.read_bytes() for folder in folders for path in sorted(folder.iterdir())]
    patient_id = dataset_of(files[0]).PatientID
    stack.store(files)
    flagged = stack.case(patient_id, state="needs_review")
    stack.couchside("cases", flagged["id"], "--out", tmp_path / "out")
    waiting = stack.case("ZZZATRILOGY", state="waiting_for_plan")
    assert "No plan has been received" in waiting["reasons"][0]
    report = json.loads((tmp_path / "out" / "report.json").read_text())
    assert any("does not look like a head and neck" in reason for reason in report["reasons"])
    assert any("lacks 55 of the 134 slices" in reason for reason in report["reasons"])
    assert read_structures(dataset_of((tmp_path / "out" / "RS.dcm").read_bytes()))[0].loops
    assert not stack.received(patient_id) + stack.received("ZZZATRILOGY")


def test_shutdown_lets_a_transfer_a_job_and_an_export_finish(stack):
    leaving, arriving = SmallPatient(), SmallPatient()
    stack.store(arriving.plan)
    stack.answer(delay=600)
    stack.store(leaving.plan + leaving.scan())
    stack.wait(lambda: stack.received(leaving.id))
    computing, _ = catch_running(stack)
    scanner, (first, *rest) = AE("SCANNER"), map(dataset_of, arriving.scan())
    scanner.add_requested_context(uid.CTImageStorage, uid.ImplicitVRLittleEndian)
    link = scanner.associate("127.0.0.1", stack.dicom_port, evt_handlers=HANDLERS)
    statuses = [link.send_c_store(first).Status]

    def page_has_closed():
        statuses.append(link.send_c_store(first).get("Status"))  # an idle sender is not waited for
        try:
            stack.http.get("/healthz")
        except httpx.TransportError:
            return True

    names = stack.services if stack.servers else ["serve"]
    worker = stack.process("compute", child=True)
    with ThreadPoolExecutor() as pool:
        stopping = pool.submit(stack.stop, *names)
        stack.wait(page_has_closed)
        stack.resume("compute")
        stack.answer()
        statuses += [link.send_c_store(each).get("Status") for each in rest]
        link.release()
        assert stopping.result() == [0] * len(names)
    try:
        assert set(statuses) == {0} and is_gone(worker)
        rows = {row["patient_id"]: row for row in json.loads(stack.couchside("cases", "--json"))["cases"]}
        assert rows[leaving.id]["export"] == "sent" and rows[computing.id]["state"] == "passed"
    finally:
        stack.start(*names)
        stack.wait_ready()
    for patient in (leaving, computing, arriving):
        stack.case(patient.id, state="passed", delivery="sent")
        assert len(stack.received(patient.id)) == 1


@only_embedded
def test_a_killed_workers_case_resumes(stack):
    patient, _ = catch_running(stack)
    stack.kill("compute")
    stack.case(patient.id, delivery="sent")
    assert len(stack.received(patient.id)) == 1
    assert "restarting it" in stack.logs()


def test_children_end_with_their_parent(stack):
    name = "compute" if stack.servers else "serve"
    stack.pause("compute", child=True)  # so it cannot be one that notices and leaves by itself
    family = children_of(stack.process(name))
    stack.signal(name, signal.SIGKILL, alone=True)
    stack.wait(lambda: all(map(is_gone, family)))
    assert family
    stack.wait_ready()
