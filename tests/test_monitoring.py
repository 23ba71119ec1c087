"""The metrics, and the alert rules against them, with Prometheus's own checker."""

import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import update

from db import users
from db.actions import note
from db.models import Case, Heartbeat, Instance, Result, now
from tests.clinic import exports, run
from tests.desk import scan
from tests.helpers import only_on_sqlite, program
from tests.servers import Receiver
from tests.stored import adapt

DEPLOY = Path(__file__).parents[1] / "deploy"
RULES = yaml.safe_load((DEPLOY / "alerts.yml").read_text())["groups"][0]["rules"]


def promtool(*arguments, text=""):
    ended = subprocess.run([program("promtool"), *arguments], input=text, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr


def scrape(desk, token=None):
    return desk.client.get("/metrics", headers={"Authorization": f"Bearer {token or desk.tokens['viewer']}"})


def samples(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def test_the_metrics_tell_what_happened_and_the_rules_ask_only_for_those(desk, tmp_path):
    clinic, who = desk.clinic, {"patient_id": "SECRET-77", "PatientName": "Hidden^Sam"}
    assert "couchside_last_backup_timestamp_seconds 0.0" in scrape(desk).text
    with Receiver() as tps:
        desk.configure(destinations={"tps": {"address": tps.address()}, "down": {"address": "X@127.0.0.1:1"}})
        desk.plan(**who)
        adapt(desk, scan(**who), sender="LINAC1")
        assert exports(clinic) == {"tps": "sent", "down": "pending"}
    adapt(desk, scan("1000", **who), 0.3, sender="LINAC1")
    clinic.bring(scan("1100", **who))
    clinic.bring(scan(patient_id="has-no-plan"))
    clinic.bring([b"no DICOM"])
    run(clinic, "backup", tmp_path / "backup")
    with desk.database.write() as session:
        note(session, "constancy_checked", "ann", deviations=2)
        session.execute(update(Case).filter_by(id=3).values(matched_at=now(-3000)))
        session.execute(update(Instance).values(received_at=now(-2000)))
        for key in (1, 2):
            session.get_one(Result, key).report = {"seconds": {"registration": key}}
        for host, seconds in (("a", 999), ("b", 999), ("c", -1)):
            session.add(Heartbeat(service="compute", host=host, pid=1, expires_at=now(seconds)))

    text = scrape(desk).text
    found = {
        (each.name.removeprefix("couchside_"), *(each.labels[key] for key in sorted(each.labels))): each.value
        for each in samples(text)
    }
    assert found.items() >= {
        (("open_cases", "queued"), 1),
        (("open_cases", "needs_review"), 1),
        (("open_cases", "waiting_for_plan"), 0),
        (("failed_exports", "down"), 1),
        (("failed_exports", "tps"), 0),
        (("pending_exports", "down"), 1),
        (("day_cases", "LINAC1"), 2),
        (("day_flagged_ratio", "LINAC1"), 0.5),
        (("stage_seconds", "0.5", "registration"), 1.5),
        (("service_processes", "compute"), 2),
        (("service_processes", "listener"), 0),
        (("ready",), 0),
        (("hour_refusals",), 1),
        (("disk_size_bytes",), shutil.disk_usage(tmp_path).total),
        (("last_backup_damaged",), 0),
        (("last_constancy_deviations",), 2),
    }
    assert 3000 <= found["oldest_case_seconds", "queued"] < 3600
    assert 1400 < found["delivery_seconds", "0.5"] <= 2000
    assert found["last_backup_timestamp_seconds",] == pytest.approx(time.time(), abs=600)
    assert "SECRET" not in text and "Hidden" not in text
    promtool("check", "metrics", text=text)
    for rule in RULES:
        for name, matchers in re.findall(r"(couchside_\w+)(\{.*?\})?", rule["expr"]):
            served = [each.labels for each in samples(text) if each.name == name]
            assert served, name
            for label, values in re.findall(r'(\w+)[=!~]+"(.*?)"', matchers):
                assert set(values.split("|")) <= {each[label] for each in served}, name
            assert set(re.findall(r"by \((\w+)\)", rule["expr"])) <= served[0].keys(), name


@only_on_sqlite
def test_metrics_need_a_token_and_their_own_opens_nothing_else(desk):
    token = run(desk.clinic, "users", "token", "admin", "prometheus", "--metrics").strip()
    assert scrape(desk, token).headers["content-type"].startswith("text/plain; version=0.0.4")
    assert desk.client.get("/metrics").status_code == scrape(desk, "metrics.wrong").status_code == 401
    for secret, status in ((token, 403), (token.removeprefix("metrics."), 401)):
        for path in ("/cases", "/session", "/users"):
            assert desk.call("GET", path, headers={"Authorization": f"Bearer {secret}"}).status_code == status
    users.revoke_tokens(desk.database, "admin", "prometheus", "ann")
    assert scrape(desk, token).status_code == 401


def test_each_rule_is_quiet_until_its_fault_and_then_fires():
    promtool("check", "rules", DEPLOY / "alerts.yml")
    promtool("test", "rules", DEPLOY / "alerts.test.yml")
    cases = yaml.safe_load((DEPLOY / "alerts.test.yml").read_text())["tests"]
    tried = {(each["alertname"], "exp_alerts" in each) for case in cases for each in case["alert_rule_test"]}
    assert tried == {(rule["alert"], fires) for rule in RULES for fires in (False, True)}
