"""Train the Dice predictor on contours from perfect to failed, and calibrate its lower bound."""

import logging
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from couchside.contours.distance import FAR_MM, Shape
from couchside.contours.propagate import Contour, seen_share
from couchside.geometry import Grid
from couchside.pipeline import make_contours
from couchside.quality.evidence import POINTS, Witness
from couchside.quality.network import Predictor, loss_level
from couchside.refinement.network import Refiner
from couchside.registration.align import Registration, assess, register
from couchside.registration.comparison import Comparison
from couchside.registration.images import prepare_scan
from couchside.registration.transform import Transform
from couchside.report import Options
from couchside.simulation.motion import smooth_noise
from couchside.tensors import Image
from couchside.training.openkbp import TARGETS
from couchside.training.pairs import Pair

log = logging.getLogger(__name__)
COVERAGE = 0.9
_BATCH = 64
_POINTS_PER_STEP = 96


@cache
def _load_refiner(checkpoint: Path) -> Refiner:
    network, state = Refiner(), load_file(checkpoint)
    del state["step"]
    network.load_state_dict(state)
    return network.eval()


def true_dice(contour: Contour, truth: Shape, motion: Transform, registration: Registration) -> float:
    """Return the Dice within the field of view. The truth may lie anywhere, so it gets its own grid."""
    view = registration.cbct.field_of_view
    box = motion.reach(truth.distance.grid, view.grid, margin_mm=1)
    if box is None:
        return 0.0
    pixel = contour.shown.pixel_mm
    grid: Grid = view.grid.crop(box).with_spacing([pixel, pixel, view.grid.spacing_mm[2]])
    actual = Image(motion.pull(truth.distance, grid), grid)
    points = actual.points()
    inside = (actual.data < 0) & (view.depth_on(grid, actual.device) > 0)
    shared = (inside & (contour.shown.distance.sample(points, outside=FAR_MM) < 0)).sum()
    return float(2 * shared / (inside.sum() + (contour.shown.distance.data < 0).sum()).clamp_min(1))


def _registrations(
    pair: Pair, rng: np.random.Generator, served_only: bool
) -> Iterator[tuple[Registration, bool]]:
    """Yield the default registration and some worse ones, each with whether to refine."""
    cpu = torch.device("cpu")
    cbct, plan = prepare_scan(pair.cbct, cpu, "CBCT"), prepare_scan(pair.plan, cpu, "planning CT")
    default = register(cbct, plan, Options())
    matrix, field = default.transform.matrix, default.transform.field
    yield default, True
    if served_only:
        return
    if (draw := rng.random()) < 0.3:
        yield default, False
    elif draw < 0.6 or field is None:
        yield assess(cbct, plan, Transform(matrix)), rng.random() < 0.6
    else:  # a registration that went astray in places
        astray = rng.uniform(0.5, 4) * smooth_noise(rng, field.grid, rng.uniform(40, 90), 3)
        spoiled = Transform(matrix, Image(field.data + astray, field.grid))
        yield assess(cbct, plan, spoiled, default.report.rigid_similarity), rng.random() < 0.5


def make_examples(
    checkpoint: Path, served_only: bool, pair: Pair, rng: np.random.Generator
) -> dict[str, Tensor]:
    """Return each contour's evidence and truth. `served_only` keeps to what default settings send."""
    shapes = pair.plan_shapes()
    organs = [name for name in shapes if name not in TARGETS and not name.startswith("Shape")]
    rows = []
    for registration, refine in _registrations(pair, rng, served_only):
        scans = Comparison.of(registration.cbct.finest, registration.plan, registration.transform)
        witness = Witness(registration, scans)
        contours = make_contours(
            _load_refiner(checkpoint), shapes, organs if refine else [], registration, scans, {}
        )
        for name, contour in contours.items():
            seen = seen_share(shapes[name], registration.transform, registration.cbct.field_of_view)
            if evidence := witness.observe(contour, seen, shapes[name].volume_cc):
                truth = pair.today.organs[name]
                errors = truth.distance.sample(pair.motion(evidence.surface.points), outside=FAR_MM).abs()
                dice = true_dice(contour, truth, pair.motion, registration)
                rows.append(
                    (
                        evidence.local,
                        evidence.whole,
                        errors,
                        torch.tensor(dice),
                        torch.tensor(pair.same_patient),
                    )
                )
    keys = ("local", "whole", "errors", "dice", "same_patient")
    return {key: torch.stack(column) for key, column in zip(keys, zip(*rows, strict=True), strict=False)}


def load_examples(files: Sequence[Path]) -> dict[str, Tensor]:
    parts = [part for part in map(load_file, files) if part]
    return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}


def _pinball(error: Tensor, quantile: float) -> Tensor:
    return torch.maximum(quantile * error, (quantile - 1) * error).mean()


def train_predictor(examples: dict[str, Tensor], steps: int) -> Predictor:
    torch.manual_seed(0)
    network = Predictor()
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, total_steps=steps)
    for step in range(1, steps + 1):
        rows, points = (
            torch.randint(len(examples["dice"]), (_BATCH,)),
            torch.randperm(POINTS)[:_POINTS_PER_STEP],
        )
        errors, median, pessimistic = network(
            examples["local"][rows[:, None], points], examples["whole"][rows]
        )
        level = loss_level(examples["dice"][rows])
        # Each point's own error is a far richer lesson than one Dice per contour.
        local = (examples["errors"][rows[:, None], points] / errors + errors.log()).mean()
        loss = local + F.smooth_l1_loss(median, level, beta=0.1) + _pinball(level - pessimistic, COVERAGE)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        if step % 1000 == 0:
            log.info("predictor: step %d of %d", step, steps)
    return network.eval()


@torch.no_grad()
def calibrate(network: Predictor, examples: dict[str, Tensor]) -> dict[str, dict[str, float]]:
    """Set the conformal margin from patients that no network has seen, and return figures on them."""
    _, _, pessimistic = network(examples["local"], examples["whole"])
    shortfall = (loss_level(examples["dice"]) - pessimistic).sort().values
    network.margin.fill_(shortfall[min(int(np.ceil((len(shortfall) + 1) * COVERAGE)), len(shortfall)) - 1])
    dice, bound = network.predict(examples["local"], examples["whole"])
    groups = {"same_patient": examples["same_patient"], "between_patients": ~examples["same_patient"]}
    return {
        name: {
            "contours": int(rows.sum()),
            "mean_dice": round(float(examples["dice"][rows].mean()), 4),
            "mean_absolute_error": round(float((dice - examples["dice"])[rows].abs().mean()), 4),
            "coverage": round(float((examples["dice"] >= bound)[rows].float().mean()), 4),
        }
        for name, rows in groups.items()
        if rows.any()
    }
