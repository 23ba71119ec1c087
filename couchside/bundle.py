"""A model bundle: both networks as safetensors, and a manifest that vouches for them."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from couchside.errors import BundleError
from couchside.quality.network import Predictor
from couchside.refinement.network import Refiner

FORMAT = 1
SHIPPED = Path(__file__).parent / "weights"


@dataclass(frozen=True, eq=False)
class Models:
    refiner: Refiner
    predictor: Predictor
    name: str
    """Changes with any weight, and is recorded in each result."""
    device: torch.device


def load_models(device: torch.device, folder: Path = SHIPPED) -> Models:
    from safetensors.torch import load

    refiner, predictor = Refiner(), Predictor()
    try:
        manifest = json.loads((folder / "manifest.json").read_bytes())
        if manifest["format"] != FORMAT:
            raise ValueError(f"it has format {manifest['format']}, and this release reads {FORMAT}")
        for name, network in (("refiner", refiner), ("predictor", predictor)):
            data = (folder / f"{name}.safetensors").read_bytes()
            if hashlib.sha256(data).hexdigest() != manifest["sha256"][name]:
                raise ValueError(f"{name}.safetensors does not match its checksum")
            network.load_state_dict(load(data))
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        raise BundleError(f"the model bundle in {folder} cannot be used: {error}") from error
    name = hashlib.sha256(json.dumps(manifest["sha256"], sort_keys=True).encode()).hexdigest()[:12]
    return Models(refiner.to(device).eval(), predictor.to(device).eval(), name, device)


def save_bundle(folder: Path, networks: dict[str, nn.Module], facts: dict[str, Any]) -> None:
    """Write the `refiner` and the `predictor`. `facts` say how they were trained."""
    from safetensors.torch import save

    folder.mkdir(parents=True, exist_ok=True)
    sums = {}
    for name, network in networks.items():
        data = save({key: value.contiguous() for key, value in network.state_dict().items()})
        (folder / f"{name}.safetensors").write_bytes(data)
        sums[name] = hashlib.sha256(data).hexdigest()
    (folder / "manifest.json").write_text(
        json.dumps({"format": FORMAT, "sha256": sums, **facts}, indent=1) + "\n"
    )
