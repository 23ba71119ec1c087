"""Train the refiner on guides from the real registration."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from couchside.refinement.network import INPUTS, Refiner
from couchside.refinement.refine import cut_patch
from couchside.registration.align import register
from couchside.registration.comparison import Comparison
from couchside.registration.images import prepare_scan
from couchside.report import Options
from couchside.training.cache import save_atomically
from couchside.training.pairs import Pair

log = logging.getLogger(__name__)
_CUBE = 32
_BATCH = 4
_EDGE_MM = 0.5  # how soft the surface is in the loss
_GUIDE, _VALID = INPUTS.index("guide"), INPUTS.index("valid")
_CHECKPOINT_STEPS = 250


def make_examples(pair: Pair, rng: np.random.Generator) -> dict[str, Tensor]:
    """Return the network's inputs, with the true signed distance as a last channel, by guidance and organ."""
    cpu = torch.device("cpu")
    cbct, plan = prepare_scan(pair.cbct, cpu, "CBCT"), prepare_scan(pair.plan, cpu, "planning CT")
    transforms = {"deformable": register(cbct, plan, Options()).transform}
    if pair.same_patient:
        transforms["rigid"] = transforms["deformable"].rigid
    shapes = {name: shape.rounded() for name, shape in pair.plan_shapes().items()}
    examples = {}
    for guidance, transform in transforms.items():
        scans = Comparison.of(cbct.finest, plan, transform)
        for name, shape in shapes.items():
            patch = cut_patch(shape, transform, scans)
            if patch is None:
                continue
            truth = pair.motion.pull(pair.today.organs[name].distance, patch.guide.grid)
            if ((truth < 0) & (patch.guide.data < 0)).any():
                kind = guidance if pair.same_patient else "between"
                examples[f"{kind}/{name}"] = torch.cat([patch.inputs, truth[None]]).half()
    return examples


def _cube(example: Tensor, rng: np.random.Generator) -> Tensor:
    """Return a random cube that holds some of the guide's surface, mirrored half of the time."""
    surface = (example[_GUIDE, ::2, ::2, ::2].abs() < 0.5).nonzero()
    centre = 2 * surface[rng.integers(len(surface))].numpy() if len(surface) else np.zeros(3, int)
    room = np.maximum(np.array(example.shape[1:]) - _CUBE, 0)
    z, y, x = np.clip(centre - _CUBE // 2 + rng.integers(-6, 7, 3), 0, room)
    cube = example[:, z : z + _CUBE, y : y + _CUBE, x : x + _CUBE].float()
    padding = [side for size in cube.shape[:0:-1] for side in (0, _CUBE - size)]
    cube = F.pad(cube[None], padding, "replicate")[0]
    return cube.flip(-1) if rng.random() < 0.5 else cube


def _dice(a: Tensor, b: Tensor, valid: Tensor) -> Tensor:
    a, b = (torch.sigmoid(-d / _EDGE_MM) * valid for d in (a, b))
    return (2 * (a * b).sum((1, 2, 3)) + 1) / ((a * a + b * b).sum((1, 2, 3)) + 1)


def _loss(batch: Tensor, shift: Tensor, doubt: Tensor) -> tuple[Tensor, Tensor]:
    """Return the loss, and the soft Dice gained over the guide."""
    guide, valid, truth = 3 * batch[:, _GUIDE], batch[:, _VALID], batch[:, -1]
    refined = guide + shift
    before, after = _dice(guide, truth, valid), _dice(refined, truth, valid)
    near = valid * (torch.minimum(truth.abs(), refined.detach().abs()) < 2.5)
    error = (refined.clamp(-4, 4) - truth.clamp(-4, 4)).abs()

    def surface_mean(values: Tensor) -> Tensor:
        return (values * near).sum((1, 2, 3)) / (near.sum((1, 2, 3)) + 1)

    # Without this weight, poor guides would drown out the good ones that most days bring.
    weight = (0.05 / (1.02 - before)).sqrt()
    fit = weight * (10 * (1 - after) + surface_mean(error))
    laplace = surface_mean(error.detach() / doubt + doubt.log())
    return (fit + 0.1 * laplace).mean(), (after - before).detach().mean()


def train_refiner(files: Sequence[Path], checkpoint: Path, steps: int, device: torch.device) -> Refiner:
    """Train with a one-cycle schedule, going on from the checkpoint if there is one."""
    examples = [example for file in files for example in load_file(file).values()]
    torch.manual_seed(0)
    network = Refiner()
    first = 0
    if checkpoint.exists():
        state = load_file(checkpoint)
        first = int(state.pop("step"))
        network.load_state_dict(state)
    network.to(device, memory_format=torch.channels_last_3d)  # type: ignore[call-overload]
    optimiser = torch.optim.AdamW(network.parameters(), betas=(0.9, 0.99), weight_decay=0.02)
    rng, gains = np.random.default_rng(first), []
    for step in range(first + 1, steps + 1):
        rate = 3e-3 * min((step - first) / 100, 1, 1.5 * (1 - step / steps) + 0.005)
        optimiser.param_groups[0]["lr"] = rate
        batch = torch.stack([_cube(examples[i], rng) for i in rng.integers(len(examples), size=_BATCH)]).to(
            device
        )
        with torch.autocast(device.type, torch.bfloat16):
            shift, doubt = network(batch[:, :-1])
        loss, gain = _loss(batch, shift, doubt)
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 2.0)
        optimiser.step()
        gains.append(float(gain))
        if step % _CHECKPOINT_STEPS == 0 or step == steps:
            save_atomically({**network.state_dict(), "step": torch.tensor(step)}, checkpoint)
            log.info("refiner: step %d of %d, soft Dice gain %.4f", step, steps, np.mean(gains))
            gains.clear()
    return network.cpu().eval()
