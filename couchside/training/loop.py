"""The optimisation loop of every network: progress, checkpoints, and going on after a kill."""

import logging
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from couchside.errors import CouchsideError
from couchside.training.samples import save_atomically

log = logging.getLogger(__name__)
_CHECKPOINT_SECONDS = 30


def one_cycle(peak: float, steps: int) -> Callable[[int], float]:
    return lambda step: peak * min(step / min(100, steps / 5), 1, 1.5 * (1 - step / steps) + 0.005)


def fit(
    network: nn.Module,
    optimiser: torch.optim.Optimizer,
    rate: Callable[[int], float],
    loss: Callable[[int, np.random.Generator], Tensor],
    steps: int,
    checkpoint: Path,
    after_step: Callable[[int], None] | None = None,
    max_gradient: float = np.inf,
) -> None:
    """Train in place, from the checkpoint if there is one.

    Each step has its own seed, so a run that was killed ends with the same weights as one that was not.
    """
    title, first = checkpoint.stem.rsplit("-", 1)[0], _restore(network, optimiser, checkpoint)
    started = saved = time.monotonic()
    losses = []
    for step in range(first + 1, steps + 1):
        torch.manual_seed(step)
        optimiser.param_groups[0]["lr"] = rate(step)
        network.train()
        value = loss(step, np.random.default_rng(step))
        optimiser.zero_grad()
        value.backward()
        size = nn.utils.clip_grad_norm_(network.parameters(), max_gradient, foreach=True)
        if not (value + size).isfinite():
            raise CouchsideError(f"training the {title} diverged at step {step}")
        optimiser.step()
        losses.append(float(value.detach()))
        if after_step:
            after_step(step)
        if step == steps or time.monotonic() - saved > _CHECKPOINT_SECONDS:
            _save(network, optimiser, step, checkpoint)
            saved = time.monotonic()
            minutes = (saved - started) / (step - first) * (steps - step) / 60
            log.info(
                "%s: step %d of %d, loss %.4f, %.0f min left", title, step, steps, np.mean(losses), minutes
            )
            losses.clear()
    network.eval()


def _save(network: nn.Module, optimiser: torch.optim.Optimizer, step: int, checkpoint: Path) -> None:
    state = optimiser.state_dict()["state"]
    moments = {f"optimiser/{index}/{key}": value for index in state for key, value in state[index].items()}
    save_atomically({**network.state_dict(), **moments, "step": torch.tensor(step)}, checkpoint)


def _restore(network: nn.Module, optimiser: torch.optim.Optimizer, checkpoint: Path) -> int:
    if not checkpoint.exists():
        return 0
    tensors, state = load_file(checkpoint), optimiser.state_dict()
    network.load_state_dict({key: tensors[key] for key in network.state_dict()})
    for name, value in tensors.items():
        if name.startswith("optimiser/"):
            _, index, key = name.split("/")
            state["state"].setdefault(int(index), {})[key] = value
    optimiser.load_state_dict(state)
    return int(tensors["step"])
