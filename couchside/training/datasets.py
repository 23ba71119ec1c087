"""The cases in a data folder, and their split by patient."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from couchside.errors import InputError
from couchside.training.pairs import simulate_day
from couchside.training.samples import Sample

SHARES = {"refiner": 0.55, "predictor": 0.28, "calibration": 0.17}
MIN_PATIENTS = 10


def digest(*things: object) -> str:
    return hashlib.sha256(repr(things).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class Case:
    title: str
    patient: str
    key: str
    """Names its files in a work folder. It changes with anything that the sample is made from."""
    make: Callable[[], Sample]


@dataclass(frozen=True)
class Finding:
    """Something about a case that its owner should know before hours are spent on it."""

    case: str
    text: str
    fatal: bool


@dataclass
class Dataset:
    patients: list[str]
    """By names that a bundle may hold."""
    cases_of: Callable[[Sequence[str]], list[Case]]
    description: str
    simulated: bool
    findings: list[Finding] = field(default_factory=list)


def simulated_days(folder: Path, days: int, held_out: bool) -> Dataset | None:
    """Return the OpenKBP patients under a folder, if there are any, each scanned on this many days."""
    found = [*folder.glob("pt_*.npz"), *(path.parent for path in folder.glob("pt_*/ct.csv"))]
    paths = {path.stem: path for path in found}

    def cases_of(patients: Sequence[str]) -> list[Case]:
        group = [paths[name] for name in patients]
        made_from = digest([(path.stem, path.stat().st_size) for path in group], held_out)
        return [
            Case(
                f"{name}, day {day + 1}",
                name,
                f"{name}-{day}-{made_from}",
                partial(simulate_day, group, number, day, held_out),
            )
            for day in range(days)
            for number, name in enumerate(patients)
        ]

    description = (
        f"{len(paths)} planning CTs with clinical contours from OpenKBP "
        "(Babier et al., Med. Phys. 48:5549, 2021; MIT licence), "
        f"each with {days} simulated CBCTs, half of them paired with another patient's plan. "
        "The images are reported to come from TCIA, which has since restricted one of the source collections."
    )
    return Dataset(sorted(paths), cases_of, description, simulated=True) if paths else None


def split(
    patients: Sequence[str], earlier: Mapping[str, Sequence[str]] | None = None
) -> dict[str, list[str]]:
    """Deal patients into groups, in an order fixed by their names. One who had a group before keeps it."""
    if len(patients) < MIN_PATIENTS:
        raise InputError(f"training needs at least {MIN_PATIENTS} patients, and there are {len(patients)}")
    order = sorted(patients, key=lambda name: hashlib.sha256(name.encode()).digest())
    groups = {group: [name for name in order if name in (earlier or {}).get(group, ())] for group in SHARES}
    free = [name for name in order if not any(name in names for names in groups.values())]
    ends = np.rint(np.cumsum(list(SHARES.values())) * len(order)).astype(int)
    for names, size in zip(groups.values(), np.diff(ends, prepend=0), strict=True):
        while free and len(names) < size:
            names.append(free.pop(0))
    if empty := [group for group, names in groups.items() if not names]:
        raise InputError(
            f"no patient is left for the {empty[0]}: the base bundle used them all for other things"
        )
    return groups
