"""Train or calibrate a model bundle on a data set."""

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

from couchside.bundle import Models
from couchside.errors import InputError
from couchside.quality import published as published_quality
from couchside.quality.network import Predictor
from couchside.refinement import published as published_refinement
from couchside.refinement.correction import Refiner
from couchside.refinement.published import GUIDANCES, PublishedRefiner
from couchside.refinement.refine import TwoStageRefiner
from couchside.rulebook import without_side
from couchside.training import predictor, published, refiner
from couchside.training.datasets import Case, Dataset, digest, split
from couchside.training.workshop import Workshop

MIN_CALIBRATION_PATIENTS = 5
MIN_CALIBRATION_CONTOURS = 30
_MIN_EXAMPLES = 5  # of an organ, for a network to learn it by name
_RATE, _FINE_TUNING = 3e-3, 0.2
Network = TypeVar("Network", bound=nn.Module)
Groups = dict[str, list[Case]]


@dataclass(frozen=True)
class Recipe:
    network: Literal["ours", "published"] = "ours"
    steps: int | None = None
    """Of each stage of our refiner. The other networks that count in steps take a share of them."""
    organs: Sequence[str] = published_refinement.ORGANS
    width: int = published_refinement.WIDTH
    coarsen: int = 1
    epochs: int = published.EPOCHS
    baseline_side: int | None = None
    """If given, the published Dice predictor is trained too, on slices of this size."""


def train(dataset: Dataset, recipe: Recipe, base: Models | None, shop: Workshop) -> Models:
    """Return new models: from scratch, or fine-tuned from `base`."""
    earlier = base.facts["patients"] if base else {}
    patients = split(dataset.patients, earlier)
    groups = {group: dataset.cases_of(names) for group, names in patients.items()}
    steps = recipe.steps or (2000 if base else 12000)
    key = digest([[case.key for case in cases] for cases in groups.values()], recipe, base and base.name)
    if recipe.network == "published":
        refining: Refiner = _published_refiner(groups, recipe, shop, key)
    else:
        refining = _our_refiner(groups["refiner"], base, steps, shop, key)
    predicting = _predictor(groups["predictor"], refining, base, max(steps // 6, 1), shop, key)
    baseline = (
        _baseline(groups["predictor"], recipe.baseline_side, max(steps // 30, 1), shop, key)
        if recipe.baseline_side
        else None
    )
    facts = {
        "history": [
            *(base.facts["history"] if base else []),
            f"{'Fine-tuned' if base else 'Trained'} on {dataset.description}",
        ],
        "patients": {group: sorted({*names, *earlier.get(group, [])}) for group, names in patients.items()},
    }
    models = Models(refining, predicting, shop.device, facts, baseline, key)
    return _calibrated(models, groups["calibration"], dataset, shop)


def calibrate(dataset: Dataset, models: Models, shop: Workshop) -> Models:
    """Return the models with their scores calibrated on those patients whom they were not trained on."""
    fresh = [name for name in dataset.patients if name not in trained_on(models)]
    if len(fresh) < MIN_CALIBRATION_PATIENTS:
        raise InputError(
            f"calibration needs at least {MIN_CALIBRATION_PATIENTS} patients "
            f"whom the models were not trained on, and there are {len(fresh)}"
        )
    facts = {
        "history": [
            *models.facts["history"],
            f"Calibrated on {len(fresh)} patients out of {dataset.description}",
        ],
        "patients": models.facts["patients"] | {"calibration": fresh},
    }
    result = _calibrated(replace(models, facts=facts), dataset.cases_of(fresh), dataset, shop)
    if not (result.commissioned or dataset.simulated):
        raise InputError(
            f"calibration needs at least {MIN_CALIBRATION_CONTOURS} corrected contours in view, "
            f"from {MIN_CALIBRATION_PATIENTS} patients"
        )
    return result


def trained_on(models: Models) -> set[str]:
    return {*models.facts["patients"]["refiner"], *models.facts["patients"]["predictor"]}


def _calibrated(models: Models, cases: list[Case], dataset: Dataset, shop: Workshop) -> Models:
    parts = shop.examples(
        f"bound-{models.name}", cases, partial(predictor.make_examples, models.refiner, True)
    )
    examples, network = predictor.Examples.join(parts, shop.device), copy.deepcopy(models.predictor)
    patients = {case.patient for case, part in zip(cases, parts, strict=True) if part}
    enough = len(patients) >= MIN_CALIBRATION_PATIENTS and len(examples.dice) >= MIN_CALIBRATION_CONTOURS
    facts = {
        "calibration": predictor.calibrate(network, examples),
        "commissioned": enough and not dataset.simulated,
    }
    return replace(models, predictor=network, facts=models.facts | facts)


def _new(kind: type[Network], shop: Workshop, *arguments: Any) -> Network:
    torch.manual_seed(0)
    return kind(*arguments).to(shop.device).eval()


def _inherit(network: nn.Module, parent: nn.Module) -> None:
    """Copy a parent's weights. A table by organ may have gained rows, which stay as they are."""
    for key, value in parent.state_dict().items():
        own: Tensor = network.state_dict()[key]
        (own[: len(value)] if value.ndim else own).copy_(value)


def _known_organs(before: Sequence[str], seen: Sequence[str]) -> list[str]:
    counts = Counter(without_side(organ) for organ in seen if organ)
    return [
        *before,
        *sorted(organ for organ in counts if counts[organ] >= _MIN_EXAMPLES and organ not in before),
    ]


def _our_refiner(
    cases: list[Case], base: Models | None, steps: int, shop: Workshop, key: str
) -> TwoStageRefiner:
    parent = base.refiner if base else _new(TwoStageRefiner, shop, [])
    if not isinstance(parent, TwoStageRefiner):
        raise InputError("a published refiner cannot be fine-tuned into ours")
    first, rate = copy.deepcopy(parent), _RATE * (_FINE_TUNING if base else 1)
    examples = [
        pair
        for part in shop.examples("surface stage-1", cases, refiner.surface_examples)
        for pair in part.items()
    ]
    if not examples:
        raise InputError("no case gave a propagated contour that overlaps its true one")
    met = _known_organs(parent.met, [name.split("/", 2)[2] for name, _ in examples])
    refiner.train_surface(first, examples, rate, steps, shop.file(f"surface stage-{key}"))

    parts = shop.examples(f"anatomy stage-{key}", cases, partial(refiner.anatomy_examples, first))
    organs = _known_organs(parent.organs, [organ for part in parts for organ in part])
    network = _new(TwoStageRefiner, shop, organs, met)
    _inherit(network, first)
    if not parent.organs:
        refiner.start_anatomy_from_surface(network)
    if examples := [pair for part in parts for pair in part.items() if without_side(pair[0]) in organs]:
        refiner.train_anatomy(network, examples, rate, steps, shop.file(f"anatomy stage-{key}"))
    return network


def _published_refiner(groups: Groups, recipe: Recipe, shop: Workshop, key: str) -> PublishedRefiner:
    network = _new(PublishedRefiner, shop, recipe.organs, recipe.width, recipe.coarsen)
    stage, make = (
        f"published U-Net-{digest(recipe.organs, recipe.coarsen)}",
        partial(published.unet_example, recipe.organs, recipe.coarsen),
    )
    training, validation = (
        list(filter(None, shop.examples(stage, groups[group], make))) for group in ("refiner", "predictor")
    )
    if not (training and validation):
        raise InputError(f"too few cases have any of these organs: {', '.join(recipe.organs)}")
    network.trained.copy_(torch.stack([example["present"] for example in training]).any(0))
    for guidance in GUIDANCES:
        checkpoint = shop.file(f"{guidance} U-Net-{key}")
        published.train_unet(
            network.unet(guidance), guidance, training, validation, recipe.epochs, checkpoint
        )
    return network


def _predictor(
    cases: list[Case], refining: Refiner, base: Models | None, steps: int, shop: Workshop, key: str
) -> Predictor:
    parts = shop.examples(f"predictor-{key}", cases, partial(predictor.make_examples, refining, False))
    examples = predictor.Examples.join(parts, shop.device)
    network = _new(Predictor, shop, _known_organs(base.predictor.organs if base else [], examples.organs))
    if base:
        _inherit(network, base.predictor)
    predictor.train_predictor(
        network, examples, _RATE * (_FINE_TUNING if base else 1), steps, shop.file(f"predictor-{key}")
    )
    return network


def _baseline(
    cases: list[Case], side: int, steps: int, shop: Workshop, key: str
) -> published_quality.PublishedPredictor:
    """It learns from the same cases as our predictor."""
    slices = published.slices_by_organ(
        shop.examples(f"baseline-{side}", cases, partial(published.slice_examples, side))
    )
    network = _new(published_quality.PublishedPredictor, shop, sorted(slices), side)
    for number, (organ, one) in enumerate(zip(network.organs, network.networks, strict=True), 1):
        published.train_slice_network(one, slices[organ], steps, shop.file(f"baseline {number}-{key}"))
    return network
