"""A registered pair of scans with its true contours: what every network trains and is measured on."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from couchside.geometry import Grid
from couchside.plan import Plan
from couchside.plan_file import dump_plan, load_plan
from couchside.registration.align import Registration, register
from couchside.registration.comparison import Comparison
from couchside.registration.transform import Transform
from couchside.report import Options, RegistrationReport
from couchside.tensors import Image

CPU = torch.device("cpu")


@dataclass(frozen=True, eq=False)
class Sample:
    plan: Plan
    today: Plan
    """The CBCT, and under the plan's names the true shapes on it."""
    registration: Registration
    """As default settings find it."""
    same_patient: bool

    @classmethod
    def of(cls, plan: Plan, today: Plan, same_patient: bool = True) -> "Sample":
        return cls(plan, today, register(today.scan, plan.scan, Options()), same_patient)

    @property
    def scored_plan(self) -> Plan:
        """The plan without the shapes that have no truth and that no margin is grown from."""
        wanted = self.today.shapes.keys() | {rule.parent for rule in self.plan.rules.values()}
        return replace(
            self.plan, shapes={name: shape for name, shape in self.plan.shapes.items() if name in wanted}
        )


def save_atomically(tensors: dict[str, Tensor], path: Path) -> None:
    temporary = path.with_suffix(".part")
    save_file({key: value.contiguous() for key, value in tensors.items()}, temporary)
    temporary.replace(path)


def save_sample(sample: Sample | None, path: Path) -> None:
    """None records a pair that could not be registered, so that it is not tried again."""
    if sample is None:
        return save_atomically({}, path)
    transform = sample.registration.transform
    facts = {"report": asdict(sample.registration.report), "same_patient": sample.same_patient}
    parts = {
        "plan": dump_plan(sample.plan),
        "today": dump_plan(sample.today),
        "facts": json.dumps(facts).encode(),
    }
    tensors = {key: torch.frombuffer(bytearray(data), dtype=torch.uint8) for key, data in parts.items()}
    tensors["matrix"] = torch.from_numpy(transform.matrix)
    if transform.field is not None:
        tensors |= {"field": transform.field.data, "affine": torch.from_numpy(transform.field.grid.affine)}
    save_atomically(tensors, path)


def load_sample(path: Path, device: torch.device = CPU) -> Sample | None:
    if not (tensors := load_file(path)):
        return None
    plan, today = (load_plan(tensors[key].numpy().tobytes(), device) for key in ("plan", "today"))
    facts, field = json.loads(tensors["facts"].numpy().tobytes()), None
    if "field" in tensors:
        grid = Grid(tuple(tensors["field"].shape[1:]), np.array(tensors["affine"].tolist()))
        field = Image(tensors["field"].to(device), grid)
    transform = Transform(np.array(tensors["matrix"].tolist()), field)
    coarse = Comparison.of(today.scan.levels[1], plan.scan, transform)
    registration = Registration(
        today.scan, plan.scan, transform, RegistrationReport(**facts["report"]), coarse
    )
    return Sample(plan, today, registration, facts["same_patient"])
