"""A private Orthanc, to compare with and to pull from."""

import json
import os
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cli.demo import free_ports


@contextmanager
def orthanc(program: str, folder: Path, our_port: int) -> Iterator[int]:
    """Yield its DICOM port. It cannot be bound to loopback, so it serves only callers from there."""
    (port,) = free_ports(1)
    folder.mkdir(parents=True)
    configuration = {
        "StorageDirectory": str(folder),
        "IndexDirectory": str(folder),
        "SyncStorageArea": True,
        "HttpServerEnabled": False,
        "DicomPort": port,
        "DicomCheckModalityHost": True,
        "DicomAlwaysAllowEcho": False,
        "DicomAlwaysAllowStore": False,
        "DicomModalities": {
            "us": ["COUCHSIDE", "127.0.0.1", our_port],
            "scanner": ["STORESCU", "127.0.0.1", 1],
        },
    }
    (folder / "orthanc.json").write_text(json.dumps(configuration))
    command, environment = [program, folder / "orthanc.json"], os.environ | {"TCP_NODELAY": "1"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None and not _listens(port):
                time.sleep(0.05)
            if process.returncode is not None:
                raise RuntimeError(f"Orthanc ended with status {process.returncode}")
            yield port
        finally:
            process.kill()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
