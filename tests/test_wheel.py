"""The wheel holds the product and nothing else, and runs away from the checkout."""

import ast
import os
import re
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGES = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
SOURCES = [path for name in PACKAGES for path in (ROOT / name).rglob("*") if path.is_file()]
USE = """
import couchside, torch
couchside.adapt
import dl
from couchside.bundle import load_models
from couchside.dicom.decoder import Decoder
(decoder := Decoder())._start(), decoder.close()
print(couchside.__file__, dl.OWNER, load_models(torch.device("cpu")).name)
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return next(
        WheelBuilder(str(ROOT)).build(directory=str(tmp_path_factory.mktemp("dist")), versions=["standard"])
    )


def test_the_wheel_holds_the_packages_with_their_data_and_no_more(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert names == {str(path.relative_to(ROOT)) for path in SOURCES if "__pycache__" not in path.parts}
    assert {name.split("/")[0] for name in names}.isdisjoint({"tests", "benchmarks", "deploy", "docs"})
    assert names >= {
        "couchside/py.typed",
        "couchside/weights/refiner.safetensors",
        "review/static/index.html",
    }


def test_it_runs_among_folders_that_bear_its_packages_names(wheel, tmp_path, models):
    site, home = tmp_path / "site", tmp_path / "home"
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-compile", "--quiet"]
    subprocess.run([*install, "--target", site, wheel], check=True, capture_output=True)
    for name in {*PACKAGES, "dl"} - {"couchside"}:
        (home / name).mkdir(parents=True)
        (home / name / "__init__.py").write_text("OWNER = 'user'")

    def run(*command):
        environment = os.environ | {"PYTHONPATH": str(site)}
        done = subprocess.run(command, cwd=home, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    run(site / "bin" / "couchside", "migrate")
    assert run(site / "bin" / "couchside", "cases") == "No cases yet.\n"
    assert run(sys.executable, "-c", USE).split() == [
        str(site / "couchside" / "__init__.py"),
        "user",
        models.name,
    ]


def test_each_dependency_is_imported_and_each_import_is_declared():
    def canonical(name):
        return re.match(r"[\w-]+", name)[0].lower().replace("_", "-")

    trees = (ast.parse(path.read_text()) for path in SOURCES if path.suffix == ".py")
    nodes = [node for tree in trees for node in ast.walk(tree)]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {each.name for node in nodes if isinstance(node, ast.Import) for each in node.names}
    outside = {name.split(".")[0] for name in modules} - {
        *sys.stdlib_module_names,
        *PACKAGES,
        "cupy",
        "cupyx",
    }
    homes = packages_distributions()
    used = {canonical(homes[name][0]) for name in outside}
    declared = set(map(canonical, PROJECT["project"]["dependencies"]))
    assert used - declared <= {"redis"}  # Celery's extra chooses its version
    assert declared - used <= {"psycopg", "python-gdcm"}  # SQLAlchemy and pydicom load these
