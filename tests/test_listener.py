"""Storing, sealing and plan matching, over real sockets, on SQLite and PostgreSQL."""

import errno
import os
import random
from types import SimpleNamespace

import numpy as np
import pytest
from pydicom import uid
from sqlalchemy import select

from couchside.simulation.course import structure_file
from couchside.structures import Structure
from db.models import Case, Instance
from dicom_listener.server import Listener
from tests.clinic import Clinic, refers_to, registration, treatment_plan
from tests.helpers import circle, dataset_of, edited, tiny_plan, tiny_series
from tests.servers import free_port


def isocentre_set(slices):
    return structure_file([Structure("AcqIsocenter", points=[np.zeros(3)], roi_type="ACQ_ISOCENTER")], slices)


def test_echo_and_durable_store_on_loopback(clinic):
    data = tiny_series()[0]
    with clinic.association() as link:
        assert link.send_c_echo().Status == 0
        assert link.send_c_store(dataset_of(data)).Status == 0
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


def test_an_object_of_another_class_than_announced_is_refused(clinic):
    data = tiny_series()[0]
    request = SimpleNamespace(AffectedSOPClassUID=uid.RTPlanStorage, AffectedSOPInstanceUID="1.2")
    with clinic.association() as link:
        event = SimpleNamespace(assoc=link, request=request, encoded_dataset=lambda: data)
        assert Listener(clinic.settings, clinic.database)._on_store(event).Status == 0xA900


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


def test_contours_on_a_cbct_are_no_plan(clinic):
    first = tiny_series()
    clinic.send([structure_file([Structure("Brainstem", [circle(5, 4)])], first)])
    clinic.send(tiny_plan() + first + tiny_series())
    assert clinic.states == ["queued", "queued"] and not clinic.problems


@pytest.mark.parametrize("evidence", ["nothing", "plan reference", "registration", "frame"])
def test_one_of_several_plans_is_chosen_only_on_evidence(clinic, evidence):
    old, new = tiny_plan(label="Old"), tiny_plan(label="New")
    rtplan = treatment_plan(old[-1])
    tags = {
        "plan reference": refers_to(rtplan),
        "frame": {"FrameOfReferenceUID": dataset_of(old[0]).FrameOfReferenceUID},
    }
    slices = tiny_series(**tags.get(evidence, {}))
    clinic.send([*old, *new, rtplan, *slices])
    if evidence in ("nothing", "registration"):
        assert clinic.states == ["waiting_for_plan"] and "2 plans ('New', 'Old')" in clinic.cases[0][1]
    if evidence == "registration":
        clinic.send([registration(slices[0], old[0])])
    if evidence != "nothing":
        assert clinic.states == ["queued"] and clinic.chosen_plan() == "Old"


def test_a_late_registration_to_another_ct_withdraws_the_case(clinic):
    new, slices = tiny_plan(label="New"), tiny_series()
    clinic.send(tiny_plan(label="Old") + slices)
    clinic.send([registration(slices[0], new[0])])
    assert clinic.states == ["superseded", "waiting_for_plan"]
    clinic.send(new)
    assert clinic.states == ["superseded", "queued"] and clinic.chosen_plan() == "New"


def test_a_later_plan_leaves_earlier_cases_alone(clinic):
    *ct, structures = tiny_plan(label="Old", IssuerOfPatientID="A")
    clinic.send([*ct, edited(structures, IssuerOfPatientID=None), *tiny_series(IssuerOfPatientID="A")])
    clinic.send(tiny_plan(label="New", IssuerOfPatientID="A") + tiny_plan(IssuerOfPatientID="B"))
    assert clinic.states == ["queued"] and clinic.chosen_plan() == "Old"


def test_a_replan_that_we_lack_holds_the_case(clinic):
    new = tiny_plan(label="New")
    rtplan = treatment_plan(new[-1])
    clinic.send(tiny_plan(label="Old") + tiny_series(**refers_to(rtplan)))
    assert "(RTPLAN) that has not been received" in clinic.cases[0][1]
    clinic.send([rtplan])
    assert "structure set that has not been received" in clinic.cases[0][1]
    clinic.send(new)
    assert clinic.chosen_plan() == "New"


@pytest.mark.parametrize(
    ("plan", "cbct", "state", "cause"),
    [
        ({}, {"PatientName": "Other^Person"}, "waiting_for_plan", "differ in patient name"),
        ({"IssuerOfPatientID": "A"}, {"IssuerOfPatientID": "B"}, "waiting_for_plan", "No plan"),
        ({"IssuerOfPatientID": "A"}, {}, "queued", ""),
        ({"PatientID": ""}, {"PatientID": ""}, "waiting_for_plan", "no patient ID"),
    ],
)
def test_identity_is_cross_checked(clinic, plan, cbct, state, cause):
    clinic.send(tiny_series(**cbct))
    clinic.send(tiny_plan(**plan))
    assert clinic.states == [state] and cause in clinic.cases[0][1]


def test_only_allowed_senders_get_in(settings, database):
    guarded = Clinic(
        settings.model_copy(update={"allowed_senders": ["LINAC@127.0.0.1"], "dicom_port": free_port()}),
        database,
    )
    try:
        with guarded.association("STRANGER") as link:
            assert link.is_rejected
        assert guarded.send(tiny_series()[:1], sender="LINAC") == [0]
    finally:
        guarded.server.shutdown()
    assert "not in allowed_senders" in guarded.problems
