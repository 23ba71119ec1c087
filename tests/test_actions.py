"""Outputs by destination, and what a person can do about a case."""

import json

import numpy as np
import pytest
from pydicom import uid
from sqlalchemy import select

from couchside.dicom.inputs import read_cbct
from couchside.dicom.keyholes import with_keyholes
from couchside.dicom.writing import encode
from couchside.errors import InputError
from couchside.simulation.course import structure_file
from couchside.structures import Structure
from db import actions, jobs
from db.inputs import read_objects, slice_objects
from db.models import AuditEvent, Case, CaseState, JobKind
from db.transitions import create_exports
from tests.clinic import exports, item, registration, run
from tests.helpers import circle, dataset_of, edited, identity, only_on_sqlite, stated, tiny_plan, tiny_series
from tests.servers import Receiver
from workers import compute


def audited(clinic):
    with clinic.database.read() as session:
        events = session.scalars(select(AuditEvent).order_by(AuditEvent.id))
        return [(event.event, event.detail["actor"]) for event in events if "actor" in event.detail]


@only_on_sqlite
@pytest.mark.parametrize("flagged", [False, True])
def test_each_destination_gets_what_it_is_set_to(clinic, flagged):
    slices = tiny_series()
    ring = structure_file([Structure("Ring", [circle(9, 4, (15, 15)), circle(4, 4, (15, 15))])], slices)
    with Receiver() as tps:
        choices = {
            "plain": {},
            "keyhole": {"holes": "keyhole", "flagged": "send", "senders": ["LINAC"]},
            "shadow": {"shadow": True, "flagged": "send"},
            "other_room": {"senders": ["OTHER"], "flagged": "send"},
        }
        clinic.configure(destinations={k: v | {"address": tps.address(k)} for k, v in choices.items()})
        clinic.bring(tiny_plan() + slices, sender="LINAC")
        clinic.finish(ring, ["Doubtful."] * flagged)
        assert exports(clinic) == {"keyhole": "sent", "shadow": "shadow"} | (
            {} if flagged else {"plain": "sent"}
        )
        loops = {name: len(each.ROIContourSequence[0].ContourSequence) for name, each in tps.received}
        assert loops == {"keyhole": 1} | ({} if flagged else {"plain": 2})
        assert dict(tps.received)["keyhole"] == dataset_of(with_keyholes(ring))

        with clinic.database.write() as session:  # as an approval would
            case = session.get(Case, 1)
            case.state = CaseState.PASSED
            create_exports(session, case, clinic.settings)
        assert exports(clinic)["plain"] == "sent" and len(tps.received) == 2


@only_on_sqlite
@pytest.mark.parametrize(("change", "state"), [({"shadow": True}, "shadow"), ({}, "held")])
def test_a_stricter_setting_stops_exports_that_already_wait_and_resends(clinic, change, state):
    with Receiver() as tps:
        clinic.configure(destinations={"tps": {"address": tps.address(), "flagged": "send"}})
        clinic.bring(tiny_plan() + tiny_series())
        clinic.finish(reasons=["Doubtful."])
        clinic.configure(destinations={"tps": {"address": tps.address()}}, **change)
        assert exports(clinic) == {"tps": state}
        run(clinic, "resend", 1)
        assert exports(clinic) == {"tps": state} and not tps.received


@only_on_sqlite
def test_exports_use_tls_unless_a_destination_opts_out(clinic, certificates):
    with Receiver(tls=identity(certificates, "peer").context(server=True)) as secure, Receiver() as plain:
        destinations = {
            "secure": {"address": secure.address()},
            "plain": {"address": plain.address(), "tls": False},
        }
        clinic.configure(tls=identity(certificates, "us"), destinations=destinations)
        clinic.bring(tiny_plan() + tiny_series())
        clinic.finish()
        assert exports(clinic) == {"secure": "sent", "plain": "sent"}
        assert len(secure.received) == len(plain.received) == 1


@only_on_sqlite
def test_a_real_case_starts_from_the_couch_match_and_sends_its_registrations(
    clinic, course, fraction, monkeypatch
):
    def entry(data, matrix):
        step = item(
            FrameOfReferenceTransformationMatrix=[round(value, 6) for value in matrix.ravel().tolist()]
        )
        frame = dataset_of(data).FrameOfReferenceUID
        return item(FrameOfReferenceUID=frame, MatrixRegistrationSequence=[item(MatrixSequence=[step])])

    ct, cbct, match = course.ct_files[0], fraction.files[0], np.asarray(fraction.motion.matrix, float)
    reg = edited(registration(ct, cbct), RegistrationSequence=[entry(ct, np.eye(4)), entry(cbct, match)])
    starts, real = [], compute.adapt_outcome
    monkeypatch.setattr(compute, "adapt_outcome", lambda *a, **k: starts.append(k["start"]) or real(*a, **k))
    with Receiver() as full, Receiver(classes=[uid.RTStructureSetStorage]) as picky:
        both = {"rigid_reg": True, "deformable_reg": True, "flagged": "send"}
        clinic.configure(
            destinations={
                "full": both | {"address": full.address()},
                "picky": both | {"address": picky.address()},
            }
        )
        clinic.bring([*course.plan_files, *fraction.files, reg], abort=True)
        run(clinic, "accept", 1)
        clinic.settle()
        clinic.work(JobKind.ADAPT)
        assert exports(clinic) == {"full": "sent", "picky": "sent"}
    assert np.allclose(starts, [match], atol=1e-4)
    assert [each.SOPClassUID for _, each in full.received] == stated("Classes that we send")
    assert picky.received[0][1].StructureSetLabel.endswith("REVIEW")
    ((state, reasons),) = clinic.cases
    assert state == "needs_review" and "accepted an incomplete CBCT: the transfer broke off" in reasons
    assert "the deformable registration was not delivered" in reasons
    assert clinic.bring([encode(each) for _, each in full.received]) == [0] * 3
    assert clinic.states == ["needs_review"] and not clinic.problems


def test_a_person_chooses_and_activates_plans(clinic):
    clinic.bring(tiny_plan(label="Neck") + tiny_plan(label="Pelvis") + tiny_series(PatientName="Other^Name"))
    neck, pelvis = (plan["id"] for plan in json.loads(run(clinic, "plans", "P1", "--json")))
    assert "Pelvis" in run(clinic, "cases", 1).split("Label")[1]
    run(clinic, "activate", "P1", neck, "--by", "physicist")
    clinic.settle()
    assert "differ in patient name" in clinic.cases[0][1] and "active" in run(clinic, "plans", "P1")
    run(clinic, "choose", 1, pelvis, "--by", "oncologist")
    run(clinic, "activate", "P1", "--clear", "--by", "physicist")
    clinic.settle()
    assert clinic.chosen_plan() == "Pelvis" and "active" not in run(clinic, "plans", "P1")
    marked = ("plan_marked_active", "physicist")
    assert audited(clinic) == [marked, ("plan_chosen", "oncologist"), marked]
    for arguments, cause in ((["choose", 1, neck], "is queued"), (["activate", "P9", neck], "no patient")):
        with pytest.raises(InputError, match=cause):
            run(clinic, *arguments)


def test_an_accepted_scan_is_its_longest_run_until_a_slice_arrives(clinic):
    slices = tiny_series(slices=14)
    clinic.bring(tiny_plan() + slices[:2] + slices[3:])
    run(clinic, "accept", 1, "--by", "therapist")
    clinic.settle()
    with clinic.database.read() as session:
        case = session.get(Case, 1)
        cbct = read_cbct(read_objects(clinic.database, slice_objects(session, case.series, case.slices)))
        assert (
            case.state == "queued"
            and "accepted an incomplete CBCT: the series has gaps" in case.series.reason
        )
    assert [header.sop_uid for header in cbct.headers] == [dataset_of(s).SOPInstanceUID for s in slices[3:]]
    clinic.bring(slices[2:3])
    assert clinic.states == ["superseded", "queued"] and audited(clinic) == [("series_accepted", "therapist")]
    clinic.bring(tiny_series()[:5])
    for case_id, cause in ((2, "only an incomplete one"), (3, "too little")):
        with pytest.raises(InputError, match=cause):
            run(clinic, "accept", case_id)


@only_on_sqlite
def test_an_accepted_planning_ct_flags_its_plan(clinic):
    plan = tiny_plan(slices=12)
    clinic.bring(plan[:1] + plan[2:] + tiny_series())
    assert "its planning CT, series 1, cannot be used" in clinic.cases[0][1]
    run(clinic, "accept", "--series", 1)
    clinic.settle()
    assert clinic.states == ["queued"] and "accepted an incomplete planning CT" in run(clinic, "plans", "P1")


def test_a_failed_case_and_its_failed_plan_are_tried_again(clinic):
    clinic.bring(tiny_plan() + tiny_series())
    with pytest.raises(InputError, match="is queued"):
        run(clinic, "retry", 1)
    for kind in (JobKind.ADAPT, JobKind.PREPARE):
        with clinic.database.write() as session:
            jobs.fail(session, jobs.claim(session, clinic.due_jobs(kind)[0], 60), "no memory", retry=False)
    with pytest.raises(InputError, match="name of whoever"):
        actions.retry_case(clinic.database, 1, " ")
    assert clinic.states == ["failed"]
    run(clinic, "retry", 1, "--by", "physicist")
    clinic.settle()
    clinic.finish()
    assert (
        clinic.states == ["passed"]
        and not clinic.problems
        and audited(clinic) == [("case_retried", "physicist")]
    )


def test_a_resend_keeps_its_uid_and_never_releases_what_must_not_go(clinic):
    slices = tiny_series(slices=11)
    with Receiver() as tps:
        clinic.configure(send_to=tps.address())
        clinic.bring(tiny_plan() + slices[:-1])
        clinic.finish()
        exports(clinic)
        run(clinic, "resend", 1, "--to", "send_to", "--by", "physicist")
        assert exports(clinic) == {"send_to": "sent"} and tps.received[0] == tps.received[1]
        run(clinic, "resend", 1)
        clinic.bring(slices[-1:])
        clinic.finish(reasons=["Doubtful."])
        assert "do not use them" in clinic.problems
        for case_id, cause in ((1, "superseded"), (2, "needs_review, and has no export"), (3, "no case 3")):
            with pytest.raises(InputError, match=cause):
                run(clinic, "resend", case_id)
        assert exports(clinic) == {"send_to": "cancelled"} and len(tps.received) == 2
    assert audited(clinic)[0] == ("export_resent", "physicist")
