"""Time each stage beside SimpleITK, and the whole job through Python, the command line and DICOM."""

import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from pydicom import uid
from pynetdicom import AE, evt

import couchside
from benchmarks.cases import SCORED, given_or_phantoms, parser
from benchmarks.peer import time_simpleitk
from cli.demo import free_ports, wait_for_case
from cli.supervisor import Supervisor
from couchside.contours.trace import trace
from couchside.dicom.inputs import PlanInput, read_cbct, read_folder, read_plan
from couchside.settings import Address, Settings
from couchside.simulation.course import save_files, structure_file
from couchside.structures import Structure
from db.heartbeats import Service
from workers.export import send

Times = dict[str, list[float]]


def _files(folder: Path) -> list[bytes]:
    return [path.read_bytes() for path in sorted(folder.iterdir())]


def crowded_plan(case: Path, source: PlanInput, folder: Path) -> Path:
    """Save the plan with 60 structures, shifted copies of its own, and a body outline."""
    rng, own = (
        np.random.default_rng(0),
        [s for s in source.structures if s.loops and s.roi_type != "EXTERNAL"],
    )
    structures = list(own)
    while len(structures) < 60:
        model, shift = own[len(structures) % len(own)], np.array([*rng.normal(0, 10, 2), 0])
        structures.append(
            replace(
                model,
                name=f"Copy{len(structures)}",
                roi_type="ORGAN",
                loops=[loop + shift for loop in model.loops],
            )
        )
    ct = source.ct.volume
    structures.append(
        Structure("Body", trace(-500.5 - ct.array.astype(np.float32), ct.grid), roi_type="EXTERNAL")
    )
    return _save_plan(case, structures, folder)


def seven_organs(case: Path, source: PlanInput, folder: Path) -> Path:
    """Save the plan with five organs, and copies of its parotids that stand in for two more glands."""
    own = {structure.name: structure for structure in source.structures}
    copies = [replace(own[f"Parotid_{side}"], name=f"Glnd_Submand_{side}") for side in "LR"]
    return _save_plan(case, [*(own[name] for name in SCORED), *copies], folder)


def _save_plan(case: Path, structures: list[Structure], folder: Path) -> Path:
    slices = [data for data in _files(case / "plan") if b"RTSTRUCT" not in data[:2000]]
    return save_files([*slices, structure_file(structures, slices)], folder)


def time_library(case: Path, scratch: Path, device: Any, times: Times) -> None:
    def adapt(plan: Path, row: str) -> couchside.Adaptation:
        start = time.perf_counter()
        result = couchside.adapt(plan, case / "cbct", device=device)
        times[row].append(time.perf_counter() - start)
        return result

    report = adapt(case / "plan", "Python, warm: whole job").report
    for stage, seconds in report.seconds.items():
        times[f"  {stage}"].append(seconds)
    source, cbct = read_plan(read_folder(case / "plan")), read_cbct(read_folder(case / "cbct"))
    seven = adapt(seven_organs(case, source, scratch / "seven"), "Python, warm: seven organs").report
    for stage in ("refinement", "quality"):
        times[f"  {stage} of seven"].append(seven.seconds[stage])
    adapt(crowded_plan(case, source, scratch / "crowded"), "Python, warm: 60 structures and a body")

    start = time.perf_counter()
    command = [
        Path(sys.executable).with_name("couchside"),
        "adapt",
        case / "plan",
        case / "cbct",
        "--out",
        scratch,
    ]
    subprocess.run(command + ["--device", device] * bool(device), check=True, stdout=subprocess.DEVNULL)
    times["Command line, cold: whole job"].append(time.perf_counter() - start)
    times["  registration, cold"].append(
        json.loads((scratch / "report.json").read_bytes())["seconds"]["registration"]
    )

    truth = np.load(case / "truth.npz")
    isocentre = truth.get("isocentre", np.array(report.registration.cbct_to_plan)[:3, 3].round(-1))
    times["SimpleITK rigid + Demons"].append(
        time_simpleitk(source.ct.volume, cbct.volume, truth["field_of_view"], isocentre)
    )


def time_service(services: Supervisor, case: Path, case_id: int, times: Times) -> None:
    listener = Address("COUCHSIDE", "127.0.0.1", services.settings.dicom_port)
    send(_files(case / "plan"), "PLANNING", listener)
    time.sleep(6)  # a plan arrives, and is prepared, days before the patient
    files, start = _files(case / "cbct"), time.perf_counter()
    send(files, f"LINAC{case_id}", listener)
    times["DICOM: receiving the CBCT"].append(time.perf_counter() - start)
    start = time.perf_counter()
    wait_for_case(services.database, case_id)
    times["DICOM: last slice to delivery or flag"].append(time.perf_counter() - start)


def _peak_gb(pid: int) -> float:
    """The most memory that a service's process or its child has held (Linux)."""
    family = [psutil.Process(pid), *psutil.Process(pid).children()]
    lines = (
        line for process in family for line in Path(f"/proc/{process.pid}/status").read_text().splitlines()
    )
    return max(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024 / 1e9


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--device", choices=["cpu", "cuda"])
    given = arguments.parse_args()
    times: Times = defaultdict(list)
    port, dicom_port, http_port = free_ports(3)
    receiver = AE("PLANNING")
    receiver.add_supported_context(uid.RTStructureSetStorage)
    receiver.start_server(("127.0.0.1", port), block=False, evt_handlers=[(evt.EVT_C_STORE, lambda _: 0)])
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        cases = given_or_phantoms(given.cases)
        couchside.adapt(cases[0] / "plan", cases[0] / "cbct", device=given.device)
        for number, case in enumerate(cases):
            time_library(case, scratch / str(number), given.device, times)
        own = {"dicom_port": dicom_port, "http_port": http_port, "send_to": f"PLANNING@127.0.0.1:{port}"}
        with Supervisor(Settings.isolated(data=scratch / "data", device=given.device, **own)) as services:
            for case_id, case in enumerate(cases, 1):
                time_service(services, case, case_id, times)
            peaks = {service: _peak_gb(child.pid) for service, child in services.children.items()}
    receiver.shutdown()

    print(f"Seconds over {len(cases)} cases{'':20} mean  worst")
    for row, values in times.items():
        print(f"{row:40} {np.mean(values):6.2f} {max(values):6.2f}")
    peer = np.mean(times["SimpleITK rigid + Demons"])
    warm, cold = (peer / np.mean(times[row]) for row in ("  registration", "  registration, cold"))
    print(f"Registration is {warm:.1f}x as fast as SimpleITK warm, and {cold:.1f}x cold.")
    print("Peak GB:", ", ".join(f"{service} {peaks[service]:.2f}" for service in Service))


if __name__ == "__main__":
    main()
