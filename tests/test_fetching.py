"""`couchside import` and `couchside pull`, the latter against Orthanc."""

import shutil
import threading
from collections import Counter
from contextlib import contextmanager
from datetime import datetime, timedelta

import pytest
from sqlalchemy import select

from benchmarks.orthanc import orthanc
from couchside.errors import InputError
from couchside.settings import Address
from couchside.simulation.course import save_files
from db.arrivals import record_fetch
from db.heartbeats import Service, repeat
from db.models import Case, Heartbeat, JobKind, now
from tests.clinic import Clinic, exports, isocentre_set, refers_to, run, treatment_plan
from tests.helpers import dataset_of, only_on_sqlite, program, tiny_plan, tiny_series
from tests.servers import Receiver, free_port
from workers.export import send

pytestmark = only_on_sqlite


def dated(hours_ago):
    then = datetime.now() - timedelta(hours=hours_ago)
    return {"SeriesDate": f"{then:%Y%m%d}", "SeriesTime": f"{then:%H%M%S}"}


@pytest.mark.parametrize(
    ("tags", "state"),
    [
        ({"StudyDate": "20200101"}, "sent"),
        (dated(24), "held"),
        ({"SeriesDate": None, "SeriesTime": None}, "held"),
    ],
)
def test_an_imported_scan_goes_out_by_itself_only_if_it_is_fresh(clinic, tmp_path, tags, state):
    save_files(tiny_series(**tags), tmp_path / "usb" / "a" / "cbct")
    save_files(tiny_plan(), tmp_path / "usb" / "b")
    (tmp_path / "usb" / "notes.txt").write_text("not DICOM")
    with Receiver() as tps:
        clinic.configure(send_to=tps.address())
        assert "Stored 21 objects" in run(
            clinic, "import", shutil.make_archive(tmp_path / "x", "zip", tmp_path / "usb")
        )
        run(clinic, "import", tmp_path / "usb")
        clinic.finish()
        assert exports(clinic) == {"send_to": state} and len(tps.received) == (state == "sent")
        assert ("imported, pulled or restored" in clinic.cases[0][1]) == (state == "held") and len(
            clinic.cases
        ) == 1
        run(clinic, "resend", 1)
        assert exports(clinic) == {"send_to": "sent"}


def test_old_scans_give_way_to_a_live_one(clinic, tmp_path):
    run(
        clinic,
        "import",
        save_files(tiny_plan() + tiny_series(**dated(99)) + tiny_series(**dated(75)), tmp_path / "in"),
    )
    clinic.bring(tiny_series(**dated(50)))
    assert clinic.next_job() == (JobKind.ADAPT, 3)


def test_an_import_names_what_it_refuses_and_keeps_the_rest(clinic, tmp_path):
    *slices, last = tiny_series()
    save_files([*tiny_plan(), *tiny_series(), *slices, last[:-9]], tmp_path / "in")
    with pytest.raises(InputError, match="1 of 31 objects were refused"):
        run(clinic, "import", tmp_path / "in")
    assert clinic.states == ["queued", "waiting_for_scan"] and "cut short" in clinic.problems
    (tmp_path / "empty").mkdir()
    for folder, cause in ((tmp_path / "empty", "no DICOM file"), (tmp_path, "holds the data folder")):
        with pytest.raises(InputError, match=cause):
            run(clinic, "import", folder)


@pytest.mark.parametrize(
    ("name", "cases", "problem"),
    [
        ("pancreas", {"waiting_for_scan": 1}, ""),  # the contours on its CBCT list 29 slices that were cut
        ("pinnacle-lung", {}, ""),
        ("varian-obi", {"waiting_for_plan": 2, "failed": 1}, ""),
        ("vendor-objects", {"waiting_for_scan": 1}, "planning CT"),
    ],
)
def test_every_real_file_is_stored(clinic, real_data, name, cases, problem):
    folder = real_data(name)
    files = {path.read_bytes() for path in folder.rglob("*.dcm")}
    run(clinic, "import", folder)
    assert {path.read_bytes() for path in clinic.settings.data.glob("patient-*/*")} == files
    assert Counter(clinic.states) == cases and problem in clinic.problems and "refused" not in clinic.problems


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """Holds a replanned patient with three scans, and someone whose ID starts the same."""
    old, new, our_port = tiny_plan(label="Old"), tiny_plan(label="New"), free_port()
    rtplan = treatment_plan(new[-1], Modality="RTPLAN", SeriesInstanceUID="1.2.3.4")
    today, earlier = (tiny_series(**refers_to(rtplan), **dated(hours)) for hours in (0, 72))
    unmarked = tiny_series("ARIA RadOnc", **dated(240))
    files = [*old, *new, rtplan, *today, *earlier, *unmarked, isocentre_set(unmarked)]
    files += tiny_series(patient_id="P11", StudyInstanceUID="1.2.4")
    with orthanc(
        program("Orthanc", "/usr/sbin"), tmp_path_factory.mktemp("archive") / "store", our_port
    ) as port:
        send(files, "COUCHSIDE", Address("ORTHANC", "127.0.0.1", port))
        yield f"ORTHANC@127.0.0.1:{port}", our_port, today


@contextmanager
def listening(clinic):
    """Stand in for `serve`: show a heartbeat, and run intake."""
    with clinic.database.write() as session:
        session.add(Heartbeat(service=Service.LISTENER, host="here", pid=1, expires_at=now(600)))
    stop = threading.Event()
    intake = threading.Thread(target=repeat, args=(clinic.look, 0.05, stop))
    intake.start()
    try:
        yield
    finally:
        stop.set()
        intake.join()
    clinic.settle()


@pytest.mark.parametrize("retrieve", ["get", "move"])
def test_pull_fetches_todays_scan_with_its_plan_and_older_ones_on_request(
    settings, database, archive, retrieve
):
    address, our_port, _ = archive
    with Clinic(settings.model_copy(update={"dicom_port": our_port}), database) as clinic:
        clinic.configure(archive={"address": address, "retrieve": retrieve})
        with listening(clinic):
            assert "Fetched 7 series" in run(clinic, "pull", "P1")
            assert "nothing new" in run(clinic, "pull", "P1")
            assert "Fetched 1 series" in run(
                clinic, "pull", "P1", "--since", f"{datetime.now() - timedelta(5):%F}"
            )
        assert clinic.states == ["queued"] * 2 and clinic.chosen_plan() == "New" and not clinic.problems
        with database.read() as session:
            assert list(session.scalars(select(Case.historic).order_by(Case.id))) == [False, True]


def test_pull_alone_fetches_the_plan_of_a_held_case(clinic, archive):
    address, _, today = archive
    clinic.bring(today)
    assert clinic.states == ["waiting_for_plan"]
    run(clinic, "pull", "--from", address)
    assert clinic.states == ["queued"] and clinic.chosen_plan() == "New"


def test_pull_says_why_it_got_nothing(clinic, archive):
    address, _, _ = archive
    for arguments, cause in (
        (["P1"], "no archive is set"),
        (["P1", "--from", address, "--retrieve", "move"], "is not running"),
        (["P", "--from", address], "nothing under that patient ID"),
        (["P*", "--from", address], "must not be empty, or hold"),
        (["P1", "--from", f"ORTHANC@127.0.0.1:{free_port()}"], "cannot be reached"),
    ):
        with pytest.raises(InputError, match=cause):
            run(clinic, "pull", *arguments)
    with listening(clinic), pytest.raises(InputError, match=r"C-MOVE with status|could not be sent"):
        run(clinic, "pull", "P11", "--from", address, "--retrieve", "move")  # it knows us at another port
    assert not clinic.cases


def test_a_series_with_fewer_objects_than_the_archive_lists_is_incomplete(clinic):
    slices = tiny_series()
    record_fetch(clinic.database, dataset_of(slices[0]).SeriesInstanceUID, 10)
    clinic.bring(tiny_plan() + slices[:-1])
    assert clinic.states == ["waiting_for_scan"] and "the archive has 1 more" in clinic.cases[0][1]
