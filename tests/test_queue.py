"""What the queue shows, in what order, and whom it tells."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from sqlalchemy import update

from db import jobs
from db.models import Alert, Case, now
from tests.clinic import exports
from tests.desk import scan
from tests.helpers import only_on_sqlite, tiny_plan
from tests.servers import Receiver, free_port
from workers.alerts import send_alerts


def remedies(desk):
    return {case["id"]: case["remedies"][:1] for case in desk.get("/cases")["cases"]}


def test_the_queue_orders_finds_and_remedies(desk):
    clinic, port = desk.clinic, free_port()
    desk.configure(send_to=f"TPS@127.0.0.1:{port}")
    for patient in ("OLD", "FLAG", "FAIL", "GAP", "TWO", "TWO", "BUSY"):
        clinic.bring(tiny_plan(patient))
    muller = {"patient_id": "50%_A", "PatientName": "MÜLLER^Jo", "SpecificCharacterSet": "ISO_IR 192"}
    desk.plan(**muller)
    clinic.bring(scan(patient_id="BUSY"))
    desk.adapt(scan(patient_id="OLD"), -0.4)
    desk.adapt(scan(patient_id="FLAG"), -0.4, sender="LINAC2")
    clinic.bring(scan(patient_id="FAIL"))
    with desk.database.write() as session:
        jobs.fail(session, jobs.claim(session, clinic.due_jobs("adapt")[-1], 60), "no memory", retry=False)
        session.execute(update(Case).filter_by(id=2).values(created_at=now(-3 * 86400)))
    clinic.bring(scan(patient_id="GAP"), abort=True)
    clinic.bring(scan(patient_id="TWO") + scan(patient_id="QA"))
    desk.adapt(scan(**muller))
    assert exports(clinic, 8) == {"send_to": "pending"}

    wanted = {3: ["review"], 4: ["retry"], 5: ["accept"], 6: ["choose"], 8: ["resend"], 2: ["review"], 1: []}
    assert list(remedies(desk).items()) == list(wanted.items())
    queue = desk.get("/cases", limit=1)
    assert (queue["open"], queue["quiet"], queue["more"], queue["machines"]) == (
        7,
        1,
        True,
        ["LINAC2", "SCANNER"],
    )
    assert (queue["cases"][0]["lowest_bound"], queue["cases"][0]["lowest_structure"]) == (0.85, "Parotid_L")
    assert desk.listed(list="quiet") == [7] and desk.listed(list="all", offset=6) == [2, 1]
    assert desk.listed(q="jo muller") == desk.listed(q="%") == desk.listed(q="_") == [8]
    assert desk.listed(machine="LINAC2") == [3] and desk.listed(state="failed") == [4]
    yesterday = f"{now(-2 * 86400):%Y-%m-%d}"
    assert desk.listed(until=yesterday) == [2] and 2 not in desk.listed(since=yesterday)
    figures = desk.get("/department")
    assert [figures["total"][key] for key in ("cases", "flagged", "flag_rate", "mean_dice")] == [
        3,
        2,
        0.6667,
        0.9,
    ]
    assert [day["cases"] for day in figures["days"]] == [1, 2] and figures["machines"][0]["flag_rate"] == 1

    assert desk.post("/cases/3/dismiss").status_code == 409
    assert desk.post("/cases/4/dismiss").is_success and desk.listed(list="quiet") == [7, 4]
    plan = desk.get("/cases/6")["plans"][1]["id"]
    for path, body in {"4/retry": {}, "5/accept": {}, "6/choose": {"plan": plan}, "8/resend": {}}.items():
        assert desk.post(f"/cases/{path}", **body).is_success
    clinic.bring(tiny_plan("QA"))
    with Receiver(port) as tps:
        exports(clinic)
    assert list(remedies(desk)) == [3, 2, 1, 4, 5, 6, 7] and len(tps.received) == 1
    assert clinic.states[3:7] == ["queued"] * 4 and desk.get("/cases/6")["plan"] == plan


@pytest.fixture
def hook(desk, monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.bodies.append(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response_only(server.status)
            self.end_headers()

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies, server.status = [], 200
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        desk.configure(
            webhook_url=f"http://127.0.0.1:{server.server_port}/secret", public_url="https://c.example/"
        )
        yield server
        server.shutdown()


def test_a_flag_alerts_without_patient_data_until_a_reviewer_opens_it(desk, hook):
    def alerts(later=True):
        with desk.database.write() as session:
            session.execute(update(Alert).where(Alert.due_at.is_not(None), later).values(due_at=now(-1)))
        send_alerts(desk.clinic.settings, desk.database)
        return len(hook.bodies)

    desk.plan()
    desk.adapt(scan(day="20250228"))
    desk.clinic.bring(scan(patient_id="QA"))
    assert alerts() == 0
    desk.adapt(scan(), -0.4)
    assert desk.get("/cases/3")["alerts"] == 1 and [alerts(False), alerts(False)] == [1, 1]
    url = "https://c.example/#/cases/3"
    text = f"Couchside: case 3 needs review. {url}"
    assert json.loads(hook.bodies[0]) == {
        "text": text,
        "case": 3,
        "state": "needs_review",
        "reminder": 0,
        "url": url,
    }
    desk.post("/cases/3/opened", "viewer")
    hook.status = 500
    assert alerts() == 2 == desk.get("/cases/3")["alerts"] and "no one has opened" in hook.bodies[1]
    assert "did not take the alert (500)" in desk.clinic.problems and "secret" not in desk.clinic.problems
    desk.post("/cases/3/opened")
    assert alerts() == 2 and desk.get("/cases/3")["opened"]
    desk.configure(send_to=f"TPS@127.0.0.1:{free_port()}")
    desk.decide(3)
    exports(desk.clinic)
    assert alerts(False) == 3 and "could not be delivered" in hook.bodies[2]


@only_on_sqlite
def test_an_incomplete_planning_ct_is_a_problem_with_a_remedy(desk):
    plan = tiny_plan(slices=12)
    desk.clinic.bring(plan[:1] + plan[2:] + scan())
    (series,) = filter(None, (problem["series"] for problem in desk.get("/problems")))
    assert desk.listed() == [1] and desk.post(f"/series/{series}/accept").is_success
    desk.clinic.settle()
    assert desk.clinic.states == ["queued"] and desk.get("/problems") == []
