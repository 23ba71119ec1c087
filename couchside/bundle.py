"""A model bundle: networks as safetensors, a manifest that vouches for them, and a model card."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from couchside.errors import BundleError
from couchside.model_card import model_card
from couchside.quality.network import Predictor
from couchside.quality.published import PublishedPredictor
from couchside.refinement.correction import Refiner
from couchside.refinement.published import PublishedRefiner
from couchside.refinement.refine import TwoStageRefiner

FORMAT = 1
SHIPPED = Path(__file__).parent / "weights"
_KINDS: dict[str, dict[str, type[nn.Module]]] = {
    "refiner": {"two_stage": TwoStageRefiner, "published": PublishedRefiner},
    "predictor": {"surface": Predictor},
    "baseline": {"published": PublishedPredictor},
}
_REQUIRED = {"refiner", "predictor"}


@dataclass(frozen=True, eq=False)
class Models:
    refiner: Refiner
    predictor: Predictor
    device: torch.device
    facts: dict[str, Any]
    """How the networks were trained and calibrated, on whom, and how well they did."""
    baseline: PublishedPredictor | None = None
    name: str = ""
    """Changes with any weight or fact, and is recorded in each result."""

    @property
    def commissioned(self) -> bool:
        return bool(self.facts.get("commissioned"))


def _checksum(manifest: dict[str, Any]) -> str:
    rest = {key: value for key, value in manifest.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()


def load_models(device: torch.device, folder: Path | None = None) -> Models:
    """Load a bundle, by default the shipped one. One that is damaged or mismatched is refused."""
    folder = folder or SHIPPED
    try:
        manifest = json.loads((folder / "manifest.json").read_bytes())
        if manifest["format"] != FORMAT:
            raise ValueError(f"it has format {manifest['format']}, and this release reads {FORMAT}")
        if manifest["checksum"] != _checksum(manifest):
            raise ValueError("manifest.json does not match its checksum")
        roles = [role for role in _KINDS if role in _REQUIRED or role in manifest["networks"]]
        networks = {
            role: _load_network(folder, role, manifest["networks"][role]).to(device) for role in roles
        }
        return Models(**networks, device=device, facts=manifest["facts"], name=manifest["checksum"][:12])
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = f"manifest.json lacks {error}" if isinstance(error, KeyError) else error
        raise BundleError(f"the model bundle in {folder} cannot be used: {cause}") from error


def _load_network(folder: Path, role: str, entry: dict[str, Any]) -> Any:
    from safetensors.torch import load

    data = (folder / f"{role}.safetensors").read_bytes()
    if hashlib.sha256(data).hexdigest() != entry["sha256"]:
        raise ValueError(f"{role}.safetensors does not match its checksum")
    try:
        network = _KINDS[role][entry["kind"]](**entry["config"])
        network.load_state_dict(load(data))
    except (KeyError, TypeError, RuntimeError) as error:
        raise ValueError(f"{role}.safetensors does not fit a network of this release") from error
    return network.eval()


def save_models(folder: Path, models: Models) -> Models:
    """Write a bundle, and return the models under its name."""
    from safetensors.torch import save

    folder.mkdir(parents=True, exist_ok=True)
    manifest: dict[str, Any] = {"format": FORMAT, "checksum": "", "networks": {}, "facts": models.facts}
    for role, kinds in _KINDS.items():
        if network := getattr(models, role):
            data = save({key: value.contiguous() for key, value in network.state_dict().items()})
            (folder / f"{role}.safetensors").write_bytes(data)
            manifest["networks"][role] = {
                "kind": next(kind for kind in kinds if kinds[kind] is type(network)),
                "config": network.config,
                "parameters": sum(parameter.numel() for parameter in network.parameters()),
                "sha256": hashlib.sha256(data).hexdigest(),
            }
    manifest["checksum"] = _checksum(manifest)
    (folder / "MODEL_CARD.md").write_text(model_card(manifest), "utf-8")
    (folder / "manifest.json").write_text(json.dumps(manifest, indent=1) + "\n")
    return replace(models, name=manifest["checksum"][:12])
