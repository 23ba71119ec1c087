"""Play the scanner and the planning system against the real services, and end on the review page."""

import io
import os
import shlex
import shutil
import socket
import sys
import time
import webbrowser
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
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
from couchside.errors import CouchsideError, InputError
from couchside.picture import draw_contours
from couchside.settings import Address, Settings
from couchside.simulation.course import Course
from couchside.simulation.phantom import make_phantom
from db import queue, users
from db.database import Database
from db.models import Role
from workers.export import send

_PATIENCE_SECONDS = 180
_DATA, _MARK, _USER = "demo-data", "made-by-the-demo", "demo"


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


@contextmanager
def _department(out: Path) -> Iterator[tuple[Supervisor, list[bytes]]]:
    """Run the services, and a planning system that keeps what it receives."""
    delivered: list[bytes] = []

    def receive(event: Event) -> int:
        delivered.append(event.encoded_dataset())
        if (label := event.dataset.StructureSetLabel).split()[-1] != "AUTO":
            path = next(path for n in count(1) if not (path := out / f"RS-released-{n}.dcm").exists())
            path.write_bytes(delivered[-1])
            click.echo(f"The planning system received {label!r}: {path}")
        return 0

    port, dicom_port, http_port = free_ports(3)
    planning_system = AE("PLANNING")
    planning_system.add_supported_context(uid.RTStructureSetStorage)
    planning_system.start_server(("127.0.0.1", port), block=False, evt_handlers=[(evt.EVT_C_STORE, receive)])
    own = {"dicom_port": dicom_port, "http_port": http_port, "send_to": f"PLANNING@127.0.0.1:{port}"}
    click.echo("Starting the listener and the workers...")
    try:
        with Supervisor(Settings.model_validate(own | {"data": out / _DATA})) as services:
            yield services, delivered
    finally:
        planning_system.shutdown()


def _fresh_data(out: Path) -> None:
    if ((data := out / _DATA) / _MARK).exists():
        shutil.rmtree(data)
    elif data.exists():
        raise InputError(f"{data} is not the demo's, and was left as it is: give another --out")
    data.mkdir(mode=0o700, parents=True)
    (data / _MARK).touch()


def _open_page(services: Supervisor) -> None:
    link = users.one_time_link(services.database, services.settings.page_url, _USER, _USER)
    with suppress(KeyboardInterrupt):
        click.echo(f"\nThis link opens the review queue, once:\n\n  {link}\n\nCtrl-C ends the demo.")
        # With no desktop, Python would start a text browser in this terminal.
        if sys.platform == "darwin" or os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}:
            webbrowser.open(link)
        services.watch()


def reopen_demo(out: Path) -> None:
    if not (out / _DATA / _MARK).exists():
        raise InputError(f"there is no demo in {out}: run `couchside demo` first")
    with _department(out) as (services, _):
        _open_page(services)


def run_demo(out: Path) -> None:
    _fresh_data(out)
    click.echo("Simulating a planning CT and two CBCTs of a synthetic head and neck...")
    course = Course(make_phantom(0), "PHANTOM")
    scans = {
        "The same patient on another day": course.fraction(4, artefacts=0.7),
        "Someone else, scanned under the same ID": course.fraction(2, make_phantom(3)),
    }
    rows = []
    with _department(out) as (services, delivered):

        def export(files: Iterable[bytes]) -> None:
            send(files, "SCANNER", Address("COUCHSIDE", "127.0.0.1", services.settings.dicom_port))

        users.add_user(services.database, _USER, Role.ADMIN, None, _USER)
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
                (f"{title}: {fate}", fraction.volume, read_structures(pydicom.dcmread(io.BytesIO(rtstruct))))
            )
        draw_contours(rows, out / "contours.png")
        click.echo(f"\nPicture: {out / 'contours.png'}")
        if sys.stdin.isatty() and sys.stdout.isatty():
            return _open_page(services)
    command = shlex.join([sys.argv[0], "demo", "--reopen", "--out", str(out)])
    click.echo(f"To review the flagged case in your browser, run: {command}")
