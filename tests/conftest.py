import subprocess
import tarfile
import uuid
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings as hypothesis_settings
from sqlalchemy import create_engine

from couchside.bundle import load_models
from couchside.plan import prepare_plan
from couchside.settings import Settings
from couchside.simulation.course import Course
from couchside.simulation.phantom import make_phantom
from db.database import Database
from tests import servers
from tests.clinic import Clinic, made_up_report
from tests.desk import Desk
from tests.helpers import CPU, SHARED, program
from workers import compute

hypothesis_settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=30, database=None
)
hypothesis_settings.load_profile("seeded")


@pytest.fixture(scope="session")
def patient():
    return make_phantom(0)


@pytest.fixture(scope="session")
def course(patient):
    return Course(patient, "SECRET-ID", pixels=160)


@pytest.fixture(scope="session")
def fraction(course):
    return course.fraction(1)


@pytest.fixture(scope="session")
def stranger(course):
    """Someone else, scanned under the course's patient ID."""
    return course.fraction(2, make_phantom(3))


@pytest.fixture(scope="session")
def models():
    return load_models(CPU)


@pytest.fixture(scope="session")
def plan(course):
    with torch.inference_mode():
        return prepare_plan(course.ct, course.structures, CPU, {})


@pytest.fixture(scope="session")
def real_data(tmp_path_factory):
    """Unpack one of the public data archives by name."""

    @cache
    def unpack(name):
        archive = SHARED / "data" / f"{name}.tar.xz"
        if not archive.exists():
            pytest.skip(f"the public data set {archive.name} is not in ../shared/data")
        folder = tmp_path_factory.mktemp(name)
        with tarfile.open(archive) as tar:
            tar.extractall(folder, filter="data")
        return folder / name

    return unpack


@pytest.fixture(scope="session")
def postgres_server():
    with servers.postgres() as url:
        yield url


@pytest.fixture
def postgres_url(postgres_server):
    name = f"test_{uuid.uuid4().hex}"
    engine = create_engine(f"{postgres_server}/postgres", isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {name}")
        yield f"{postgres_server}/{name}"
        connection.exec_driver_sql(f"DROP DATABASE {name} WITH (FORCE)")  # quick before it is on the disk
    engine.dispose()


@pytest.fixture(params=["sqlite", "postgresql"])
def settings(request, tmp_path):
    url = request.getfixturevalue("postgres_url") if request.param == "postgresql" else None
    return Settings(
        data=tmp_path / "data", database_url=url, dicom_port=servers.free_port(), settle_seconds=0.05
    )


@pytest.fixture
def database(settings):
    database = Database(settings)
    database.migrate()
    yield database
    database.engine.dispose()


@pytest.fixture
def clinic(settings, database):
    with Clinic(settings, database) as clinic:
        yield clinic


@pytest.fixture
def computed(monkeypatch):
    """Stand in for the mathematics of the compute job. Each call runs the next of `meanwhile`."""
    calls = SimpleNamespace(inputs=[], meanwhile=[])

    def made_up(settings, database, given):
        calls.inputs.append(given)
        if calls.meanwhile:
            calls.meanwhile.pop(0)()
        rtstruct, motion = (database.files.put("results", uuid.uuid4().bytes) for _ in range(2))
        outcome = SimpleNamespace(report=made_up_report(given.reasons))
        return compute._Draft(None, None, outcome, [rtstruct, None, None], motion)

    monkeypatch.setattr(compute, "_compute", made_up)
    return calls


@pytest.fixture
def desk(clinic):
    return Desk(clinic)


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    """`us` and `peer` are for 127.0.0.1 and signed by `ca`. `stranger` has signed its own."""
    folder = tmp_path_factory.mktemp("certificates")
    for name in ("ca", "stranger", "us", "peer"):
        command = f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN={name}"
        command += f" -keyout {name}.key -out {name}.crt -addext subjectAltName=IP:127.0.0.1"
        if name in ("us", "peer"):
            command += " -CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE"
        subprocess.run([program("openssl"), *command.split()], cwd=folder, check=True, capture_output=True)
    return folder
