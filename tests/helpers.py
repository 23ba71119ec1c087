import io
import os
import re
import shutil
import time
from pathlib import Path

import numpy as np
import pydicom
import pytest
import torch

from couchside.dicom.objects import read_object
from couchside.dicom.writing import encode
from couchside.geometry import Grid, Volume
from couchside.settings import Tls
from couchside.simulation.course import ct_files, structure_file
from couchside.structures import Structure

CPU = torch.device("cpu")
SHARED = Path(__file__).parents[2] / "shared"
only_on_sqlite = pytest.mark.parametrize("settings", ["sqlite"], indirect=True)


def program(name, path=None):
    """Return a system program's path. Without it a test skips or, with REQUIRE_SERVICES, fails."""
    # pynetdicom installs scripts with DCMTK's names beside Python.
    folders = [
        f
        for f in os.environ["PATH"].split(os.pathsep)
        if not Path(f, "python").exists() or f in ("/usr/bin", "/bin")
    ]
    found = shutil.which(name, path=os.pathsep.join(filter(None, [path, *folders])))
    if not found:
        (pytest.fail if os.environ.get("REQUIRE_SERVICES") else pytest.skip)(f"{name} is not installed")
    return found


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return value


def dataset_of(data):
    return pydicom.dcmread(io.BytesIO(data))


def parsed(files):
    return [read_object(io.BytesIO(data)) for data in files]


def edited(data, **changes):
    """Return a file with these attributes set, or deleted where the value is None."""
    dataset = dataset_of(data)
    for keyword, value in changes.items():
        if value is None:
            delattr(dataset, keyword)
        else:
            setattr(dataset, keyword, value)
    return encode(dataset)


def circle(radius, z, centre=(0, 0), points=96):
    angles = np.linspace(0, 2 * np.pi, points, endpoint=False)
    return np.c_[centre[0] + radius * np.cos(angles), centre[1] + radius * np.sin(angles), np.full(points, z)]


def tiny_series(model="Cone-beam CT", patient_id="P1", slices=10, **changes):
    grid = Grid.spanning((0, 0, 0), (30, 30, 2 * slices - 2), 2)
    array = np.random.default_rng(0).integers(-1000, 1000, grid.shape).astype(np.int16)
    return [edited(data, **changes) for data in ct_files(Volume(array, grid), patient_id, "1.2.3", model)]


def tiny_plan(patient_id="P1", label="Plan", **changes):
    """Return a planning CT's slices, and then its structure set."""
    slices = tiny_series("CT simulator", patient_id, **changes)
    return [*slices, structure_file([Structure("Brainstem", [circle(5, 4, (15, 15))])], slices, label)]


def true_dice(contour, truth, motion):
    """Compare on the contour's own grid, which has room around it."""
    mine = contour.whole.distance
    a, b = mine.data < 0, truth.at(motion(mine.points())) < 0
    return float(2 * (a & b).sum() / (a.sum() + b.sum()))


def stated(title, cell=r"(1\.2\.840[\d.]+)"):
    """Return the UIDs, or other cells, in the tables of a section of the conformance statement."""
    page = (Path(__file__).parents[1] / "docs" / "conformance.md").read_text()
    return re.findall(rf"\| {cell} \|", page.split(f"## {title}\n")[1].split("\n## ")[0])


def identity(certificates, name, trusted="ca"):
    files = {"certificate": f"{name}.crt", "key": f"{name}.key", "trusted": f"{trusted}.crt"}
    return Tls(**{key: certificates / file for key, file in files.items()})
