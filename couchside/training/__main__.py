"""Rebuild a model bundle: `python -m couchside.training DATA --work DIR --out DIR`."""

import os
from functools import partial
from pathlib import Path

import click

from couchside.bundle import save_bundle
from couchside.logs import configure_logging
from couchside.tensors import choose_device
from couchside.training import predictor, refiner
from couchside.training.cache import Maker, fill
from couchside.training.openkbp import HELD_OUT_ORGAN, split

_FOLDER = click.Path(file_okay=False, path_type=Path)


@click.command()
@click.argument("data", type=_FOLDER)
@click.option(
    "--work", type=_FOLDER, required=True, help="For examples and checkpoints. A rerun goes on from them."
)
@click.option("--out", type=_FOLDER, required=True, help="For the bundle.")
@click.option("--pairs", default=3, show_default=True, help="Simulated days per patient.")
@click.option("--refiner-steps", default=16000, show_default=True)
@click.option("--predictor-steps", default=4000, show_default=True)
@click.option("--jobs", default=os.cpu_count(), help="Processes that simulate.  [default: one per core]")
def train(
    data: Path, work: Path, out: Path, pairs: int, refiner_steps: int, predictor_steps: int, jobs: int
) -> None:
    """Train and calibrate both networks on a folder of OpenKBP patients."""
    configure_logging()
    groups, checkpoint = split(data), work / "refiner.safetensors"
    makers: dict[str, Maker] = {
        "refiner": refiner.make_examples,
        "predictor": partial(predictor.make_examples, checkpoint, False),
        "calibration": partial(predictor.make_examples, checkpoint, True),
    }

    def examples(group: str) -> list[Path]:
        return fill(
            makers[group], groups[group], work / group, pairs * len(groups[group]), jobs, group != "refiner"
        )

    refining = refiner.train_refiner(examples("refiner"), checkpoint, refiner_steps, choose_device())
    predicting = predictor.train_predictor(predictor.load_examples(examples("predictor")), predictor_steps)
    facts = {
        "data": "OpenKBP planning CTs (Babier et al., Med. Phys. 48:5549, 2021) with simulated CBCTs",
        "held_out_organ": HELD_OUT_ORGAN,
        "training": {"pairs": pairs, "refiner_steps": refiner_steps, "predictor_steps": predictor_steps},
        "calibration": predictor.calibrate(predicting, predictor.load_examples(examples("calibration"))),
        "patients": {group: " ".join(sorted(path.stem for path in paths)) for group, paths in groups.items()},
    }
    save_bundle(out, {"refiner": refining, "predictor": predicting}, facts)


if __name__ == "__main__":
    train()
