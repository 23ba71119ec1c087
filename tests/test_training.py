import json
import tarfile

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from couchside.bundle import SHIPPED, load_models
from couchside.geometry import bounding_box
from couchside.quality.evidence import POINT_FEATURES, WHOLE_FEATURES
from couchside.quality.network import Predictor, dice_of
from couchside.simulation.phantom import make_phantom
from couchside.training import __main__ as training
from couchside.training import predictor
from couchside.training.openkbp import read_published, split
from tests.helpers import CPU, SHARED


def test_shipped_weights_saw_no_validation_patient():
    data = SHARED / "data" / "openkbp"
    if not data.exists():
        pytest.skip("OpenKBP is not in ../shared/data")
    recorded = json.loads((SHIPPED / "manifest.json").read_text())["patients"]
    assert recorded == {
        group: " ".join(sorted(p.stem for p in paths)) for group, paths in split(data / "train").items()
    }
    assert not {path.stem for path in (data / "validation").iterdir()} & set(
        " ".join(recorded.values()).split()
    )


def test_published_layout_gives_the_same_patient_as_its_npz(tmp_path):
    data = SHARED / "data" / "openkbp"
    if not data.exists():
        pytest.skip("OpenKBP is not in ../shared/data")
    with tarfile.open(data / "published-layout.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    found = read_published(tmp_path / "provided-data" / "train-pats" / "pt_1")
    expected = dict(np.load(data / "train" / "pt_1.npz"))
    assert found.keys() == expected.keys()
    np.testing.assert_allclose(found.pop("spacing"), expected["spacing"])
    here, there = (bounding_box(arrays["ct"] > -1000) for arrays in (found, expected))
    for name, array in found.items():
        np.testing.assert_array_equal(array[here], expected[name][there], name)


def test_training_makes_a_bundle_without_the_larynx_and_resumes(tmp_path, monkeypatch):
    patient = make_phantom(0)
    hu = patient.hu.resize(patient.hu.grid.with_spacing(4)).crop((slice(15, 65), slice(0, 60), slice(18, 68)))
    masks = {
        name: (patient.organs[source].at(hu.points()) < 0).numpy()
        for name, source in (("Parotid_L", "Parotid_L"), ("Larynx", "GTV"))
    }
    (tmp_path / "data").mkdir()
    for number in range(12):
        np.savez(tmp_path / "data" / f"pt_{number}.npz", ct=hu.numpy(), spacing=np.full(3, 4.0), **masks)
    monkeypatch.setattr(
        training, "split", lambda data: {group: paths[:2] for group, paths in split(data).items()}
    )

    def train(steps):
        options = f"--pairs 1 --refiner-steps {steps} --predictor-steps 30".split()
        folders = [tmp_path / "data", "--work", tmp_path / "work", "--out", tmp_path / "bundle"]
        CliRunner().invoke(training.train, [*map(str, folders), *options], catch_exceptions=False)
        return load_models(CPU, tmp_path / "bundle")

    first = train(3)
    examples = {
        key for file in (tmp_path / "work" / "refiner").iterdir() for key in predictor.load_file(file)
    }
    assert {key.split("/")[1] for key in examples} == {"Parotid_L"}
    assert first.refiner.head.weight.abs().max() > 0
    made = {path: path.stat().st_mtime_ns for path in (tmp_path / "work").glob("*/*")}
    assert train(3).name == first.name != train(5).name
    assert made == {path: path.stat().st_mtime_ns for path in (tmp_path / "work").glob("*/*")}


def test_calibration_gives_90_percent_coverage_on_fresh_examples():
    torch.manual_seed(0)
    network = Predictor().eval()

    def examples():
        whole = torch.zeros(2000, WHOLE_FEATURES)
        whole[:, 0] = -3
        dice = dice_of(-2.5 + torch.randn(2000))
        return {
            "local": torch.randn(2000, 4, POINT_FEATURES),
            "whole": whole,
            "dice": dice,
            "same_patient": dice > 0,
        }

    predictor.calibrate(network, examples())
    fresh = examples()
    _, bound = network.predict(fresh["local"], fresh["whole"])
    assert 0.87 < (fresh["dice"] >= bound).float().mean() < 0.93
