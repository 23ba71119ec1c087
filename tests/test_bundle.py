import json
import shutil
from dataclasses import replace

import pytest

from couchside.bundle import SHIPPED, load_models, save_models
from couchside.errors import BundleError
from tests.helpers import CPU


def edit_manifest(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda f: (f / "refiner.safetensors").write_bytes(b"\x80\x04K\x01."),
            r"refiner\.safetensors does not match",
        ),
        (lambda f: (f / "predictor.safetensors").unlink(), r"predictor\.safetensors"),
        (lambda f: (f / "manifest.json").write_text("[]"), ""),
        (lambda f: (f / "manifest.json").write_text("{"), "Expecting"),
        (lambda f: edit_manifest(f, lambda m: m.update(format=2)), "has format 2"),
        (
            lambda f: edit_manifest(f, lambda m: m["facts"].update(commissioned=True)),
            "manifest.json does not match",
        ),
        (
            lambda f: edit_manifest(f, lambda m: m["networks"]["refiner"]["config"]["organs"].reverse()),
            "does not match",
        ),
    ],
)
def test_a_damaged_bundle_is_refused_by_name(tmp_path, damage, message):
    damage(folder := shutil.copytree(SHIPPED, tmp_path / "ours"))
    with pytest.raises(BundleError, match=f"bundle in .*ours cannot be used: .*{message}"):
        load_models(CPU, folder)


def test_weights_of_another_shape_are_refused(tmp_path, models, monkeypatch):
    monkeypatch.setattr(models.predictor, "config", {"organs": []})
    save_models(tmp_path, models)
    with pytest.raises(BundleError, match=r"predictor\.safetensors does not fit"):
        load_models(CPU, tmp_path)


def test_the_shipped_bundle_is_small_and_is_what_saving_it_gives(tmp_path, models):
    assert sum(path.stat().st_size for path in SHIPPED.glob("*.safetensors")) < 15e6
    assert save_models(tmp_path, replace(models, name="")).name == models.name
    assert (tmp_path / "MODEL_CARD.md").read_text() == (SHIPPED / "MODEL_CARD.md").read_text()
    groups = models.facts["patients"].values()
    assert len(groups) == 3 and len(set().union(*groups)) == sum(map(len, groups))
    assert not models.commissioned
