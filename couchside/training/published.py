"""Train the two published networks, each with its paper's loss and schedule."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from couchside.contours.distance import FAR_MM
from couchside.contours.propagate import propagate
from couchside.evaluation.metrics import true_dice
from couchside.quality.published import slices_through
from couchside.refinement.published import PublishedUNet, network_input, slab
from couchside.rulebook import without_side
from couchside.training.loop import fit
from couchside.training.samples import Sample, save_atomically

EPOCHS = 100
Example = dict[str, Tensor]
_OUT_OF_VIEW = 255
_SLICE_BATCH = 32


def unet_example(organs: Sequence[str], coarsen: int, sample: Sample) -> Example:
    """Return the CBCT, each guidance's masks, the labels, and which organs the patient has."""
    names = {sample.plan.rules[name].organ: name for name in sample.today.shapes}
    if not sample.same_patient or not names.keys() & set(organs):
        return {}
    grid = slab(sample.today.scan, coarsen)
    shapes = [sample.plan.shapes[names[organ]] if organ in names else None for organ in organs]
    rigid, deformable = (
        network_input(shapes, each, grid) for each in (sample.registration.rigid, sample.registration)
    )
    labels = torch.zeros(grid.shape, dtype=torch.uint8, device=rigid.device)
    for number, organ in enumerate(organs, 1):
        if organ in names:
            truth = sample.today.shapes[names[organ]].distance.on(grid, outside=FAR_MM)
            labels[truth.data < 0] = number
    labels[sample.today.scan.field_of_view.depth_mm(truth.points()) <= 0] = _OUT_OF_VIEW
    present = torch.tensor([bool((labels == number).any()) for number in range(1, 1 + len(organs))])
    masks = {"rigid": rigid[1:].bool(), "deformable": deformable[1:].bool()}
    return {"cbct": rigid[:1].half(), **masks, "labels": labels, "present": present} if present.any() else {}


def unet_logits(network: PublishedUNet, example: Example, guidance: str | None) -> Tensor:
    """With no guidance the masks are empty. An organ that the patient lacks cannot win."""
    device = network.head.weight.device
    masks = example[guidance] if guidance else torch.zeros_like(example["rigid"])
    logits = network(torch.cat([example["cbct"], masks]).to(device).float()[None])[0]
    absent = F.pad(~example["present"], (1, 0)).to(device)
    return logits.masked_fill(absent[:, None, None, None], -torch.inf)


def soft_dice_loss(logits: Tensor, example: Example) -> Tensor:
    """Return one less the mean soft Dice, over the organs that the patient has and the voxels in view."""
    labels, present = (
        example["labels"].to(logits.device).flatten().long(),
        example["present"].to(logits.device),
    )
    seen = labels != _OUT_OF_VIEW
    shares, labels = logits.flatten(1).T.softmax(1) * seen[:, None], labels * seen
    shared = shares.new_zeros(len(logits)).index_add(0, labels, shares.gather(1, labels[:, None])[:, 0])
    sizes = shares.square().sum(0) + torch.bincount(labels, minlength=len(logits))
    return 1 - (2 * shared[1:][present] / sizes[1:][present]).mean()


def published_rate(epoch: int, epochs: int = EPOCHS) -> float:
    """Return 1e-3, divided by 10 after half and after four fifths of the epochs, which count from 1."""
    return 1e-3 / 10 ** ((epoch > 0.5 * epochs) + (epoch > 0.8 * epochs))


def train_unet(
    network: PublishedUNet,
    guidance: str | None,
    training: Sequence[Example],
    validation: Sequence[Example],
    epochs: int,
    checkpoint: Path,
) -> None:
    """Train on one scan at a time, and end with the epoch that did best on the validation patients."""
    best = checkpoint.with_stem(f"{checkpoint.stem}-best")

    def loss(step: int, _: np.random.Generator) -> Tensor:
        epoch, place = divmod(step - 1, len(training))
        example = training[np.random.default_rng(epoch).permutation(len(training))[place]]
        return soft_dice_loss(unet_logits(network, example, guidance), example)

    @torch.no_grad()
    def validate(step: int) -> None:
        if step % len(training) == 0:
            network.eval()
            found = torch.stack(
                [soft_dice_loss(unet_logits(network, e, guidance), e) for e in validation]
            ).mean()
            if not best.exists() or float(found) < float(load_file(best)["loss"]):
                save_atomically({**network.state_dict(), "loss": found}, best)

    def rate(step: int) -> float:
        return published_rate((step - 1) // len(training) + 1, epochs)

    optimiser = torch.optim.Adam(network.parameters(), fused=True)
    fit(network, optimiser, rate, loss, epochs * len(training), checkpoint, validate)
    network.load_state_dict({key: value for key, value in load_file(best).items() if key != "loss"})


def slice_examples(side: int, sample: Sample) -> Example:
    """Return each organ's slices, and the Dice of its propagated contour."""
    examples, registration = {}, sample.registration
    for name, truth in sample.today.shapes.items():
        organ, view = sample.plan.rules[name].organ, registration.cbct.field_of_view
        if organ and (contour := propagate(sample.plan.shapes[name], registration.transform, view)):
            examples[f"slices/{organ}"] = slices_through(contour, organ, registration, side).half()
            examples[f"dice/{organ}"] = torch.tensor(true_dice(contour, truth, view))
    return examples


def slices_by_organ(examples: Sequence[Example]) -> dict[str, list[tuple[Tensor, Tensor]]]:
    found: dict[str, list[tuple[Tensor, Tensor]]] = {}
    for example in examples:
        for organ in (key.removeprefix("dice/") for key in example if key.startswith("dice/")):
            found.setdefault(without_side(organ), []).extend(
                (one, example[f"dice/{organ}"]) for one in example[f"slices/{organ}"]
            )
    return found


def train_slice_network(
    network: nn.Module, slices: Sequence[tuple[Tensor, Tensor]], steps: int, checkpoint: Path
) -> None:
    """Mean squared error, by stochastic gradient descent at 0.01."""
    device = next(network.parameters()).device

    def loss(_: int, rng: np.random.Generator) -> Tensor:
        batch = [slices[i] for i in rng.integers(len(slices), size=_SLICE_BATCH)]
        images, dice = (torch.stack(column).to(device).float() for column in zip(*batch, strict=True))
        return F.mse_loss(network(images.contiguous(memory_format=torch.channels_last))[:, 0], dice)

    fit(network, torch.optim.SGD(network.parameters()), lambda _: 0.01, loss, steps, checkpoint)
