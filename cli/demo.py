"""Play the scanner and the planning system against the real services."""

import io
import socket
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click
import pydicom
from pydicom import uid
from pynetdicom import AE, evt
from pynetdicom.events import Event

from cli import tables
from cli.supervisor import Supervisor
from couchside.dicom.read_structures import read_structures
from couchside.errors import CouchsideError
from couchside.picture import draw_contours
from couchside.settings import Address, Settings
from couchside.simulation.course import Course
from couchside.simulation.phantom import make_phantom
from db import queue
from db.database import Database
from workers.export import send

_PATIENCE_SECONDS = 180


def free_ports(count: int) -> list[int]:
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


def wait_for_case(database: Database, case_id: int) -> dict[str, Any]:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        for case in queue.list_cases(database, 10):
            if case["id"] == case_id and (
                case["export"] == "sent" or case["state"] in ("needs_review", "failed")
            ):
                return queue.show_case(database, case_id)
        time.sleep(0.05)
    raise CouchsideError(f"case {case_id} did not finish within {_PATIENCE_SECONDS} s")


def run_demo(out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    click.echo("Simulating a planning CT and two CBCTs of a synthetic head and neck...")
    course = Course(make_phantom(0), "PHANTOM")
    scans = {
        "The same patient on another day": course.fraction(4, artefacts=0.7),
        "Someone else, scanned under the same ID": course.fraction(2, make_phantom(3)),
    }
    delivered: list[bytes] = []

    def receive(event: Event) -> int:
        delivered.append(event.encoded_dataset())
        return 0

    port, dicom_port, http_port = free_ports(3)
    planning_system = AE("PLANNING")
    planning_system.add_supported_context(uid.RTStructureSetStorage)
    planning_system.start_server(("127.0.0.1", port), block=False, evt_handlers=[(evt.EVT_C_STORE, receive)])

    def export(files: Iterable[bytes]) -> None:
        send(files, "SCANNER", Address("COUCHSIDE", "127.0.0.1", dicom_port))

    rows = []
    click.echo("Starting the listener and the workers...")
    with tempfile.TemporaryDirectory(prefix="couchside-demo-") as data:
        own = {
            "data": data,
            "dicom_port": dicom_port,
            "http_port": http_port,
            "send_to": f"PLANNING@127.0.0.1:{port}",
        }
        with Supervisor(Settings.isolated(**own)) as services:
            export(course.plan_files)
            for case_id, (title, fraction) in enumerate(scans.items(), 1):
                click.echo(f"\n{title}: sending {len(fraction.files)} slices over DICOM...")
                export(fraction.files)
                start = time.monotonic()
                case = wait_for_case(services.database, case_id)
                if not case["report"]:
                    raise CouchsideError(f"case {case_id} failed: {' '.join(case['reasons'])}")
                fate = "sent to the planning system" if case["export"] else "held for review"
                click.echo(f"\nContours were {fate} {time.monotonic() - start:.1f} s after the last slice.\n")
                tables.print_report(case["report"])
                rtstruct = delivered[-1] if case["export"] else services.database.files.get(case["rtstruct"])
                (out / f"RS-{case_id}-{case['state']}.dcm").write_bytes(rtstruct)
                rows.append(
                    (
                        f"{title}: {fate}",
                        fraction.volume,
                        read_structures(pydicom.dcmread(io.BytesIO(rtstruct))),
                    )
                )
    planning_system.shutdown()
    draw_contours(rows, out / "contours.png")
    click.echo(f"\nPicture: {out / 'contours.png'}")
