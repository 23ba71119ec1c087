"""`couchside serve` as a black box: DCMTK sends the scans and receives the contours."""

import json
import os
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from benchmarks.scoring import score_masks
from couchside.dicom.read_structures import read_structures
from couchside.settings import Settings
from couchside.simulation.course import save_files
from db import queue
from db.database import Database
from tests import servers
from tests.helpers import dataset_of, program, wait_for

COUCHSIDE = Path(sys.executable).with_name("couchside")


@dataclass
class Service:
    process: subprocess.Popen
    settings: Settings
    database: Database
    received: Path
    log: Path

    def store(self, *folders):
        command = [
            program("storescu"),
            "-aec",
            "COUCHSIDE",
            "+sd",
            "127.0.0.1",
            str(self.settings.dicom_port),
        ]
        subprocess.run([*command, *folders], check=True, env=os.environ | {"TCP_NODELAY": "1"})

    def case(self, **wanted):
        return wait_for(
            lambda: next((c for c in queue.list_cases(self.database, 99) if c | wanted == c), None)
        )

    def ready(self):
        assert self.process.poll() is None, self.log.read_text()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            return opener.open(f"http://127.0.0.1:{self.settings.http_port}/readyz").status == 200
        except urllib.error.URLError:
            return False


@contextmanager
def serving(folder, **options):
    dicom_port, http_port, port = servers.free_ports(3)
    settings = Settings(
        data=folder / "data",
        dicom_port=dicom_port,
        http_port=http_port,
        send_to=f"TPS@127.0.0.1:{port}",
        **options,
    )
    with servers.storescp(folder / "received", port), (folder / "log").open("w") as log:
        process = subprocess.Popen(
            [COUCHSIDE, "serve"], env=os.environ | settings.to_environment(), stdout=log, stderr=log
        )
        service = Service(process, settings, Database(settings), folder / "received", folder / "log")
        try:
            wait_for(service.ready)
            yield service
        finally:
            process.terminate()
            process.wait()


@pytest.mark.parametrize("profile", ["embedded", "department"])
def test_cbct_goes_in_and_contours_come_back(request, tmp_path, profile, course, fraction, stranger, patient):
    with ExitStack() as stack:
        urls = {}
        if profile == "department":
            urls = {
                "database_url": request.getfixturevalue("postgres_url"),
                "broker_url": stack.enter_context(servers.redis()),
            }
        service = stack.enter_context(serving(tmp_path, **urls))
        service.store(
            save_files(course.plan_files, tmp_path / "plan"), save_files(stranger.files, tmp_path / "bad")
        )
        service.case(state="needs_review")
        service.store(save_files(fraction.files, tmp_path / "good"))
        service.case(state="passed", export="sent")
        listing = subprocess.check_output(
            [COUCHSIDE, "cases"], env=os.environ | service.settings.to_environment(), text=True
        )
        assert "needs_review" in listing and "matches the planning CT poorly" in listing
        family = psutil.Process(service.process.pid).children(recursive=True)
        assert sum(any("libtorch" in part.path for part in p.memory_maps()) for p in family) == 1
    assert service.process.returncode == 0

    (path,) = service.received.iterdir()
    dataset, grid = dataset_of(path.read_bytes()), fraction.volume.grid
    assert dataset.ApprovalStatus == "UNAPPROVED"
    assert dataset.FrameOfReferenceUID == dataset_of(fraction.files[0]).FrameOfReferenceUID
    organs = ("Bone_Mandible", "Parotid_L", "Parotid_R", "Brainstem", "SpinalCord")
    truth = {name: (fraction.motion.pull(patient.organs[name].distance, grid) < 0).numpy() for name in organs}
    scores = score_masks(read_structures(dataset), truth, grid, fraction.volume.array > -1000)
    assert sum(score["dice"] for score in scores.values()) / len(organs) >= 0.92
    verdict = subprocess.run([program("dciodvfy"), path], capture_output=True, text=True).stderr
    assert "RTStructureSet" in verdict and "Error" not in verdict, verdict
    log = service.log.read_text()
    assert "case 2: passed" in log and not any(
        word in log for word in ("SECRET-ID", "Phantom", "Traceback")
    ), log


def test_real_scans_end_flagged_or_waiting(tmp_path, real_data):
    pancreas, varian = real_data("pancreas"), real_data("varian-obi")
    with serving(tmp_path) as service:
        service.store(pancreas / "cbct", pancreas / "plan", varian / "head-2012")
        flagged, waiting = (service.case(state="needs_review"), service.case(patient_id="ZZZATRILOGY"))
        command = [
            COUCHSIDE,
            "cases",
            str(flagged["id"]),
            "--data",
            service.settings.data,
            "--out",
            tmp_path / "out",
        ]
        subprocess.run(command, check=True)
    assert waiting["state"] == "waiting_for_plan" and "No plan has been received" in waiting["reasons"][0]
    report = json.loads((tmp_path / "out" / "report.json").read_text())
    assert any("does not look like a head and neck" in reason for reason in report["reasons"])
    assert any("lacks 55 of the 134 slices" in reason for reason in report["reasons"])
    assert read_structures(dataset_of((tmp_path / "out" / "RS.dcm").read_bytes()))[0].loops
    assert not list(service.received.iterdir())


def test_a_killed_workers_case_resumes_and_children_end_with_the_supervisor(tmp_path, course, fraction):
    with serving(tmp_path, lease_seconds=4) as service:
        supervisor = psutil.Process(service.process.pid)
        compute = next(child for child in supervisor.children() if child.cmdline()[-1] == "compute")
        service.store(save_files(course.plan_files + fraction.files, tmp_path / "in"))
        service.case(state="running")
        for process in [*compute.children(), compute]:
            process.kill()
        service.case(export="sent")
        assert len(list(service.received.iterdir())) == 1
        family = supervisor.children(recursive=True)
        supervisor.kill()

        def gone(process):
            try:
                return process.status() == psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return True

        wait_for(lambda: all(map(gone, family)), 20)
    assert "restarting it" in service.log.read_text()
