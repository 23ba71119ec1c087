"""Train both stages of our refiner on guides from the real registration."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from scipy.spatial.transform import Rotation
from torch import Tensor

from couchside.contours.distance import FAR_MM, Shape
from couchside.geometry import Grid
from couchside.refinement.network import UNet
from couchside.refinement.patches import (
    ANATOMY_INPUTS,
    GUIDE_UNIT_MM,
    SURFACE_INPUTS,
    Patch,
    cut_patch,
    steepness_of,
    widen,
)
from couchside.refinement.refine import TwoStageRefiner, as_left
from couchside.registration.comparison import Comparison
from couchside.rulebook import without_side
from couchside.tensors import Image, gradient, tensor
from couchside.training.loop import fit, one_cycle
from couchside.training.samples import Sample

Examples = Sequence[tuple[str, Tensor]]
"""A name, and a stage's inputs with the true signed distance as a last channel."""

_SURFACE_CUBE, _SURFACE_BATCH = 32, 4
_ANATOMY_CUBE, _ANATOMY_BATCH = 24, 6
_FROM_PLAN = slice(ANATOMY_INPUTS.index("plan"), len(ANATOMY_INPUTS))
_MOVED_BY_SURFACE_STAGE = ANATOMY_INPUTS.index("refined")


def _patches(sample: Sample) -> Iterator[tuple[str, str, Patch, Comparison]]:
    """Yield each structure under each guidance, unless the guide misses it altogether."""
    kinds = {"deformable" if sample.same_patient else "between": sample.registration}
    if sample.same_patient:
        kinds["rigid"] = sample.registration.rigid
    for name, truth in sample.today.shapes.items():
        guide = sample.plan.shapes[name].rounded()
        for kind, registration in kinds.items():
            patch = cut_patch(guide, registration.transform, registration.scans)
            if (
                patch
                and (truth.distance.sample(patch.guide.points()[patch.guide.data < 0], FAR_MM) < 0).any()
            ):
                yield kind, name, patch, registration.scans


def _truth_on(truth: Shape, grid: Grid) -> Image:
    distance = truth.rounded().distance.on(grid, outside=FAR_MM)
    return Image(distance.data / steepness_of(gradient(distance.data, grid.spacing_mm), distance), grid)


def surface_examples(sample: Sample) -> dict[str, Tensor]:
    """Return each structure under each guidance, named `kind/number/organ`."""
    examples: dict[str, Tensor] = {}
    for kind, name, patch, _ in _patches(sample):
        truth = _truth_on(sample.today.shapes[name], patch.guide.grid)
        examples[f"{kind}/{len(examples)}/{sample.plan.rules[name].organ or ''}"] = torch.cat(
            [patch.inputs, truth.data[None]]
        ).half()
    return examples


def anatomy_examples(refiner: TwoStageRefiner, sample: Sample) -> dict[str, Tensor]:
    """Return each organ, with room to turn it, if the plan is another patient's."""
    examples = {}
    for _, name, patch, scans in () if sample.same_patient else _patches(sample):
        if organ := sample.plan.rules[name].organ:
            wide = widen(patch, *refiner.follow_surface(patch), scans, extra_voxels=4)
            truth = _truth_on(sample.today.shapes[name], wide.grid.with_spacing(scans.grid.spacing_mm))
            examples[organ] = as_left(
                torch.cat([wide.data, truth.resize(wide.grid).data[None]]), organ
            ).half()
    return examples


def _surface_cube(example: Tensor, rng: np.random.Generator) -> Tensor:
    """Return a random cube that holds some of the guide's surface, mirrored half of the time."""
    side = _SURFACE_CUBE
    surface = (example[SURFACE_INPUTS.index("guide"), ::2, ::2, ::2].abs() < 0.5).nonzero()
    centre = 2 * surface[rng.integers(len(surface))].numpy() if len(surface) else np.zeros(3, int)
    room = np.maximum(np.array(example.shape[1:]) - side, 0)
    z, y, x = np.clip(centre - side // 2 + rng.integers(-6, 7, 3), 0, room)
    cube = example[:, z : z + side, y : y + side, x : x + side].float()
    cube = F.pad(cube[None], [end for size in cube.shape[:0:-1] for end in (0, side - size)], "replicate")[0]
    return cube.flip(-1) if rng.random() < 0.5 else cube


def _anatomy_cube(name: str, example: Tensor, rng: np.random.Generator) -> Tensor:
    """Return a random cube, turned and stretched, since a hundred patients are soon learnt by heart."""
    side, size = _ANATOMY_CUBE, np.array(example.shape[:0:-1])
    linear = Rotation.from_rotvec(rng.normal(0, [0.12, 0.07, 0.07])).as_matrix() * np.exp(
        rng.normal(0, 0.08, 3)
    )
    if without_side(name) == name and rng.random() < 0.5:
        linear[:, 0] *= -1
    centre = rng.uniform(-1, 1, 3) * np.maximum((size - side) / 2, 2)
    matrix = np.c_[linear * side, 2 * centre] / size[:, None]
    at = F.affine_grid(tensor(matrix[None], example.device), [1, 1, side, side, side], align_corners=False)
    source = example[None].float()
    cube = F.grid_sample(source, at, padding_mode="border", align_corners=False)[0]
    cube[ANATOMY_INPUTS.index("valid")] *= at[0].abs().amax(-1) < 1
    # Another stranger's plan would be wrong in other ways.
    wobble = tensor(rng.normal(0, 0.8, (1, 3, 3, 3, 3)) / size[:, None, None, None], example.device)
    at = at + F.interpolate(wobble, side, mode="trilinear", align_corners=True).movedim(1, -1)
    cube[_FROM_PLAN] = F.grid_sample(source[:, _FROM_PLAN], at, padding_mode="border", align_corners=False)[0]
    cube[:2] *= tensor(np.exp(rng.normal(0, 0.1, (2, 1, 1, 1))), example.device)
    return cube


def _loss(
    guide: Tensor, valid: Tensor, truth: Tensor, shift: Tensor, doubt: Tensor, edge_mm: float
) -> Tensor:
    """Return soft Dice plus the surface's error, and the likelihood that teaches the doubt."""
    refined, inside = guide + shift, torch.sigmoid(-truth / edge_mm) * valid

    def dice(distance: Tensor) -> Tensor:
        found = torch.sigmoid(-distance / edge_mm) * valid
        return (2 * (found * inside).sum((1, 2, 3)) + 1) / ((found**2 + inside**2).sum((1, 2, 3)) + 1)

    wrong = (refined.detach() < 0) != (truth < 0)
    near = valid * (wrong | (torch.minimum(truth.abs(), refined.detach().abs()) < 2.5))
    error = (refined - truth).abs()

    def surface_mean(values: Tensor) -> Tensor:
        return (values * near).sum((1, 2, 3)) / (near.sum((1, 2, 3)) + 1)

    # Without this weight, poor guides would drown out the good ones that most days bring.
    weight = (0.05 / (1.02 - dice(guide))).sqrt()
    fit = weight * (10 * (1 - dice(refined)) + surface_mean(error))
    return (fit + 0.1 * surface_mean(error.detach() / doubt + doubt.log())).mean()


def _fit(
    network: UNet,
    loss: Callable[[int, np.random.Generator], Tensor],
    rate: float,
    steps: int,
    checkpoint: Path,
) -> None:
    optimiser = torch.optim.AdamW(network.parameters(), betas=(0.9, 0.99), weight_decay=0.03, fused=True)
    fit(network, optimiser, one_cycle(rate, steps), loss, steps, checkpoint, max_gradient=2.0)


def train_surface(
    refiner: TwoStageRefiner, examples: Examples, rate: float, steps: int, checkpoint: Path
) -> None:
    device = refiner.surface.head.weight.device
    # Other patients' plans are the anatomy stage's work. This stage need only learn to doubt them.
    chances = np.array([0.25 if name.startswith("between/") else 1 for name, _ in examples])

    def loss(_: int, rng: np.random.Generator) -> Tensor:
        chosen = rng.choice(len(examples), _SURFACE_BATCH, p=chances / chances.sum())
        batch = torch.stack([_surface_cube(examples[i][1], rng) for i in chosen]).to(device)
        guide, valid = (batch[:, SURFACE_INPUTS.index(name)] for name in ("guide", "valid"))
        shift, doubt = refiner.surface(batch[:, :-1])
        return _loss(GUIDE_UNIT_MM * guide, valid, batch[:, -1], shift, doubt, edge_mm=0.5)

    _fit(refiner.surface, loss, rate, steps, checkpoint)


def start_anatomy_from_surface(refiner: TwoStageRefiner) -> None:
    """Copy the layers that the stages have in common. The head stays at zero."""
    own = refiner.anatomy.state_dict()
    for key, value in refiner.surface.state_dict().items():
        if value.shape == own[key].shape and not key.startswith("head"):
            own[key].copy_(value)


def train_anatomy(
    refiner: TwoStageRefiner, examples: Examples, rate: float, steps: int, checkpoint: Path
) -> None:
    device = refiner.anatomy.head.weight.device
    kinds = torch.tensor([refiner.organs.index(without_side(name)) for name, _ in examples])

    def loss(_: int, rng: np.random.Generator) -> Tensor:
        chosen = rng.integers(len(examples), size=_ANATOMY_BATCH)
        batch = torch.stack([_anatomy_cube(examples[i][0], examples[i][1].to(device), rng) for i in chosen])
        guide, valid = (
            GUIDE_UNIT_MM * batch[:, _MOVED_BY_SURFACE_STAGE],
            batch[:, ANATOMY_INPUTS.index("valid")],
        )
        shift, doubt = refiner.anatomy(batch[:, :-1], kinds[chosen].to(device))
        return _loss(guide, valid, batch[:, -1], shift, doubt, edge_mm=0.8)

    _fit(refiner.anatomy, loss, rate, steps, checkpoint)
