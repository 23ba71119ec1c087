"""Storing and sealing, over real sockets, on SQLite and PostgreSQL."""

import errno
import io
import os
import random

import pytest
from pydicom import uid
from sqlalchemy import select
from sqlalchemy.exc import OperationalError

from couchside.dicom.inputs import read_cbct
from couchside.settings import Address
from db import queue
from db.inputs import read_objects, slice_objects
from db.models import Case, Instance
from dicom_listener.inbox import Inbox
from dicom_listener.transfer import Transfer, recover
from tests.clinic import isocentre_set
from tests.dicom_files import enhanced
from tests.helpers import dataset_of, edited, only_on_sqlite, tiny_plan, tiny_series
from workers.export import send


def test_echo_and_durable_store_on_loopback(clinic):
    data = tiny_series()[0]
    with clinic.association() as link:
        assert link.send_c_echo().Status == 0
        assert link.send_c_store(dataset_of(data)).Status == 0
    clinic.look()
    with clinic.database.read() as session:
        file = session.scalars(select(Instance.file)).one()
    assert dataset_of(clinic.database.files.get(file)) == dataset_of(data)
    assert clinic.server.server_address[0] == "127.0.0.1"
    assert (clinic.settings.data / file).stat().st_mode & 0o077 == 0


def test_cbct_waits_for_its_plan_and_then_goes_on(clinic):
    *ct, structures = tiny_plan()
    clinic.send(tiny_series())
    assert clinic.states == ["waiting_for_plan"] and "No plan has been received" in clinic.cases[0][1]
    clinic.send([structures])
    assert "planning CT has not been received" in clinic.cases[0][1]
    clinic.send(ct)
    assert clinic.cases == [("queued", "")] and not clinic.problems


@pytest.mark.parametrize("seed", range(4))
def test_any_order_of_arrival_ends_the_same(clinic, seed):
    rng = random.Random(seed)
    files = tiny_plan() + tiny_series() + tiny_plan("P2") + tiny_series(patient_id="P2")
    files += rng.sample(files, 6)
    rng.shuffle(files)
    while files:
        count = rng.randint(1, 20)
        clinic.send(files[:count], settle=rng.random() < 0.5)
        files = files[count:]
    clinic.settle()
    with clinic.database.read() as session:
        current = list(session.scalars(select(Case).where(Case.state != "superseded")))
        assert [(case.state, case.slices, case.plan.slices) for case in current] == [("queued", 10, 10)] * 2
        assert all(case.series.patient_id == case.plan.series.patient_id for case in current)


def test_a_gap_holds_the_case_but_not_the_next_patient(clinic):
    slices = tiny_series()
    clinic.send(tiny_plan() + slices[:4] + slices[5:] + tiny_plan("P2") + tiny_series(patient_id="P2"))
    held, queued = sorted(clinic.cases, reverse=True)
    assert (held[0], queued[0]) == ("waiting_for_scan", "queued") and "gaps: 1 missing" in held[1]
    clinic.send(slices[4:5])
    assert clinic.states == ["queued", "queued"]


def test_an_aborted_series_is_not_whole_until_it_is_sent_again(clinic):
    slices = tiny_series()
    clinic.send(tiny_plan())
    clinic.send(slices, abort=True)
    assert clinic.states == ["waiting_for_scan"] and "broke off" in clinic.cases[0][1]
    clinic.send(slices)
    assert clinic.states == ["queued"]
    clinic.send(slices[:3], abort=True)
    assert clinic.states == ["queued"]


def test_a_slice_list_seals_at_once_and_marks_a_cbct(clinic):
    slices = tiny_series("Some model")
    clinic.send(tiny_plan())
    with clinic.association() as link:
        for data in [*slices, isocentre_set(slices)]:
            link.send_c_store(dataset_of(data))
        clinic.look()
        assert clinic.states == ["queued"]


def test_a_late_slice_list_withdraws_a_short_series(clinic):
    slices = tiny_series()
    clinic.send(tiny_plan() + slices[:-1])
    clinic.send([isocentre_set(slices)])
    assert clinic.states == ["superseded", "waiting_for_scan"] and "lacks 1 of" in clinic.cases[1][1]


@pytest.mark.parametrize("late", ["cbct", "planning ct"])
def test_a_late_slice_supersedes_the_case(clinic, late):
    plan, slices = tiny_plan(), tiny_series()
    last = slices.pop() if late == "cbct" else plan.pop(-2)
    clinic.send(plan + slices)
    clinic.send([last])
    assert clinic.states == ["superseded", "queued"]


def test_a_stack_shorter_than_usual_carries_a_doubt(clinic):
    for count in (12, 12, 12, 9):
        clinic.send(tiny_series(slices=count))
    with clinic.database.read() as session:
        doubts = [case.series.reason for case in session.scalars(select(Case).order_by(Case.id))]
    assert doubts == [None, None, None, "The CBCT has 9 slices, and this scanner usually sends 12."]


def test_the_same_uid_with_other_pixels_overwrites_nothing(clinic):
    slices = tiny_series()
    clinic.send(tiny_plan() + slices + [edited(slices[0], PixelData=bytes(512))])
    assert clinic.states == ["failed"] and "same SOP instance UID" in clinic.cases[0][1]
    assert len(list(clinic.settings.data.glob("patient-*/*.dcm"))) == 22


@pytest.mark.parametrize("together", [True, False])
def test_an_unreadable_slice_is_refused_kept_and_holds_only_its_series(clinic, together):
    *slices, last = tiny_series()
    bad, rest = [edited(last, PixelData=b"\0\0")], tiny_plan() + slices + tiny_series()
    statuses = clinic.send(bad + rest) if together else clinic.send(bad) + clinic.send(rest)
    assert statuses == [0xC000] + [0] * 30
    assert "refused: a slice has too few pixels" in clinic.problems
    assert len(list(clinic.settings.data.glob("refused/*"))) == 1
    assert clinic.states == ["waiting_for_scan", "queued"] and "could not be read" in clinic.cases[0][1]
    clinic.send([last])
    assert clinic.states == ["queued", "queued"]


def test_a_full_disk_is_never_acknowledged(clinic, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert clinic.send(tiny_series()[:1]) == [0xA700]
    assert not list(clinic.settings.data.glob("patient-*/*"))


def test_objects_that_we_do_not_use_are_stored(clinic):
    assert clinic.send([edited(tiny_series()[0], SOPClassUID=uid.RTDoseStorage, PatientID="../../x")]) == [0]
    assert len(list(clinic.settings.data.glob("patient-*/*.dcm"))) == 1
    assert not clinic.cases and not clinic.problems


def test_an_unmarked_ct_waits_visibly_unless_its_sender_is_a_cbct(clinic):
    clinic.settings = clinic.settings.model_copy(update={"cbct_senders": ["LINAC"]})
    clinic.send(tiny_series("ARIA RadOnc"))
    assert not clinic.cases and "nothing marks it as a CBCT" in clinic.problems
    clinic.send(tiny_series("ARIA RadOnc"), sender="LINAC")
    assert clinic.states == ["waiting_for_plan"]


def test_a_resend_of_the_first_slices_does_not_make_up_for_an_abort(clinic):
    slices = tiny_series(slices=12)
    clinic.bring(tiny_plan())
    clinic.bring(slices[:9], abort=True)
    clinic.bring(slices[:2])
    assert clinic.states == ["waiting_for_scan"]
    clinic.bring(slices[9:])
    assert clinic.states == ["queued"]


def test_a_list_of_only_some_slices_proves_nothing(clinic):
    slices = tiny_series(slices=12)
    clinic.bring([*tiny_plan(), isocentre_set(slices[:8])])
    clinic.bring(slices[:10], abort=True)
    assert clinic.states == ["waiting_for_scan"]


def test_an_association_for_each_slice_makes_one_case(clinic):
    clinic.bring(tiny_plan())
    clinic.server.settings = clinic.settings.model_copy(update={"settle_seconds": 60})
    *slices, last = tiny_series()
    for data in slices:
        clinic.send([data], settle=False)
        clinic.look()
    clinic.server.settings = clinic.settings
    clinic.send([last])
    assert clinic.states == ["queued"]


@pytest.mark.parametrize("late", ["cbct", "planning ct"])
def test_a_slice_that_is_refused_late_withdraws_the_case(clinic, late):
    plan, slices = tiny_plan(), tiny_series()
    last = slices.pop() if late == "cbct" else plan.pop(-2)
    clinic.bring(plan + slices)
    assert clinic.bring([last[:-10]]) == [0xC000]
    assert clinic.states[0] == "superseded" and "1 of its slices could not be read" in clinic.cases[1][1]


def test_a_resend_in_another_compression_changes_nothing(clinic):
    slices = tiny_series()
    clinic.bring(tiny_plan() + slices)
    dataset, packed = dataset_of(slices[0]), io.BytesIO()
    dataset.compress(uid.RLELossless, generate_instance_uid=False)
    dataset.save_as(packed)
    assert clinic.bring([packed.getvalue()]) == [0] and clinic.states == ["queued"]


def test_what_was_acknowledged_survives_a_crash(clinic, monkeypatch):
    slices, dying = tiny_series(), Inbox(clinic.database, 0)
    transfer, synced = Transfer(dying, "LINAC"), []
    monkeypatch.setattr(os, "fsync", lambda handle: synced.append(os.fstat(handle).st_ino))
    for data in tiny_plan() + slices:
        assert transfer.store([data]).status == 0
        assert synced[-2:] == [max(dying.folder.iterdir()).stat().st_ino, dying.folder.stat().st_ino]
    torn = dying.write([tiny_series()[0]], "LINAC").path
    torn.write_bytes(torn.read_bytes()[:-2] + b"\7\7")
    recover(clinic.server.inbox)
    assert not list(clinic.settings.data.glob("patient-*/*"))  # its owner lives

    dying._claim.close()
    recover(Inbox(clinic.database, 0))
    clinic.settle()
    assert clinic.states == ["waiting_for_scan"] and len(list(clinic.settings.data.glob("patient-*/*"))) == 21
    assert queue.show_case(clinic.database, 1)["sender"] == "LINAC" and not dying.folder.exists()
    clinic.bring(slices)
    assert clinic.states == ["queued"]


def test_objects_wait_out_a_database_outage(clinic, monkeypatch):
    def down():
        raise OperationalError("", {}, ConnectionError("down"))

    with monkeypatch.context() as patch:
        patch.setattr(clinic.database, "write", down)
        assert not any(clinic.send(tiny_plan() + tiny_series(), settle=False))
        with pytest.raises(OperationalError):
            clinic.look()
    clinic.settle()
    assert clinic.states == ["queued"] and not list(clinic.server.inbox.folder.iterdir())


def test_odd_text_in_keys_is_stored_or_refused_and_holds_up_nothing(clinic):
    odd = [{"PatientID": "x" * 300}, {"SOPInstanceUID": "1.2\0.3"}, {"SeriesInstanceUID": "../../x"}]
    dose = edited(tiny_series()[0], SOPClassUID=uid.RTDoseStorage)
    assert clinic.bring([edited(dose, **tags) for tags in odd] + tiny_plan() + tiny_series())[:3] == [
        0xC000,
        0,
        0,
    ]
    assert clinic.states == ["queued"] and "over 256 characters" in clinic.problems


@only_on_sqlite
def test_an_enhanced_ct_in_two_parts_makes_one_scan(clinic):
    slices = tiny_series(slices=12)
    send(
        [*tiny_plan(), enhanced(slices[:9])], "LINAC", Address("US", "127.0.0.1", clinic.settings.dicom_port)
    )
    clinic.settle()
    clinic.bring([enhanced(slices[9:])])
    assert clinic.states == ["superseded", "queued"]
    with clinic.database.read() as session:
        cases = session.scalars(select(Case).order_by(Case.id))
        files = [slice_objects(session, case.series, case.slices) for case in cases]
    assert [read_cbct(read_objects(clinic.database, each)).volume.grid.shape[0] for each in files] == [9, 12]
