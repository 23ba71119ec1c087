"""Train the Dice predictor on contours from perfect to failed, and calibrate its lower bound."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from couchside.contours.carry import carry
from couchside.contours.distance import FAR_MM
from couchside.errors import InputError
from couchside.evaluation.metrics import true_dice
from couchside.quality.evidence import POINTS, gather_evidence
from couchside.quality.familiarity import unfamiliarity
from couchside.quality.network import Predictor, loss_level
from couchside.refinement.correction import Refiner
from couchside.registration.align import Registration, assess
from couchside.registration.transform import Transform
from couchside.simulation.motion import smooth_noise
from couchside.tensors import Image
from couchside.training.loop import fit, one_cycle
from couchside.training.samples import Sample

COVERAGE = 0.9
_BATCH = 64
_POINTS_PER_STEP = 64
_NAMELESS = 0.3  # of organs are shown as unknown structures, so that those are scored well too


@dataclass(frozen=True, eq=False)
class Examples:
    """A row for each contour."""

    organs: list[str]
    local: Tensor
    whole: Tensor
    errors: Tensor
    dice: Tensor
    same_patient: Tensor

    @classmethod
    def join(cls, parts: Sequence[dict[str, Tensor]], device: torch.device) -> "Examples":
        rows = [
            (part, key.removeprefix("dice/")) for part in parts for key in part if key.startswith("dice/")
        ]
        if not rows:
            raise InputError("no case gave a contour that can be compared with a true one")
        columns = ("local", "whole", "errors", "dice", "same_patient")
        stacks = (
            torch.stack([part[f"{column}/{row}"] for part, row in rows]).to(device) for column in columns
        )
        return cls([row.split("/", 1)[1] for _, row in rows], *stacks)

    def kinds(self, network: Predictor) -> Tensor:
        return torch.tensor([network.kind_of(organ) for organ in self.organs], device=self.dice.device)


def _registrations(sample: Sample) -> Iterator[tuple[Registration, bool]]:
    """Yield the default registration and a worse one, each with whether to refine."""
    default, rng = (
        sample.registration,
        np.random.default_rng(list(sample.registration.transform.matrix.tobytes())),
    )
    matrix, field = default.transform.matrix, default.transform.field
    yield default, True
    if (draw := rng.random()) < 0.3:
        yield default, False
    elif draw < 0.65 or field is None:
        yield default.rigid, rng.random() < 0.6
    else:  # a registration that went astray in places
        astray = rng.uniform(0.5, 4) * smooth_noise(rng, field.grid, rng.uniform(40, 90), 3).to(field.device)
        spoiled = Transform(matrix, Image(field.data + astray, field.grid))
        yield assess(default.cbct, default.plan, spoiled, default.report.rigid_similarity), rng.random() < 0.6


def make_examples(refiner: Refiner, served_only: bool, sample: Sample) -> dict[str, Tensor]:
    """Return each contour's evidence and truth. `served_only` keeps to what default settings send."""
    examples: dict[str, Tensor] = {}
    plan, view = sample.scored_plan, sample.today.scan.field_of_view
    for registration, refine in [(sample.registration, True)] if served_only else _registrations(sample):
        carried = carry(
            plan,
            registration,
            refiner if refine and not unfamiliarity(registration, sample.plan) else None,
            {},
        )
        for name, evidence in gather_evidence(plan, carried).items():
            if (truth := sample.today.shapes.get(name)) and (contour := carried[name].contour):
                columns = {
                    "local": evidence.local,
                    "whole": evidence.whole,
                    "errors": truth.distance.sample(evidence.surface.points, outside=FAR_MM).abs(),
                    "dice": torch.tensor(true_dice(contour, truth, view)),
                    "same_patient": torch.tensor(sample.same_patient),
                }
                row = f"{len(examples)}/{evidence.organ or ''}"
                examples |= {f"{column}/{row}": values for column, values in columns.items()}
    return examples


def _pinball(error: Tensor, quantile: float) -> Tensor:
    return torch.maximum(quantile * error, (quantile - 1) * error).mean()


def train_predictor(
    network: Predictor, examples: Examples, rate: float, steps: int, checkpoint: Path
) -> None:
    kinds, levels = examples.kinds(network), loss_level(examples.dice)

    def loss(*_: object) -> Tensor:
        rows = torch.randint(len(kinds), (_BATCH,), device=kinds.device)
        points = rows[:, None], torch.randperm(POINTS, device=kinds.device)[:_POINTS_PER_STEP]
        named = torch.rand(_BATCH, device=kinds.device) > _NAMELESS
        errors, median, pessimistic = network(
            examples.local[points], examples.whole[rows], kinds[rows] * named
        )
        # Each point's own error is a far richer lesson than one Dice per contour.
        local = (examples.errors[points] / errors + errors.log()).mean()
        return (
            local
            + F.smooth_l1_loss(median, levels[rows], beta=0.1)
            + _pinball(levels[rows] - pessimistic, COVERAGE)
        )

    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.1, fused=True)
    fit(network, optimiser, one_cycle(rate, steps), loss, steps, checkpoint)


@torch.no_grad()
def calibrate(network: Predictor, examples: Examples) -> dict[str, dict[str, float]]:
    """Centre the estimate and set the conformal margin, on patients that no network has seen.

    Returns figures on those patients.
    """
    inputs, levels = (examples.local, examples.whole, examples.kinds(network)), loss_level(examples.dice)
    _, median, pessimistic = network(*inputs)
    network.offset.fill_((levels - median).median())
    shortfall = (levels - pessimistic).sort().values
    network.margin.fill_(shortfall[min(int(np.ceil((len(shortfall) + 1) * COVERAGE)), len(shortfall)) - 1])
    dice, bound, _ = network.predict(*inputs)
    groups = {"same_patient": examples.same_patient, "between_patients": ~examples.same_patient}
    return {
        name: {
            "contours": int(rows.sum()),
            "mean_dice": round(float(examples.dice[rows].mean()), 3),
            "mean_absolute_error": round(float((dice - examples.dice)[rows].abs().mean()), 3),
            "coverage": round(float((examples.dice >= bound)[rows].float().mean()), 3),
        }
        for name, rows in groups.items()
        if rows.any()
    }
