"""What a verdict releases, and what stops it."""

import csv
import io
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sqlalchemy.exc import DBAPIError

from couchside.dicom.read_structures import read_structures
from db import decisions, users
from db.models import Role
from tests.clinic import exports
from tests.desk import scan
from tests.helpers import dataset_of, only_on_sqlite, program
from tests.servers import Receiver


@pytest.fixture
def tps(desk):
    with Receiver() as tps:
        desk.configure(send_to=tps.address())
        desk.plan()
        yield tps


def radii(loops_by_name):
    return {name: round(float(np.linalg.norm(loops[0][0, :2] - 15))) for name, loops in loops_by_name.items()}


def code(answer):
    return answer.status_code, answer.json().get("code")


@only_on_sqlite
def test_an_approval_sends_the_chosen_contours_and_says_so(desk, tps, tmp_path):
    desk.adapt(scan(), -0.4)
    assert exports(desk.clinic) == {} and radii(desk.outlines("deform"))["GTV"] == 7
    before = dataset_of(desk.get("/cases/1/rtstruct").content)
    users.add_user(desk.database, "Zoë", Role.REVIEWER, None, "setup")
    desk.tokens["zoë"] = users.make_token(desk.database, "zoë", "test", 1, "setup")
    choices = {"Parotid_L": "leave_out", "GTV": "rigid"}
    case = desk.decide(by="zoë", choices=choices, level=1, comment="確認\x1b\n" * 400).json()
    assert case["state"] == "approved" and [s["kept"] for s in case["structures"]] == [
        "leave_out",
        "result",
        "rigid",
    ]
    assert exports(desk.clinic) == {"send_to": "sent"} and desk.listed() == []
    ((_, sent),) = tps.received
    structures, shown = {each.name: each for each in read_structures(sent)}, desk.outlines("final")
    assert radii(shown) == {"Brainstem": 6, "GTV": 8} and len(desk.outlines("result")) == 3
    assert all(np.array_equal(np.float32(each.loops), shown[name]) for name, each in structures.items())
    assert (sent.StructureSetLabel, sent.ApprovalStatus) == ("0301 0900 OK", "UNAPPROVED")
    assert sent.SOPInstanceUID != before.SOPInstanceUID
    assert sent.ReferencedFrameOfReferenceSequence == before.ReferencedFrameOfReferenceSequence
    assert (sent.PatientID, sent.PatientName, sent.StudyInstanceUID) == ("P1", before.PatientName, "1.2.3")
    for words in ("Approved by zoë", "TG-132 level 1", "Left out: Parotid_L", "確認 確認"):
        assert words in sent.StructureSetDescription
    assert [each.description for each in structures.values()] == [
        "Dice 0.90",
        "Rule: rigid, chosen by zoë; not scored",
    ]
    (path := tmp_path / "RS.dcm").write_bytes(desk.get("/cases/1/rtstruct").content)
    verdict = subprocess.run([program("dciodvfy"), path], capture_output=True, errors="replace").stderr
    assert "RTStructureSet" in verdict and "Error" not in verdict, verdict


def test_of_two_reviewers_one_wins_and_the_other_is_told(desk, tps):
    desk.adapt(scan(), -0.4)
    revision, ways = desk.get("/cases/1")["revision"], ["deform", "rigid"]
    with ThreadPoolExecutor(2) as pool:
        answers = list(pool.map(lambda way: desk.decide(revision=revision, choices={"GTV": way}), ways))
    assert sorted(map(code, answers)) == [(200, None), (409, "changed")]
    assert code(desk.decide(verdict="reject", revision=revision, comment="No")) == (409, "changed")
    exports(desk.clinic)
    ((_, sent),) = tps.received
    assert radii({s.name: s.loops for s in read_structures(sent)})["GTV"] == (
        7 if answers[0].is_success else 8
    )
    for table in ("audit_events", "decisions"):
        other = f"REPLACE INTO {table} SELECT * FROM {table}" if desk.database.sqlite else f"TRUNCATE {table}"
        for statement in (f"UPDATE {table} SET case_id = 1", f"DELETE FROM {table}", other):
            with pytest.raises(DBAPIError, match="append-only"), desk.database.engine.begin() as connection:
                connection.exec_driver_sql(statement)


@only_on_sqlite
def test_a_slice_that_arrives_during_an_approval_stops_it(desk, tps, monkeypatch):
    *slices, last = scan(slices=11)
    desk.adapt(slices, -0.4)
    real = decisions.combine
    monkeypatch.setattr(decisions, "combine", lambda *a: desk.clinic.bring([last], settle=False) and real(*a))
    assert code(desk.decide()) == (409, "changed")
    desk.clinic.settle()
    case = desk.get("/cases/1")
    assert (case["verdicts"], case["replaced_by"], case["decisions"], case["exports"]) == ([], 2, [], [])
    assert code(desk.decide()) == (409, "refused")


@only_on_sqlite
def test_a_later_scan_that_day_makes_the_earlier_stale(desk, tps):
    desk.adapt(scan("0900"), -0.4)
    desk.adapt(scan("1000", "20250302"), -0.4)
    desk.clinic.bring(scan("0800"))  # sent later, scanned earlier
    assert [desk.get(f"/cases/{n}")["stale_by"] for n in (1, 2, 3)] == [None, None, 1]
    later = scan("0910")
    desk.clinic.bring(later[:2], settle=False)
    assert code(desk.decide()) == (409, "confirm_stale")
    desk.clinic.bring(later)
    assert (desk.get("/cases/1")["stale_by"], desk.listed()[:2]) == (4, [2, 1])
    assert desk.decide(verdict="edit", confirm_stale=True).json()["state"] == "released_for_editing"
    exports(desk.clinic)
    assert tps.received[0][1].StructureSetLabel == "0301 0900 EDIT"
    assert code(desk.post("/cases/1/resend")) == (409, "confirm_stale")


@only_on_sqlite
@pytest.mark.parametrize("sent", [False, True])
def test_rejecting_a_passed_case_stops_it_or_warns(desk, tps, sent):
    desk.adapt(scan())
    if sent:
        exports(desk.clinic)
        assert code(desk.decide(verdict="reject", comment="Wrong")) == (409, "confirm_sent")
    assert desk.decide(verdict="reject", comment="Wrong", confirm_sent=sent).json()["sent"] == sent
    assert (
        desk.post("/cases/1/resend").status_code == desk.call("GET", "/cases/1/rtstruct").status_code == 409
    )
    exports(desk.clinic)
    assert len(tps.received) == sent == any("do not use" in each["reason"] for each in desk.get("/problems"))
    assert "must not be used" in desk.get("/cases/1/report").text


@only_on_sqlite
def test_only_the_last_release_is_sent_or_resent(desk, tps):
    desk.configure(send_to=None, destinations={"tps": {"address": tps.address(), "flagged": "send"}})
    desk.adapt(scan(), -0.4, view=False)
    exports(desk.clinic)
    assert (
        desk.get("/cases/1")["view"] == "pending"
        and desk.call("GET", "/cases/1/outlines/rigid").status_code == 404
    )
    assert desk.decide(choices={"GTV": "rigid"}).json()["field"] == "choices.GTV"
    desk.decide(choices={"GTV": "leave_out"})
    assert "do not use" in desk.clinic.problems
    desk.decide(verdict="reject", comment="My mistake", confirm_sent=True)
    desk.decide()
    exports(desk.clinic)
    desk.post("/cases/1/resend")
    exports(desk.clinic)
    assert [each.StructureSetLabel.split()[-1] for _, each in tps.received] == ["REVIEW", "OK2", "OK2"]
    assert len(desk.outlines("final")) == 3


@only_on_sqlite
def test_an_expected_change_flags_again_only_when_it_grows(desk):
    days = iter(range(20250301, 20250330))

    def state(change):
        return desk.get(f"/cases/{desk.adapt(scan(day=str(next(days))), change)}")["state"]

    desk.plan()
    assert state(-0.35) == "needs_review" and desk.decide(expected=["Parotid_L"]).is_success
    assert [state(change) for change in (-0.31, -0.40, -0.41, 0.33)] == ["passed"] * 2 + ["needs_review"] * 2
    assert "accepted in case 1" in desk.get("/cases/3")["structures"][0]["notes"][0]
    desk.decide(4, expected=["Parotid_L"])
    (accepted,) = (course := desk.get("/patients/1"))["expected"]
    assert accepted["flags_beyond"] == -0.46 and state(-0.45) == "passed"
    trend = [(f["number"], f["structures"]["Parotid_L"]["volume_change"]) for f in course["fractions"]]
    assert trend == list(enumerate([-0.35, -0.31, -0.40, -0.41, 0.33], 1))
    assert desk.call("DELETE", f"/expected/{accepted['id']}").is_success and state(-0.35) == "needs_review"
    desk.decide(7, expected=["Parotid_L"])
    desk.decide(7, "reject", comment="It was the contour")
    assert desk.get("/patients/1")["expected"] == []


@only_on_sqlite
def test_markup_and_formulas_stay_text(desk):
    names, who = ("=1+1", "<img src=x>"), {"PatientName": "@SUM(1)^<script>", "patient_id": "-2+3"}
    desk.plan(names, **who)
    desk.adapt(scan(**who), -0.4, names)
    desk.decide(comment='=HYPERLINK("x")\n</span><b>', choices={names[1]: "rigid"})
    page = desk.get("/cases/1/report").text
    assert all(f"&lt;{tag}" in page and f"<{tag}" not in page for tag in ("img", "script"))
    assert "</span><b>" not in page and "not scored" in page
    first, second = csv.DictReader(io.StringIO(desk.get("/cases.csv").content.decode("utf-8-sig")))
    assert (first["structure"], first["patient_id"], first["patient_name"]) == (
        "'=1+1",
        "'-2+3",
        "'@SUM(1)^<script>",
    )
    assert first["comment"].startswith("'=") and (first["volume_change"], second["kept"]) == ("-0.4", "rigid")
    assert second["predicted_dice"] == ""
    events = list(csv.DictReader(io.StringIO(desk.get("/audit.csv", "admin").content.decode("utf-8-sig"))))
    assert [int(event["id"]) for event in events] == list(range(len(events), 0, -1))
    assert ("decision", "reviewer") in [(event["event"], event["actor"]) for event in events]
    assert list(desk.outlines("final")) == list(names)
