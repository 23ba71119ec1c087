"""Time one case through Python, the command line, DICOM and HTTP."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import httpx
import psutil
from pydicom import uid
from pynetdicom import AE, evt
from sqlalchemy import func, select

import couchside
from benchmarks.overhead import overhead_seconds
from cli.demo import free_ports
from cli.supervisor import Supervisor
from couchside.dicom.folders import walk
from couchside.settings import Address, Settings
from db import users
from db.heartbeats import Service
from db.models import Case, Job, JobState, Role
from workers.export import send

Figures = dict[str, float]
PYTHON, COLD, DELIVERY = "Python, warm", "Command line, cold", "DICOM: last slice to delivery"
OVERHEAD, WORKER_GB = "  queue, database and broker", "Compute worker's peak, GB"
_PATIENCE_SECONDS = 900


def time_python(case: Path, device: Any) -> Figures:
    start = time.perf_counter()
    report = couchside.adapt(case / "plan", case / "cbct", device=device).report
    return {PYTHON: time.perf_counter() - start} | {f"  {k}": v for k, v in report.seconds.items()}


def time_command(case: Path, out: Path, device: str | None) -> Figures:
    command = [
        Path(sys.executable).with_name("couchside"),
        "adapt",
        case / "plan",
        case / "cbct",
        "--out",
        out,
    ]
    start = time.perf_counter()
    subprocess.run(command + ["--device", str(device)] * bool(device), check=True, stdout=subprocess.DEVNULL)
    seconds = time.perf_counter() - start
    stages = json.loads((out / "report.json").read_bytes())["seconds"]
    return {COLD: seconds, "  registration, cold": stages["registration"]}


def _peak_gb(pid: int) -> float:
    """Return the most memory that a process or its child has held since the last call (Linux)."""
    peaks = []
    for process in [psutil.Process(pid), *psutil.Process(pid).children()]:
        status = Path(f"/proc/{process.pid}/status").read_text()
        peaks.append(int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e9)
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    return max(peaks)


class Department:
    """`couchside serve` with its default settings, but for a destination that takes flagged cases too."""

    def __init__(self, services: Supervisor, deliveries: SimpleQueue[float], http: httpx.Client) -> None:
        self.services, self.deliveries, self.http = services, deliveries, http

    def _send(self, folder: Path, sender: str) -> float:
        files, start = [data for _, data in walk(folder)], time.perf_counter()
        send(files, sender, Address("COUCHSIDE", "127.0.0.1", self.services.settings.dicom_port))
        return time.perf_counter() - start

    def _wait_until_idle(self) -> None:
        time.sleep(3 * self.services.settings.settle_seconds)
        for _ in range(_PATIENCE_SECONDS * 4):
            with self.services.database.read() as session:
                if not session.scalar(select(Job.id).where(Job.state != JobState.DONE).limit(1)):
                    return
            time.sleep(0.25)
        raise SystemExit("the service did not finish its jobs")

    def _get(self, *paths: str) -> float:
        start = time.perf_counter()
        for path in paths:
            self.http.get(path).raise_for_status()
        return time.perf_counter() - start

    def time(self, case: Path, sender: str) -> Figures:
        self._send(case / "plan", "PLANNING")
        self._wait_until_idle()  # a plan arrives, and is prepared, days before the patient
        figures = {"DICOM: receiving the CBCT": self._send(case / "cbct", sender)}
        start = time.perf_counter()
        figures[DELIVERY] = self.deliveries.get(timeout=_PATIENCE_SECONDS) - start
        self._wait_until_idle()
        with self.services.database.read() as session:
            newest = session.scalars(select(func.max(Case.id))).one()
        figures[OVERHEAD] = overhead_seconds(self.services.database, newest)
        url = f"/api/cases/{newest}"
        figures["HTTP: a case, its scan and outlines"] = self._get(
            url, f"{url}/view/cbct.gz", f"{url}/outlines/final"
        )
        peaks = {service: _peak_gb(child.pid) for service, child in self.services.children.items()}
        figures[WORKER_GB] = peaks.pop(Service.COMPUTE)
        return figures | {"Any other process's peak, GB": max(peaks.values())}


@contextmanager
def department(data: Path, device: str | None) -> Iterator[Department]:
    port, dicom_port, http_port = free_ports(3)
    deliveries: SimpleQueue[float] = SimpleQueue()
    receiver = AE("PLANNING")
    receiver.add_supported_context(uid.RTStructureSetStorage)
    handlers = [(evt.EVT_C_STORE, lambda _: deliveries.put(time.perf_counter()) or 0)]
    receiver.start_server(("127.0.0.1", port), block=False, evt_handlers=handlers)
    destinations = {"planning": {"address": f"PLANNING@127.0.0.1:{port}", "flagged": "send"}}
    settings = Settings(
        data=data, device=device, dicom_port=dicom_port, http_port=http_port, destinations=destinations
    )
    try:
        with Supervisor(settings) as services:
            users.add_user(services.database, "benchmark", Role.VIEWER, None, "benchmark")
            token = users.make_token(services.database, "benchmark", "", 1, "benchmark")
            headers = {"Authorization": f"Bearer {token}"}
            with httpx.Client(base_url=settings.page_url, headers=headers, trust_env=False) as http:
                yield Department(services, deliveries, http)
    finally:
        receiver.shutdown()
