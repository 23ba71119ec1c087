"""The view's job: when it runs, and that it shows the result's own registration."""

import pytest
from sqlalchemy import select

from couchside import pipeline
from couchside.quality import structure_checks
from db import jobs, views
from db.models import Case, ExpectedChange, Job
from tests.desk import scan
from tests.helpers import dataset_of, only_on_sqlite
from workers import compute

pytestmark = only_on_sqlite


def test_views_give_way_to_live_scans_and_can_fail_alone(desk):
    def fail(kind):
        with desk.database.write() as session:
            jobs.fail(
                session, jobs.claim(session, desk.clinic.due_jobs(kind)[0], 60), "no memory", retry=False
            )

    desk.configure(send_to="TPS@127.0.0.1:1")
    desk.plan()
    with desk.database.write() as session:
        session.scalars(select(Job)).one().state = "done"
    desk.adapt(scan(), view=False)
    desk.adapt(scan(day="20250302"), -0.4, view=False)
    desk.clinic.let_time_pass()
    assert desk.clinic.next_job()[0] == "view"
    desk.post("/cases/2/opened")
    assert desk.clinic.next_job() == ("view", 2)
    desk.clinic.bring(scan(day="20250303"))
    assert desk.clinic.next_job() == ("adapt", 3)
    fail("view")
    case = desk.get("/cases/1")
    assert (case["state"], case["view"]) == ("passed", "failed") and "no memory" in desk.clinic.problems
    assert desk.post("/cases/1/retry").json()["view"] == "pending"


def test_a_view_after_a_crash_is_that_of_the_result(desk, course, fraction, monkeypatch):
    """On the same case, the real worker applies an accepted change before it writes the label."""
    clinic, real = desk.clinic, structure_checks.check_contour

    def shrunk(rule, entry):
        entry.volume_change = -0.43 if rule.organ == "Parotid_L" else 0
        entry.threshold = 0.1
        real(rule, entry)

    monkeypatch.setattr(structure_checks, "check_contour", shrunk)
    clinic.bring([*course.plan_files, *fraction.files])
    with desk.database.write() as session:
        plan = session.get_one(Case, 1).plan.structure_set_id
        session.add(
            ExpectedChange(
                structure_set_id=plan, case_id=1, structure="Parotid_L", volume_change=-0.41, by="x"
            )
        )
    clinic.work("adapt")
    case, result = desk.get("/cases/1"), dataset_of(desk.get("/cases/1/rtstruct").content)
    assert (case["state"], case["view"]) == ("passed", "pending") and result.StructureSetLabel.endswith(
        "AUTO"
    )
    assert any("was accepted in case 1" in roi.ROIDescription for roi in result.StructureSetROISequence)

    wanted = compute.make_view(*compute._latest.popitem()[1])
    monkeypatch.setattr(pipeline, "register", lambda *_: pytest.fail("it registered again"))
    clinic.work("view")
    case = desk.get("/cases/1")
    assert case["view"] == "ready" and case["view_parts"] == list(wanted)
    for name, data in wanted.items():
        served = desk.get(f"/cases/1/view/{name}").content
        if name.removesuffix(".dcm") in views.ALTERNATIVES:
            assert dataset_of(served).ROIContourSequence == dataset_of(data).ROIContourSequence
        else:
            assert served == data, name
    options = {each["name"]: each["options"] for each in case["structures"]}
    assert options["Parotid_L"] == ["result", "deform", "rigid", "leave_out"]
    assert not list(clinic.settings.data.glob("*/*.motion*"))
