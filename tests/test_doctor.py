"""`couchside doctor`, on a sound installation and on one where much is wrong at once."""

import json
import shutil
from datetime import datetime, timedelta

import pytest
from click.testing import CliRunner
from pynetdicom.sop_class import Verification

from cli import checks
from cli.main import commands
from couchside.bundle import SHIPPED
from couchside.settings import Settings
from db.heartbeats import Service
from db.models import Heartbeat, now
from tests import servers
from tests.clinic import run
from tests.helpers import identity, tiny_plan
from tests.stored import rows


def doctor(settings, *options):
    ended = CliRunner().invoke(commands, ["doctor", "--json", *options], env=settings.to_environment())
    found = json.loads(ended.stdout)
    assert ended.exit_code == any(each["result"] == "failed" for each in found)
    return {each["check"]: f"{each['result']}: {each['detail']}" for each in found}


def shift_clock(monkeypatch, **by):
    shifted = type("Shifted", (), {"now": lambda zone: datetime.now(zone) + timedelta(**by)})
    monkeypatch.setattr(checks, "datetime", shifted)


@pytest.fixture(autouse=True)
def half_empty_disk(monkeypatch):
    usage = shutil.disk_usage(".")._replace(total=2 * 10**9, free=10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: (path.stat(), usage)[1])


def test_a_sound_installation_passes_and_is_left_as_it_was(clinic, tmp_path, certificates):
    clinic.bring(tiny_plan())
    run(clinic, "backup", tmp_path / "backup")
    with clinic.database.write() as session:
        session.add_all(Heartbeat(service=each, host="a", pid=1, expires_at=now(999)) for each in Service)
    secure = identity(certificates, "peer").context(server=True)
    with servers.Receiver(classes=[Verification], tls=secure) as peer, servers.redis() as broker:
        peers = {"send_to": peer.address(), "archive": {"address": peer.address()}}
        clinic.configure(broker_url=broker, tls=identity(certificates, "us"), device="cpu", **peers)
        before = rows(clinic.database), sorted(clinic.settings.data.rglob("*"))
        found = doctor(clinic.settings)
    assert (rows(clinic.database), sorted(clinic.settings.data.rglob("*"))) == before
    doubts = {name: found.pop(name) for name in ("models", "DICOM certificate", "trusted certificates")}
    assert {each.split(":")[0] for each in doubts.values()} == {"warning"}
    assert "expires soon" in doubts["DICOM certificate"]
    assert {name: each for name, each in found.items() if not each.startswith("ok")} == {}
    assert found.keys() >= {
        "destination send_to",
        "archive",
        "broker",
        "pairing",
        "clock",
        "services",
        "rules",
    }


def test_no_failure_hides_another(clinic, tmp_path, certificates, monkeypatch):
    root = clinic.settings.data
    (root / "installation").write_text("another")
    (root / "installation").chmod(0o644)
    (rules := tmp_path / "rules.toml").write_text("[no")
    (shutil.copytree(SHIPPED, tmp_path / "models") / "refiner.safetensors").write_bytes(b"cut")
    full = shutil.disk_usage(root)._replace(free=1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    shift_clock(monkeypatch, days=3)
    with servers.Receiver() as deaf:
        addresses = {"down": f"TPS@127.0.0.1:{servers.free_port()}", "deaf": deaf.address()}
        clinic.configure(
            destinations={name: {"address": address} for name, address in addresses.items()},
            https={"certificate": certificates / "us.crt", "key": certificates / "us.key"},
            broker_url=f"redis://:hidden@127.0.0.1:{servers.free_port()}",
            **{"rules": rules, "models": tmp_path / "models", "device": "cuda"},
        )
        found = doctor(clinic.settings)
    causes = {
        "pairing": "belongs to another database",
        "data folder": "installation is open to other users",
        "free space": "the listener refuses objects",
        "broker": "Redis",
        "web certificate": "and not now",
        "destination down": "cannot be reached",
        "destination deaf": "refused",
        "device": "",
        "models": "does not match its checksum",
        "rules": "rules.toml",
    } | ({} if clinic.database.sqlite else {"clock": "differ by 259"})
    assert {name for name, each in found.items() if each.startswith("failed")} == causes.keys()
    assert [found[name] for name, cause in causes.items() if cause not in found[name]] == []
    assert found["services"].startswith("warning: not running: listener") and "hidden" not in str(found)


@pytest.mark.parametrize("on_sqlite", [True, False])
def test_without_a_database_the_rest_is_checked_and_nothing_is_made(tmp_path, on_sqlite):
    url = None if on_sqlite else f"postgresql://me:hidden@127.0.0.1:{servers.free_port()}/couchside"
    found = doctor(Settings(data=tmp_path / "none", database_url=url))
    results = [found[name].split(":")[0] for name in ("database", "pairing", "data folder", "rules")]
    assert results == ["failed", "skipped", "failed", "ok"]
    assert not any(tmp_path.iterdir()) and "hidden" not in str(found)


def test_a_mistake_in_the_settings_is_a_finding(tmp_path):
    (file := tmp_path / "couchside.toml").write_text("dicom_prot = 104")
    assert "did you mean dicom_port" in doctor(Settings(), "--config", str(file))["settings"]
