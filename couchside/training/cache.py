"""Make training examples in parallel, one file per simulated pair, and resume after a kill."""

import logging
import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from couchside.errors import RegistrationError
from couchside.simulation.patient import Patient
from couchside.simulation.shapes import random_shapes
from couchside.training.openkbp import HELD_OUT_ORGAN, TARGETS, load_patient
from couchside.training.pairs import Pair, simulate_pair

log = logging.getLogger(__name__)
Maker = Callable[[Pair, np.random.Generator], dict[str, Tensor]]
_BETWEEN_PATIENTS = 0.25


def save_atomically(tensors: dict[str, Tensor], path: Path) -> None:
    temporary = path.with_suffix(".part")
    save_file({key: value.contiguous() for key, value in tensors.items()}, temporary)
    temporary.replace(path)


def fill(
    make: Maker, patients: Sequence[Path], folder: Path, pairs: int, jobs: int, shapes: bool
) -> list[Path]:
    """Return the files of `pairs` simulated pairs, making those that the folder lacks.

    With `shapes`, plans also hold a few structures that follow no anatomy.
    """
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{seed}.safetensors" for seed in range(pairs)]
    missing = [path for path in paths if not path.exists()]
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        for done, _ in enumerate(pool.map(partial(_make_one, make, patients, shapes), missing), 1):
            if done % 10 == 0:
                log.info("%s: %d of %d pairs simulated", folder.name, done, len(missing))
    return paths


@torch.inference_mode()
def _make_one(make: Maker, patients: Sequence[Path], shapes: bool, path: Path) -> None:
    seed = int(path.stem)
    rng = np.random.default_rng([seed, *path.parent.name.encode()])
    # Targets teach shapes beyond the organs, but they are large: a few will do.
    leave_out = (HELD_OUT_ORGAN, *(name for name in TARGETS if rng.random() < 0.8))
    planned = today = load_patient(patients[seed % len(patients)], leave_out)
    if rng.random() < _BETWEEN_PATIENTS:
        other = patients[(seed + int(rng.integers(1, len(patients)))) % len(patients)]
        today = load_patient(other, (HELD_OUT_ORGAN, *TARGETS))  # two patients' targets are unrelated
    elif shapes:
        planned = today = Patient(planned.hu, planned.organs | random_shapes(planned, rng, 3))
    try:
        examples = make(simulate_pair(planned, today, rng), rng)
    except RegistrationError:  # the service would make no contours either
        examples = {}
    save_atomically(examples, path)
