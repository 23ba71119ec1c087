"""Time `TCP_NODELAY=1 storescu +sd` of a CBCT into the running service and into Orthanc, in turns.

Both sync each slice to disk before they answer. Every round sends the scan under new UIDs.
"""

import argparse
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import psutil
import pydicom
from pydicom.uid import generate_uid

from benchmarks.orthanc import orthanc
from cli.demo import free_ports
from cli.supervisor import Supervisor
from couchside.geometry import Grid, Volume, make_affine
from couchside.settings import Settings
from couchside.simulation.course import ct_files, save_files
from db.heartbeats import Service
from db.holdings import count_objects

_SYSTEM_PATH = "/usr/local/bin:/usr/bin:/usr/sbin"  # pynetdicom puts a `storescu` of its own beside Python


def _program(name: str) -> str:
    if not (found := shutil.which(name, path=_SYSTEM_PATH)):
        raise SystemExit(f"{name} is not installed")
    return found


def _noise(folder: Path) -> Path:
    grid = Grid((93, 512, 512), make_affine(np.diag([0.5, 0.5, 2]), np.zeros(3)))
    array = np.random.default_rng(0).integers(-1000, 1000, grid.shape, np.int16)
    return save_files(ct_files(Volume(array, grid), "BENCHMARK", generate_uid(None), "Cone-beam CT"), folder)


def _renew(scan: Path, folder: Path) -> str:
    """Copy a scan as a new series, and return its UID."""
    series_uid = generate_uid(None)
    for number, path in enumerate(sorted(scan.iterdir())):
        dataset = pydicom.dcmread(path)
        dataset.SeriesInstanceUID, dataset.SOPInstanceUID = series_uid, generate_uid(None)
        dataset.file_meta.MediaStorageSOPInstanceUID = dataset.SOPInstanceUID
        dataset.save_as(folder / f"{number:04}.dcm")
    return series_uid


def _send(folder: Path, port: int) -> float:
    os.sync()
    time.sleep(0.5)
    command = [_program("storescu"), "+sd", "127.0.0.1", str(port), folder]
    start = time.perf_counter()
    subprocess.run(command, check=True, env=os.environ | {"TCP_NODELAY": "1"})
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", type=Path, nargs="?", help="a folder of slices; by default 93 of 512 x 512")
    parser.add_argument("--rounds", type=int, default=9)
    given = parser.parse_args()
    dicom_port, http_port = free_ports(2)
    times: dict[str, list[float]] = {"Couchside": [], "Orthanc": []}
    with tempfile.TemporaryDirectory() as scratch:
        scan, copy = given.scan or _noise(Path(scratch, "scan")), Path(scratch, "copy")
        copy.mkdir()
        settings = Settings(data=Path(scratch, "data"), dicom_port=dicom_port, http_port=http_port)
        with (
            Supervisor(settings) as services,
            orthanc(_program("Orthanc"), Path(scratch, "orthanc"), 1) as port,
        ):
            listener = psutil.Process(services.children[Service.LISTENER].pid)
            cpu, turns = -sum(listener.cpu_times()[:2]), [("Couchside", dicom_port), ("Orthanc", port)]
            for _ in range(given.rounds):
                series_uid = _renew(scan, copy)
                for name, where in turns:
                    times[name].append(_send(copy, where))
                turns.reverse()
                time.sleep(1)
                if count_objects(services.database, series_uid) != len(list(copy.iterdir())):
                    raise SystemExit("not every slice was recorded")
            cpu += sum(listener.cpu_times()[:2])
    print(f"Seconds over {given.rounds} rounds  median   best  worst")
    for name, values in times.items():
        print(f"{name:22} {median(values):6.2f} {min(values):6.2f} {max(values):6.2f}")
    print(f"The listener used {cpu / given.rounds:.2f} s of CPU a round, idle time included.")
    print(f"Couchside takes {median(times['Couchside']) / median(times['Orthanc']):.2f}x Orthanc's time.")


if __name__ == "__main__":
    main()
