"""The two experiments of Ma et al., with their network, on OpenKBP patients and our simulated CBCTs.

`table` compares the network alone, each registration, and each with guidance. `patients` trains on
5, 10, 15 and 22 patients, with and without guidance. They share the work folder, and go on from it.
"""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import astuple, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from couchside.bundle import load_models
from couchside.contours.carry import carry
from couchside.contours.propagate import Contour, cut_to_view
from couchside.evaluation.metrics import compare
from couchside.logs import configure_logging
from couchside.refinement.correction import Refiner
from couchside.refinement.published import WIDTH, PublishedUNet, margin_mm, slab
from couchside.tensors import Image, choose_device
from couchside.training import published
from couchside.training.datasets import Case, digest, simulated_days, split
from couchside.training.openkbp import ORGANS, structure_names
from couchside.training.samples import Sample
from couchside.training.workshop import Workshop

SCORED = ORGANS[:5]
Method = Callable[[Sample], dict[str, Contour | None]]


def same_patient_cases(folder: Path, group: str | None, count: int) -> list[Case]:
    """Return one simulated day for each of the group's first patients who have every organ."""
    dataset = simulated_days(folder, days=2, held_out=False)
    if dataset is None:
        raise SystemExit(f"{folder} holds no OpenKBP patients")
    patients = split(dataset.patients)[group] if group else dataset.patients
    cases = dataset.cases_of(patients)[len(patients) :]
    return [
        c
        for c in cases
        if structure_names(next(folder.glob(f"{c.patient}.npz"), folder / c.patient)) >= set(SCORED)
    ][:count]


def by_network(
    network: PublishedUNet, guidance: str | None, coarsen: int, sample: Sample
) -> dict[str, Contour | None]:
    logits = published.unet_logits(network, published.unet_example(SCORED, coarsen, sample), guidance)
    view, grid = sample.today.scan.field_of_view, slab(sample.today.scan, coarsen)
    planes = view.grid.with_spacing([1.25, 1.25, view.grid.spacing_mm[2]])
    return {
        organ: cut_to_view(Image(margin_mm(logits, channel), grid).resize(planes), view)
        for channel, organ in enumerate(SCORED, 1)
    }


def by_pipeline(rigid: bool, refiner: Refiner | None, sample: Sample) -> dict[str, Contour | None]:
    registration = sample.registration.rigid if rigid else sample.registration
    return {name: one.contour for name, one in carry(sample.plan, registration, refiner, {}).items()}


@torch.inference_mode()
def score(method: Method, samples: Sequence[Sample]) -> str:
    """Return the mean Dice, HD95 and ASD within the network's slab."""
    rows = []
    for sample in samples:
        view, found = sample.today.scan.field_of_view, method(sample)
        heights = view.grid.to_lps(np.c_[np.zeros((view.grid.shape[0], 2)), np.arange(view.grid.shape[0])])[
            :, 2
        ]
        view = replace(
            view, radii_mm=np.where(heights >= slab(sample.today.scan).bounds[0][2], view.radii_mm, -20)
        )
        for organ in set(SCORED) & sample.today.shapes.keys():
            if truth := cut_to_view(sample.today.shapes[organ].distance, view):
                contour = found.get(organ)
                rows.append(
                    astuple(compare(contour and cut_to_view(contour.whole.distance, view), truth, view))[:3]
                )
    return "{:.3f} {:7.2f} {:6.2f}".format(*np.nanmean(rows, axis=0))


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("experiment", choices=["table", "patients"])
    arguments.add_argument("training", type=Path, help="OpenKBP's training patients")
    arguments.add_argument("test", type=Path, help="OpenKBP's validation patients")
    arguments.add_argument("--work", type=Path, required=True)
    arguments.add_argument("--width", type=int, default=WIDTH)
    arguments.add_argument("--coarsen", type=int, default=1)
    arguments.add_argument("--epochs", type=int, default=published.EPOCHS)
    given = arguments.parse_args()
    configure_logging()
    shop = Workshop(given.work, choose_device())
    stage, make = (
        f"published U-Net-{digest(SCORED, given.coarsen)}",
        partial(published.unet_example, SCORED, given.coarsen),
    )
    training, validation = (
        list(filter(None, shop.examples(stage, same_patient_cases(given.training, group, count), make)))
        for group, count in (("refiner", 22), ("predictor", 7))
    )
    samples = list(filter(None, shop.each("test", same_patient_cases(given.test, None, 8), shop.sample)))

    def trained(guidance: str | None, patients: int) -> Method:
        torch.manual_seed(0)
        network = PublishedUNet(len(SCORED), given.width).to(shop.device)
        checkpoint = shop.file(
            f"{guidance or 'no'} guidance, {patients} patients-{digest(stage, given.width, given.epochs)}"
        )
        published.train_unet(network, guidance, training[:patients], validation, given.epochs, checkpoint)
        return partial(by_network, network, guidance, given.coarsen)

    if given.experiment == "table":
        ours = load_models(shop.device).refiner
        methods = {
            "Network alone": trained(None, 22),
            "Rigid": partial(by_pipeline, True, None),
            "Deformable": partial(by_pipeline, False, None),
            "Rig-RgDL": trained("rigid", 22),
            "Def-RgDL": trained("deformable", 22),
            "Rig-RgDL, our refiner": partial(by_pipeline, True, ours),
            "Def-RgDL, our refiner": partial(by_pipeline, False, ours),
        }
    else:
        kinds = {"Def-RgDL": "deformable", "Network alone": None}
        methods = {
            f"{name}, {count} patients": trained(kinds[name], count)
            for name in kinds
            for count in (5, 10, 15, 22)
        }
    print(f"{'':28} Dice HD95 mm ASD mm")
    for name, method in methods.items():
        print(f"{name:27} {score(method, samples)}")


if __name__ == "__main__":
    main()
