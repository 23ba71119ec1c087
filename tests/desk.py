"""The review API in this process, on tiny scans with made-up results."""

import json
from functools import cache

import numpy as np
from fastapi.testclient import TestClient

from couchside.dicom.series import read_series
from couchside.dicom.write_structures import write_structures
from couchside.report import RegistrationReport, Report, StructureReport
from couchside.simulation.course import structure_file
from couchside.structures import Structure
from db import expected, jobs, users, views
from db.models import Role
from db.transitions import finish_case
from review.app import make_app
from tests.helpers import circle, parsed, tiny_plan, tiny_series

RADII = {"result": 6, "deform": 7, "rigid": 8}
NAMES = ("Parotid_L", "Brainstem", "GTV")


def scan(time="0900", day="20250301", **changes):
    return tiny_series(SeriesDate=day, SeriesTime=f"{time}00", **changes)


def discs(radius, names=NAMES, centre=(15, 15)):
    return [
        Structure(name, [circle(radius, z, centre, 48) for z in (4, 6)], description="Dice 0.90")
        for name in names
    ]


def report_of(names=NAMES, change=None, bound=0.85):
    """The first structure is flagged if it has a `change` in volume."""
    entries = {
        name: StructureReport(
            "organ", "refine", name, 0.9, bound + n / 100, 0.8, 10.0, 10.0, 1.0, False, 0.0, [1.0, 0.0, -2.0]
        )
        for n, name in enumerate(names)
    }
    if change:
        entries[names[0]].volume_change = change
        entries[names[0]].flag("volume", f"it is {change:+.0%}")
    reasons = [f"{name}: {reason}." for name, entry in entries.items() for reason in entry.reasons]
    return Report(RegistrationReport("deformable", [], 0, 1, 1, 1), entries, reasons, {}, "abc", "cpu")


@cache
def _app():
    """Building the routes takes longer than most tests."""
    return make_app(None)


class Desk:
    def __init__(self, clinic):
        self.clinic, self.database, self.app = clinic, clinic.database, _app()
        self.client, self.tokens = self.browser(), {}
        for role in Role:
            users.add_user(self.database, role, role, None, "setup")
            self.tokens[role] = users.make_token(self.database, role, "test", 1, "setup")
        self.configure()

    def browser(self, address="127.0.0.1"):
        return TestClient(self.app, client=(address, 1))

    def configure(self, **changes):
        self.clinic.configure(**changes)
        self.app.state.database, self.app.state.settings = self.database, self.clinic.settings

    def call(self, method, path, role="reviewer", **options):
        headers = {"Authorization": f"Bearer {self.tokens[role]}"} | options.pop("headers", {})
        return self.client.request(method, f"/api{path}", headers=headers, **options)

    def get(self, path, role="viewer", **query):
        answer = self.call("GET", path, role, params=query)
        assert answer.status_code == 200, answer.text
        return answer.json() if answer.headers["content-type"] == "application/json" else answer

    def post(self, path, by="reviewer", **body):
        return self.call("POST", path, by, json=body)

    def decide(self, case_id=1, verdict="approve", **fields):
        fields = {"revision": self.get(f"/cases/{case_id}")["revision"]} | fields
        return self.post(f"/cases/{case_id}/decision", verdict=verdict, **fields)

    def listed(self, **query):
        return [case["id"] for case in self.get("/cases", **query)["cases"]]

    def outlines(self, which, case_id=1):
        """Return each structure's loops, read as the schema says."""
        data = self.get(f"/cases/{case_id}/outlines/{which}").content
        size = int.from_bytes(data[:4], "little")
        assert size % 4 == 0
        points = np.frombuffer(data, "<f4", offset=4 + size).reshape(-1, 3)
        return {
            each["name"]: np.split(points[each["start"] :], np.cumsum(each["loops"]))[:-1]
            for each in json.loads(data[4 : 4 + size])["structures"]
        }

    def plan(self, names=NAMES, **changes):
        *slices, _ = tiny_plan(**changes)
        self.clinic.bring([*slices, structure_file(discs(5, names), slices, "Neck")])

    def adapt(self, slices, change=None, names=NAMES, view=True, sender="SCANNER", **more):
        """Bring a scan, and do what the compute worker does."""
        self.clinic.bring(slices, sender=sender)
        report, series = report_of(names, change, **more), read_series(parsed(slices))
        sets = {way: write_structures(discs(r, names), series, "0301 REVIEW", "") for way, r in RADII.items()}
        with self.database.write() as session:
            case = jobs.finish(session, jobs.claim(session, self.clinic.due_jobs("adapt")[-1], 60))
            expected.excuse(report, expected.standing(session, case.plan.structure_set_id))
            case.rtstruct_file = self.database.files.put("results", sets.pop("result"))
            finish_case(session, case, report, self.clinic.settings)
            views.queue_view(session, case, urgent=False)
            if view:
                parts = {f"{way}.dcm": data for way, data in sets.items()}
                views.finish_view(case, views.store_view(self.database.files, "results", parts))
        return case.id
