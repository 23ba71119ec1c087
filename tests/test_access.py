"""Logins, roles, and what the API does with bad requests."""

import json
import re
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from argon2 import PasswordHasher
from click.testing import CliRunner
from fastapi.testclient import TestClient
from sqlalchemy import select, update

from cli.main import commands
from couchside.errors import InputError
from couchside.settings import load_settings
from db import users
from db.models import Credential, LoginAttempt, Role, User, now
from review import schemas
from review.app import listen, make_app, make_server
from tests.clinic import run
from tests.desk import scan
from tests.helpers import only_on_sqlite, wait_for
from tests.servers import free_port

PASSWORD = "a long påssword"
ANN = {"name": "ann", "password": PASSWORD}
DOCUMENTED = {
    (method, f"/api{path}"): role
    for method, path, role in re.findall(r"(?m)^ *(GET|POST|DELETE) +(\S+) +(\w+)", schemas.__doc__)
}


@pytest.fixture
def ann(desk, monkeypatch):
    monkeypatch.setattr(users, "hasher", PasswordHasher(time_cost=1, memory_cost=64))
    users.add_user(desk.database, "Ann", Role.REVIEWER, PASSWORD, "setup")
    return desk.browser()


def log_in(browser, **changes):
    return browser.post("/api/login", json=ANN | changes)


@only_on_sqlite
def test_every_route_needs_a_login_its_role_and_the_csrf_token(desk, ann):
    paths = desk.get("/openapi.json")["paths"]
    routes = {
        (method.upper(), path): each for path, methods in paths.items() for method, each in methods.items()
    }
    roles = DOCUMENTED | {("GET", "/healthz"): "open", ("GET", "/readyz"): "open"}
    assert {route: each["tags"][0] for route, each in routes.items()} == roles
    assert all(each["description"] for each in routes.values())
    assert {path for (_, path), role in roles.items() if role == "open"} == {
        "/healthz",
        "/readyz",
        "/api/login",
    }
    log_in(ann)
    for (method, template), role in DOCUMENTED.items():
        if role == "open":
            continue
        path = template.format(id=1, part="rigid.dcm", which="final")
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Cookie": "couchside_session=wrong"}):
            assert desk.client.request(method, path, headers=headers).status_code == 401, path
        if method != "GET":
            answer = ann.request(method, path, headers={"X-CSRF-Token": "wrong"})
            assert (answer.status_code, answer.json()["code"]) == (403, "csrf"), path
        for caller in Role:
            answer = desk.call(method, path.removeprefix("/api"), caller)
            too_low = list(Role).index(caller) < list(Role).index(role)
            assert (answer.status_code == 403) == too_low and answer.status_code not in (401, 500), path
            assert answer.headers["cache-control"] == "no-store"
    for path in ("/docs", "/redoc", "/openapi.json", "/static/%2e%2e/app.py"):
        assert desk.client.get(path).status_code == 404
    policy = desk.client.get("/").headers["content-security-policy"]
    assert "default-src 'self'" in policy and "unsafe" not in policy


@only_on_sqlite
def test_a_session_ends_with_logout_time_a_new_password_or_disabling(desk, ann):
    assert log_in(ann, password="wrong").json() == log_in(ann, name="nobody").json()
    assert log_in(ann, name="admin", password="").status_code == 401  # has no password
    assert ann.post(
        "/api/login", content=json.dumps(ANN), headers={"Content-Type": "text/plain"}
    ).is_client_error

    def expire(_):
        with desk.database.write() as session:
            session.execute(update(Credential).filter_by(kind="session").values(expires_at=now(-1)))

    def change_elsewhere(_):
        other = desk.browser()
        headers = {"X-CSRF-Token": log_in(other).json()["csrf"]}
        for old, new, field in (("wrong", PASSWORD, "old"), (PASSWORD, "short", "new")):
            assert (
                other.post("/api/password", json={"old": old, "new": new}, headers=headers).json()["field"]
                == field
            )
        other.post("/api/password", json={"old": PASSWORD, "new": PASSWORD}, headers=headers)
        assert other.get("/api/session").is_success

    for end in (
        lambda csrf: ann.post("/api/logout", headers={"X-CSRF-Token": csrf}),
        expire,
        change_elsewhere,
        lambda _: desk.post("/users", "admin", name="ann", disabled=True),
    ):
        answer = log_in(ann, name=" ANN")
        cookie = {"Cookie": answer.headers["set-cookie"].split(";")[0]}
        assert (
            "HttpOnly" in answer.headers["set-cookie"] and "SameSite=strict" in answer.headers["set-cookie"]
        )
        assert desk.client.get("/api/session", headers=cookie).json() == answer.json()
        end(answer.json()["csrf"])
        assert desk.client.get("/api/session", headers=cookie).status_code == 401
    assert log_in(ann).status_code == 401
    stored = b"".join(path.read_bytes() for path in desk.clinic.settings.data.glob("couchside.db*"))
    assert b"$argon2id$" in stored
    assert not any(secret.encode() in stored for secret in (PASSWORD, "nobody", *desk.tokens.values()))


def test_wrong_passwords_are_throttled_even_all_at_once(desk, ann):
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda _: log_in(desk.browser(), password="wrong").status_code, range(8)))
    assert sorted(answers) == [401] * 5 + [429] * 3
    assert 0 < int(log_in(ann).headers["retry-after"]) <= 301
    assert log_in(desk.browser("192.0.2.7")).status_code == 200
    with desk.database.write() as session:
        session.execute(update(LoginAttempt).values(at=now(-301)))
    assert log_in(ann).status_code == 200


@only_on_sqlite
def test_the_users_command_and_one_time_links(desk, tmp_path):
    def add(password):
        arguments = ["users", "add", "bo", "--role", "admin", "--data", str(tmp_path / "new")]
        return CliRunner().invoke(commands, arguments, input=password)

    assert "from 12 to" in str(add("short\n").exception) and add(f"{PASSWORD}\r\n").exit_code == 0
    assert "already" in str(add(PASSWORD).exception)
    clinic = desk.clinic
    desk.tokens["new"] = run(clinic, "users", "token", "viewer", "script").strip()
    assert desk.post("/cases/1/retry", "new").status_code == 403
    run(clinic, "users", "set", "viewer", "--role", "reviewer")
    assert desk.post("/cases/1/retry", "new").status_code == 404 and "script" in run(clinic, "users", "list")
    assert desk.client.post("/api/login", json={"token": desk.tokens["new"]}).status_code == 401
    run(clinic, "users", "revoke", "viewer", "script")
    assert desk.post("/cases/1/retry", "new").status_code == 401
    page, token = run(clinic, "users", "link", "admin").strip().split("/#/login?token=")
    assert page == "http://127.0.0.1:8080"
    assert [desk.browser().post("/api/login", json={"token": token}).status_code for _ in "12"] == [200, 401]
    assert desk.post("/users", "admin", name="admin", role="viewer").json()["field"] == "name"
    assert (
        desk.post("/users", "admin", name="cy", role="viewer", password=PASSWORD).json()["role"] == "viewer"
    )
    with desk.database.read() as session:
        assert PasswordHasher().verify(
            session.scalar(select(User.password_hash).filter_by(name="cy")), PASSWORD
        )


def test_a_bad_request_names_its_field(desk):
    desk.plan()
    desk.adapt(scan(), -0.4)
    for path, field in {
        "/cases/0": "id",
        f"/cases/{10**30}": "id",
        "/cases/1/outlines/best": "which",
        "/cases?limit=0": "limit",
        "/cases?state=lost": "state",
        "/cases?since=yesterday": "since",
        "/cases?until=9999-12-31": "until",
        "/cases?q=%00": "q",
        "/cases?colour=red": "colour",
        "/department?days=0": "days",
    }.items():
        answer = desk.call("GET", path)
        assert (answer.status_code, answer.json()["field"]) == (422, field), path
    good = {"revision": desk.get("/cases/1")["revision"], "verdict": "approve"}
    for change, field in (
        ({"revision": None}, "revision"),
        ({"verdict": "fine"}, "verdict"),
        ({"verdict": "reject", "comment": " "}, "comment"),
        ({"comment": "x" * 2001}, "comment"),
        ({"comment": "\ud800"}, "comment"),
        ({"level": 5}, "level"),
        ({"level": 4}, "level"),
        ({"choices": {"Liver": "rigid"}}, "choices.Liver"),
        ({"choices": {"GTV": "best"}}, "choices.GTV"),
        ({"choices": dict.fromkeys(("GTV", "Parotid_L", "Brainstem"), "leave_out")}, "choices"),
        ({"expected": ["GTV"]}, "expected"),
        ({"expected": ["Parotid_L"], "choices": {"Parotid_L": "rigid"}}, "expected"),
    ):
        answer = desk.call(
            "POST",
            "/cases/1/decision",
            content=json.dumps(good | change),
            headers={"Content-Type": "application/json"},
        )
        assert (answer.status_code, answer.json()["field"]) == (422, field), change
    broken = desk.client.post(
        "/api/login", content=b'{"password": "secret', headers={"Content-Type": "application/json"}
    )
    assert broken.json()["field"] == "body" and "secret" not in broken.text
    assert desk.client.post("/api/login", json={"name": "x" * 300_000}).status_code == 413
    assert desk.get("/cases/1")["state"] == "needs_review"


@only_on_sqlite
def test_beyond_loopback_needs_tls_or_a_proxy(desk, ann, certificates):
    with pytest.raises(InputError, match=r"needs an \[https\] table, or http_proxies"):
        load_settings(http_host="0.0.0.0")
    app = make_app(desk.database, load_settings(http_host="0.0.0.0", http_proxies="192.0.2.0/28"))
    direct, proxy = (TestClient(app, client=(address, 1)) for address in ("192.0.2.99", "192.0.2.1"))
    assert log_in(direct).status_code == 403 and direct.get("/healthz").is_success
    for browser, secure in ((proxy, True), (ann, False)):
        browser.headers["X-Forwarded-For"] = "made-up, 198.51.100.4"
        assert ("Secure" in log_in(browser).headers["set-cookie"]) == secure
    logins = desk.get("/audit", "admin", event="login")
    assert [event["detail"]["address"] for event in logins] == ["127.0.0.1", "198.51.100.4"]

    pair = {"certificate": certificates / "us.crt", "key": certificates / "us.key"}
    settings = load_settings(https=pair, http_port=free_port())
    server = make_server(desk.database, settings)
    thread = threading.Thread(target=server.run, args=([listen(settings)],))
    thread.start()
    try:
        wait_for(lambda: server.started, 20)
        trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        trust.load_verify_locations(certificates / "ca.crt")
        with httpx.Client(base_url=settings.page_url, verify=trust, trust_env=False) as browser:
            assert "Secure" in log_in(browser).headers["set-cookie"] and browser.get("/api/cases").is_success
    finally:
        server.should_exit = True
        thread.join()


def test_the_web_process_loads_no_heavy_library():
    code = "import sys, review.app; print(*{'torch', 'scipy', 'matplotlib', 'celery'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b""
