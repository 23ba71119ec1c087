import tarfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from couchside.bundle import load_models
from couchside.geometry import bounding_box
from couchside.quality.evidence import POINT_FEATURES, WHOLE_FEATURES
from couchside.quality.network import Predictor, dice_of
from couchside.refinement.refine import TwoStageRefiner
from couchside.training import loop, predictor, refiner
from couchside.training.datasets import simulated_days, split
from couchside.training.openkbp import read_published
from couchside.training.samples import load_sample, save_sample
from tests.helpers import CPU, SHARED


def test_shipped_weights_saw_no_validation_patient():
    data = SHARED / "data" / "openkbp"
    if not data.exists():
        pytest.skip("OpenKBP is not in ../shared/data")
    recorded = load_models(CPU).facts["patients"]
    groups = split([path.stem for path in (data / "train").iterdir()])
    assert recorded == {group: sorted(names) for group, names in groups.items()}
    assert not {path.stem for path in (data / "validation").iterdir()} & set().union(*recorded.values())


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


def test_openkbp_days_leave_out_the_larynx_and_add_strangers_and_lumps(tmp_path, patient):
    hu = patient.hu.resize(patient.hu.grid.with_spacing(4)).crop((slice(15, 65), slice(0, 60), slice(18, 68)))
    masks = {
        name: (patient.organs[source].at(hu.points()) < 0).numpy()
        for name, source in (("Parotid_L", "Parotid_L"), ("Larynx", "GTV"))
    }
    for number in range(2):
        np.savez(tmp_path / f"pt_{number}.npz", ct=hu.numpy(), spacing=np.full(3, 4.0), **masks)
    dataset = simulated_days(tmp_path, days=2, held_out=False)
    between, _, same, _ = dataset.cases_of(dataset.patients)
    stranger = between.make()
    assert set(refiner.surface_examples(stranger)) == {"between/0/Parotid_L"}
    network = TwoStageRefiner(["Parotid"]).eval()
    with torch.no_grad():
        organs = list(refiner.anatomy_examples(network, stranger).items())
    refiner.start_anatomy_from_surface(network)
    refiner.train_anatomy(network, organs, 1e-3, 2, tmp_path / "checkpoint")
    assert [organ for organ, _ in organs] == ["Parotid_L"] and network.anatomy.head.weight.any()
    save_sample(sample := same.make(), tmp_path / "sample")
    examples, again = (
        refiner.surface_examples(sample),
        refiner.surface_examples(load_sample(tmp_path / "sample")),
    )
    assert {key.split("/")[0] for key in examples} == {"rigid", "deformable"}
    assert {key.split("/")[2] for key in examples} == {"Parotid_L", ""}
    torch.testing.assert_close(examples, again)


@given(st.sets(st.text(min_size=1), min_size=10, max_size=60), st.integers(0, 5))
def test_a_patient_is_in_one_group_for_good(names, known):
    patients = sorted(names)
    earlier = {"refiner": patients[:known], "predictor": ["someone else"], "calibration": patients[-1:]}
    groups = split(patients, earlier)
    assert sorted(name for group in groups.values() for name in group) == patients
    assert all(set(earlier[group]) & names <= set(members) and members for group, members in groups.items())


def test_a_killed_run_ends_as_an_unbroken_one(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_CHECKPOINT_SECONDS", -1)

    def train(checkpoint, kill_at=None):
        torch.manual_seed(0)
        network, seen = torch.nn.Linear(3, 1), []

        def loss(step, rng):
            if step == kill_at:
                raise KeyboardInterrupt
            seen.append(step)
            return (network(torch.randn(4, 3)) - rng.random()).square().mean()

        loop.fit(network, torch.optim.Adam(network.parameters()), loop.one_cycle(0.1, 9), loss, 9, checkpoint)
        return network.weight, seen

    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "killed", kill_at=6)
    resumed, steps = train(tmp_path / "killed")
    assert steps == [6, 7, 8, 9] and torch.equal(resumed, train(tmp_path / "unbroken")[0])


def test_calibration_centres_the_estimate_and_covers_90_percent_of_fresh_examples():
    torch.manual_seed(0)
    network = Predictor([]).eval()

    def examples():
        whole, dice = torch.zeros(2000, WHOLE_FEATURES), dice_of(-1.5 + torch.randn(2000))
        whole[:, 0] = -3
        return predictor.Examples(
            [""] * 2000, torch.randn(2000, 4, POINT_FEATURES), whole, dice, dice, dice > 0
        )

    predictor.calibrate(network, examples())
    fresh = examples()
    dice, bound, _ = network.predict(fresh.local, fresh.whole, fresh.kinds(network))
    assert 0.87 < (fresh.dice >= bound).float().mean() < 0.93
    assert 0.45 < (fresh.dice >= dice).float().mean() < 0.55
