"""The compose files, as Compose itself reads them, the set-up script and the systemd units."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from cli.serve import SERVICES
from couchside.errors import InputError
from couchside.settings import load_settings
from tests.helpers import program
from tests.integration.compose_file import read_services, read_variables
from tests.integration.stack import ROOT

DEPLOY = ROOT / "deploy"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
HOSTS = {"DATA_FOLDER": "/srv/couchside", "PRIVATE_ADDRESS": "192.0.2.1", "MAIN_HOST": "192.0.2.1"}


def set_up(folder, *arguments):
    return subprocess.run([DEPLOY / "setup.sh", *arguments], cwd=folder, capture_output=True, text=True)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    assert set_up(folder, "couchside.example", "Europe/Oslo").returncode == 0
    return folder


@pytest.fixture(scope="module")
def config(site):
    """Return the services of docker-compose.yml with these overrides, or else Compose's refusal."""
    compose = shlex.split(os.environ.get("COMPOSE", "docker compose"))
    if not shutil.which(compose[0]) or subprocess.run([*compose, "version"], capture_output=True).returncode:
        (pytest.fail if os.environ.get("REQUIRE_SERVICES") else pytest.skip)("Compose is not installed")

    def read(*overrides, **variables):
        files = [
            f"--file={path}"
            for path in (ROOT / "docker-compose.yml", *(DEPLOY / f"{each}.yml" for each in overrides))
        ]
        command = [*compose, f"--env-file={site / '.env'}", *files, "config", "--format=json"]
        outer = {key: os.environ[key] for key in ("PATH", "HOME") if key in os.environ}
        done = subprocess.run(command, env=outer | variables, capture_output=True, text=True)
        return done.stderr if done.returncode else json.loads(done.stdout)["services"]

    return read


def published(services):
    return {
        (name, p["host_ip"], p["published"]) for name, each in services.items() for p in each.get("ports", [])
    }


@pytest.mark.parametrize("variable", ["POSTGRES_PASSWORD", "REDIS_PASSWORD", "TZ"])
def test_nothing_starts_without_the_set_up(config, variable):
    assert re.search(f"{variable}.*run deploy/setup.sh", config(**{variable: ""}))


def test_only_dicom_and_the_page_are_published(config):
    usual = {("listener", "0.0.0.0", "11112"), ("review", "0.0.0.0", "8080")}
    assert published(config("gpu", COMPOSE_PROFILES="*")) == usual
    private = {("postgres", "192.0.2.1", "5432"), ("redis", "192.0.2.1", "6379")}
    assert published(config("main-host", **HOSTS)) == usual | private
    for lacking in ("PRIVATE_ADDRESS", "DATA_FOLDER"):
        assert f"variable {lacking}" in config("main-host", **HOSTS | {lacking: ""})


def test_each_container_is_pinned_confined_and_checked(config):
    services = config()
    assert set(config(COMPOSE_PROFILES="test")) - set(services) == {"scanner", "planning"}
    for name, service in services.items():
        assert service["cap_drop"] == ["ALL"]
        assert ("healthcheck" in service) == (service["restart"] == "unless-stopped") == (name != "migrate")
        if name in ("postgres", "redis"):
            assert service["user"] == name and re.fullmatch(rf"{name}:\d+(\.\d+)+-bookworm", service["image"])
        else:
            assert service["image"] == f"couchside:{PROJECT['version']}" and "user" not in service
    commands = {each["command"][1]: each for each in services.values() if each["command"][0] == "couchside"}
    assert set(commands) == {"migrate", *SERVICES}
    for name in SERVICES:
        assert commands[name]["healthcheck"]["test"] == ["CMD", "couchside", "health", name]
    for stage in re.split(r"^FROM ", (DEPLOY / "Dockerfile").read_text(), flags=re.M)[2:]:
        assert re.findall(r"^USER (.*)", stage, re.M)[-1] == "10001:10001"


def test_each_gpu_has_one_worker(config):
    workers = [
        each for each in config("gpu", COMPOSE_PROFILES="*").values() if "compute-worker" in each["command"]
    ]
    devices = [each["deploy"]["resources"]["reservations"]["devices"] for each in workers]
    assert sorted(device["device_ids"] for (device,) in devices) == [["0"], ["1"], ["2"], ["3"]]
    assert {each["environment"]["COUCHSIDE_DEVICE"] for each in workers} == {"cuda"}
    assert {each["image"] for each in workers} == {f"couchside-gpu:{PROJECT['version']}"}


def test_a_further_host_runs_only_workers(config):
    services = config("gpu", "gpu-host", COMPOSE_PROFILES="gpu1", **HOSTS)
    assert set(services) == {"compute", "compute-gpu1"}
    for service in services.values():
        assert all(
            "@192.0.2.1:" in service["environment"][f"COUCHSIDE_{key}_URL"] for key in ("DATABASE", "BROKER")
        )
        assert service["volumes"][0]["source"] == "/srv/couchside"
    for lacking in ("MAIN_HOST", "DATA_FOLDER"):
        assert f"variable {lacking}" in config("gpu", "gpu-host", **HOSTS | {lacking: ""})


def test_the_native_stack_reads_what_compose_does(config, site):
    def essentials(services):
        return {name: (each["command"], each.get("environment")) for name, each in services.items()}

    ours = read_services(read_variables(site / ".env"))
    assert essentials(ours) == essentials(config(COMPOSE_PROFILES="test"))


def test_set_up_makes_new_secrets_once_and_keeps_them_private(site, tmp_path):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    assert set_up(tmp_path, "192.0.2.5", "UTC").returncode == 0
    found = [read_variables(folder / ".env") for folder in (site, tmp_path)]
    passwords = {each[key] for each in found for key in ("POSTGRES_PASSWORD", "REDIS_PASSWORD")}
    assert len(passwords) == 4 and min(map(len, passwords)) >= 32 and found[0]["TZ"] == "Europe/Oslo"
    assert not any((tmp_path / name).stat().st_mode & 0o077 for name in (".env", "site"))
    assert all(path.stat().st_mode & 0o004 for path in (tmp_path / "site").rglob("*"))
    for folder, check in ((site, ["-checkhost", "couchside.example"]), (tmp_path, ["-checkip", "192.0.2.5"])):
        command = [program("openssl"), "x509", "-noout", "-in", folder / "site/etc/page.crt", *check]
        assert "does match" in subprocess.check_output(command, text=True)
    before = contents()
    assert set_up(tmp_path, "other.example", "UTC").returncode == 0 and contents() == before


def test_the_first_settings_let_no_one_send(site):
    with pytest.raises(InputError, match="needs allowed_senders"):
        load_settings(site / "site/etc/couchside.toml", dicom_host="0.0.0.0")


@pytest.mark.parametrize("arguments", [[], ["--help"], ["https://host"], ["host", "Mars/Olympus"]])
def test_set_up_refuses_bad_arguments_and_writes_nothing(tmp_path, arguments):
    assert set_up(tmp_path, *arguments).returncode == 2 and not list(tmp_path.iterdir())


def test_the_images_pins_meet_the_requirements():
    pins = dict(line.split("==") for line in (DEPLOY / "constraints.txt").read_text().splitlines()[1:])
    for wanted in map(Requirement, PROJECT["dependencies"] + PROJECT["optional-dependencies"]["gpu"]):
        assert pins[canonicalize_name(wanted.name)] in wanted.specifier
    named = dict(re.findall(r"([\w-]+)==(\S+)", (DEPLOY / "Dockerfile").read_text()))
    assert named.items() <= pins.items() and named["torch"] == "2.13.0"


def test_systemd_accepts_the_units(tmp_path):
    units = shutil.copytree(DEPLOY / "systemd", tmp_path / "units")
    for unit in units.glob("*.service"):  # it checks that the program exists
        unit.write_text(unit.read_text().replace("/opt/couchside", sys.prefix))
    wanted = re.findall(r"couchside-run@([\w-]+)\.service", (units / "couchside.target").read_text())
    assert {*wanted, "compute-worker"} == set(SERVICES)
    names = ["couchside.target", "couchside-gpu@0.service", "couchside-run@compute-worker.service"]
    done = subprocess.run(
        [program("systemd-analyze"), "verify", "--man=no", *names],
        env={"SYSTEMD_UNIT_PATH": f"{units}:"},
        capture_output=True,
        text=True,
    )
    # A key that it does not know is only a warning.
    assert done.returncode == 0 and "couchside" not in done.stderr and str(units) not in done.stderr
