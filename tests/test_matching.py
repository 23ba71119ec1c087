"""Which plan a CBCT gets, and why it may get none."""

import random

import pytest
from pydicom import uid
from sqlalchemy import select

from couchside.errors import InputError
from couchside.simulation.course import structure_file
from couchside.structures import Structure
from db.choices import choose_plan, list_plans, mark_active
from db.models import Case
from tests.clinic import isocentre_set, refers_to, registration, treatment_plan
from tests.helpers import circle, dataset_of, edited, only_on_sqlite, tiny_plan, tiny_series

pytestmark = only_on_sqlite


def frame_of(files):
    return {"FrameOfReferenceUID": dataset_of(files[0]).FrameOfReferenceUID}


def drawn_on(slices, label="Edited"):
    return structure_file([Structure("Brainstem", [circle(5, 4, (15, 15))])], slices, label)


def test_contours_on_a_cbct_are_no_plan(clinic):
    first = tiny_series()
    clinic.bring([structure_file([Structure("Brainstem", [circle(5, 4)])], first)])
    clinic.bring(tiny_plan() + first + tiny_series())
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
    clinic.bring([*old, *new, rtplan, *slices])
    if evidence in ("nothing", "registration"):
        assert clinic.states == ["waiting_for_plan"] and "2 plans ('New', 'Old')" in clinic.cases[0][1]
    if evidence == "registration":
        clinic.bring([registration(slices[0], old[0])])
    if evidence != "nothing":
        assert clinic.states == ["queued"] and clinic.chosen_plan() == "Old"


def test_a_late_registration_to_another_ct_withdraws_the_case(clinic):
    new, slices = tiny_plan(label="New"), tiny_series()
    clinic.bring(tiny_plan(label="Old") + slices)
    clinic.bring([registration(slices[0], new[0])])
    assert clinic.states == ["superseded", "waiting_for_plan"]
    clinic.bring(new)
    assert clinic.states == ["superseded", "queued"] and clinic.chosen_plan() == "New"


def test_a_later_plan_leaves_earlier_cases_alone(clinic):
    *ct, structures = tiny_plan(label="Old", IssuerOfPatientID="A")
    clinic.bring([*ct, edited(structures, IssuerOfPatientID=None), *tiny_series(IssuerOfPatientID="A")])
    clinic.age_cases()
    clinic.bring(tiny_plan(label="New", IssuerOfPatientID="A") + tiny_plan(IssuerOfPatientID="B"))
    assert clinic.states == ["queued"] and clinic.chosen_plan() == "Old"


def test_a_replan_that_we_lack_holds_the_case(clinic):
    new = tiny_plan(label="New")
    rtplan = treatment_plan(new[-1])
    clinic.bring(tiny_plan(label="Old") + tiny_series(**refers_to(rtplan)))
    assert "(RTPLAN) that has not been received" in clinic.cases[0][1]
    clinic.bring([rtplan])
    assert "structure set that has not been received" in clinic.cases[0][1]
    clinic.bring(new)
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
    clinic.bring(tiny_series(**cbct))
    clinic.bring(tiny_plan(**plan))
    assert clinic.states == [state] and cause in clinic.cases[0][1]


def test_a_conflicting_birth_date_holds_the_case(clinic):
    clinic.bring(tiny_plan(PatientBirthDate="19500101") + tiny_series(PatientBirthDate="19500102"))
    assert clinic.states == ["waiting_for_plan"] and "differ in birth date" in clinic.cases[0][1]


def test_a_second_plan_of_the_same_export_withdraws_the_guess(clinic):
    clinic.bring(tiny_series() + tiny_plan(label="Neck"))
    clinic.bring(tiny_plan(label="Pelvis"))
    assert clinic.states == ["superseded", "waiting_for_plan"] and "2 plans" in clinic.cases[1][1]


def test_a_registration_still_withdraws_a_case_the_next_day(clinic):
    new, slices = tiny_plan(label="New"), tiny_series()
    clinic.bring(tiny_plan(label="Old") + slices)
    clinic.age_cases()
    clinic.bring([*new, registration(slices[0], new[0])])
    assert clinic.states == ["superseded", "queued"] and clinic.chosen_plan() == "New"


@pytest.mark.parametrize(
    ("against", "cause"),
    [("registration", "not the one of its treatment plan"), ("frame", "frame of reference")],
)
def test_conflicting_evidence_holds_the_case(clinic, against, cause):
    old, new = tiny_plan(label="Old"), tiny_plan(label="New")
    rtplan = treatment_plan(old[-1])
    slices = tiny_series(**refers_to(rtplan), **(frame_of(new) if against == "frame" else {}))
    clinic.bring(
        [*old, *new, rtplan, *slices] + [registration(slices[0], new[0])] * (against == "registration")
    )
    assert clinic.states == ["waiting_for_plan"] and cause in clinic.cases[0][1]


def test_a_registration_tells_apart_two_cts_in_one_frame(clinic):
    old, slices = tiny_plan(label="Old"), tiny_series()
    new = tiny_plan(label="New", **frame_of(old))
    exports = [registration(slices[0], new[0], named=True) for _ in range(2)]  # new UIDs each time
    clinic.bring(old + slices + exports)
    assert "not that of any plan received" in clinic.cases[0][1]
    clinic.bring(new)
    assert clinic.chosen_plan() == "New"


def test_registrations_that_tell_nothing_are_passed_over(clinic):
    old, new, first, second = tiny_plan(label="Old"), tiny_plan(label="New"), tiny_series(), tiny_series()
    ours = registration(first[0], old[0], named=True, ManufacturerModelName="Couchside")
    raw_data = edited(registration(first[0], old[0]), SOPClassUID=uid.RawDataStorage, Modality="REG")
    assert not any(
        clinic.bring([*old, *new, *first, *second, ours, raw_data, registration(first[0], second[0])])
    )
    assert [reason[:23] for _, reason in clinic.cases] == ["The patient has 2 plans"] * 2


@pytest.mark.parametrize("sign", ["treatment plan", "ct"])
def test_the_only_plan_is_not_taken_while_a_replan_is_in_part_here(clinic, sign):
    new = tiny_plan(label="New")
    part, tags = ([treatment_plan(new[-1])], {}) if sign == "treatment plan" else (new[:-1], frame_of(new))
    clinic.bring(tiny_plan(label="Old") + part + tiny_series(**tags))
    assert clinic.states == ["waiting_for_plan"] and "has not been received" in clinic.cases[0][1]


def test_a_verification_phantom_is_never_a_candidate(clinic):
    real, phantom = tiny_plan(label="Real"), tiny_plan(label="Phantom")
    check = treatment_plan(phantom[-1], PlanIntent="VERIFICATION")
    clinic.bring([*phantom, check, *tiny_series()])
    assert "only a verification plan uses" in clinic.cases[0][1] and not list_plans(clinic.database, "P1")
    on_patient = treatment_plan(real[-1], PlanIntent="VERIFICATION")
    clinic.bring([*real, treatment_plan(real[-1]), on_patient])
    assert clinic.states == ["queued"] and clinic.chosen_plan() == "Real"
    clinic.bring(tiny_series(**refers_to(check)))
    assert "may be of a phantom" in clinic.cases[1][1]


def test_our_output_and_edits_of_it_are_no_plan_even_without_their_cbct(clinic):
    gone, other = tiny_series("ARIA RadOnc"), tiny_series("ARIA RadOnc")
    ours = edited(drawn_on(other), ManufacturerModelName="Couchside")
    clinic.bring([ours, drawn_on(gone), isocentre_set(gone), *tiny_plan(), *tiny_series()])
    assert clinic.states == ["queued"] and clinic.chosen_plan() == "Plan" and not clinic.problems


@pytest.mark.parametrize(
    ("model", "cbct"),
    [
        *((model, True) for model in ("Patient Verification", "OBI Cone-beam CT", "Trilogy Cone Beam CT")),
        *((model, True) for model in ("Acuity Cone-beam CT", "Halcyon - PVA", "RDS - PVA", "Elekta XVI")),
        ("ARIA RadOnc", False),
    ],
)
def test_known_models_mark_a_cbct(clinic, model, cbct):
    clinic.bring(tiny_series(model, slices=8))
    assert clinic.states == ["waiting_for_plan"] * cbct


def numbers(clinic, patient_id="P1"):
    return {plan["label"]: plan["id"] for plan in list_plans(clinic.database, patient_id)}


def test_the_active_plan_serves_scans_without_evidence_until_a_new_set_arrives(clinic):
    neck, pelvis = tiny_plan(label="Neck"), tiny_plan(label="Pelvis")
    clinic.bring(neck + pelvis + (first := tiny_series()))
    mark_active(clinic.database, "P1", numbers(clinic)["Neck"], "physicist")
    clinic.settle()
    assert clinic.chosen_plan() == "Neck"
    clinic.bring([drawn_on(first), *tiny_series(**frame_of(pelvis))])
    assert clinic.chosen_plan() == "Pelvis"
    assert [plan["active"] for plan in list_plans(clinic.database, "P1")] == [True, False]
    clinic.age_cases()
    clinic.bring(tiny_plan(label="Replan") + tiny_series())
    assert clinic.states == ["queued", "queued", "waiting_for_plan"]
    assert not any(plan["active"] for plan in list_plans(clinic.database, "P1"))


def test_a_choice_is_remembered_for_its_treatment_plan_until_that_contradicts_it(clinic):
    old, new = tiny_plan(label="Old"), tiny_plan(label="New")
    rtplan = treatment_plan(new[-1])
    clinic.bring(old + new + tiny_series(**refers_to(rtplan)))
    choose_plan(clinic.database, 1, numbers(clinic)["Old"], "physicist")
    clinic.bring(tiny_series(**refers_to(rtplan)))
    assert clinic.states == ["queued"] * 2 and clinic.chosen_plan() == "Old"
    clinic.bring(tiny_series(**refers_to(treatment_plan(new[-1]))) + tiny_series())
    assert clinic.states[2:] == ["waiting_for_plan"] * 2
    clinic.bring([rtplan])
    assert clinic.states[:2] == ["superseded"] * 2 and "uses another" in clinic.cases[-1][1]
    choose_plan(clinic.database, 6, numbers(clinic)["Old"], "physicist")
    clinic.settle()
    assert clinic.states[-1] == "queued" and clinic.chosen_plan() == "Old"


def test_a_choice_cannot_cross_patients(clinic):
    clinic.bring(tiny_plan("P2") + tiny_plan(IssuerOfPatientID="A") + tiny_series(IssuerOfPatientID="B"))
    for patient_id, cause in (("P2", "has no plan"), ("P1", "another issuer")):
        with pytest.raises(InputError, match=cause):
            choose_plan(clinic.database, 1, numbers(clinic, patient_id)["Plan"], "physicist")
    clinic.settle()
    assert clinic.states == ["waiting_for_plan"]


@pytest.fixture(scope="module")
def a_week_of_objects():
    """Three patients: a replan with every kind of evidence, two sites with none, and a scan with a gap."""
    old, new, phantom = (tiny_plan(label=label, slices=8) for label in ("Old", "New", "Phantom"))
    rtplan = treatment_plan(new[-1])
    referring, registered = tiny_series(slices=9, **refers_to(rtplan)), tiny_series("ARIA RadOnc", slices=10)
    files = [*old, *new, *phantom, rtplan, treatment_plan(phantom[-1], PlanIntent="VERIFICATION")]
    files += [*referring, *registered, isocentre_set(registered), drawn_on(registered)]
    files.append(registration(registered[0], old[0], named=True))
    files += tiny_plan("P2", "Neck", slices=8) + tiny_plan("P2", "Pelvis", slices=8)
    files += tiny_series(patient_id="P2", slices=11)
    holed = tiny_series(patient_id="P3", slices=13)
    return files + tiny_plan("P3", slices=8) + holed[:5] + holed[6:]


@pytest.mark.parametrize("seed", range(8))
def test_order_duplicates_and_association_boundaries_never_change_the_end(clinic, a_week_of_objects, seed):
    rng = random.Random(seed)
    runs = [
        a_week_of_objects[at : at + 3 ** (seed % 3)]
        for at in range(0, len(a_week_of_objects), 3 ** (seed % 3))
    ]
    runs += rng.sample(runs, len(runs) // 5)
    rng.shuffle(runs)
    files = [data for run in runs for data in run]
    while files:
        count = rng.choice([1, 3, 10, 25])
        clinic.bring(files[:count], settle=rng.random() < 0.6)
        files = files[count:]
    clinic.settle()
    with clinic.database.read() as session:
        end = [
            (
                case.slices,
                case.state,
                case.plan and (case.plan.structure_set.header["label"], case.plan.slices),
            )
            for case in session.scalars(select(Case).where(Case.state != "superseded").order_by(Case.slices))
        ]
    assert end == [
        (9, "queued", ("New", 8)),
        (10, "queued", ("Old", 8)),
        (11, "waiting_for_plan", None),
        (12, "waiting_for_scan", None),
    ]
    assert not clinic.problems
