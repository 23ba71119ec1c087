"""Keep a prepared plan on disk. The file is a cache: it can always be made again from DICOM."""

import json
from dataclasses import asdict

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor

from couchside.contours.distance import Shape
from couchside.geometry import Grid
from couchside.plan import Plan
from couchside.registration.field_of_view import FieldOfView
from couchside.registration.images import Level, Scan
from couchside.rules import Role, Rule
from couchside.structures import Structure
from couchside.tensors import Image

SUFFIX = ".plan3"
"""Raise the number whenever a prepared plan would differ. Files of another number are not read."""


def dump_plan(plan: Plan) -> bytes:
    view = plan.scan.field_of_view
    images = {f"level/{i}": level.hu for i, level in enumerate(plan.scan.levels)}
    images |= {f"shape/{name}": shape.distance for name, shape in plan.shapes.items()}
    facts = {
        "affines": {key: image.grid.affine for key, image in images.items()},
        "view": asdict(view),
        "structures": [asdict(structure) for structure in plan.structures],
        "rules": {name: asdict(rule) for name, rule in plan.rules.items()},
        "damaged": plan.damaged,
    }
    tensors = {key: image.data.contiguous() for key, image in images.items()}
    tensors |= {f"valid/{i}": level.valid.bool().contiguous() for i, level in enumerate(plan.scan.levels)}
    encoded = json.dumps(facts, default=np.ndarray.tolist).encode()
    return save(tensors | {"facts": torch.frombuffer(bytearray(encoded), dtype=torch.uint8)})


def load_plan(data: bytes, device: torch.device) -> Plan:
    tensors: dict[str, Tensor] = load(data)
    facts = json.loads(tensors["facts"].numpy().tobytes())
    images = {
        key: Image(tensors[key].to(device), Grid(tuple(tensors[key].shape), np.array(affine)))
        for key, affine in facts["affines"].items()
    }
    levels = tuple(
        Level(image, tensors[key.replace("level", "valid")].to(device).float())
        for key, image in images.items()
        if key.startswith("level/")
    )
    view = facts["view"]
    grid = Grid(tuple(view["grid"]["shape"]), np.array(view["grid"]["affine"]))
    return Plan(
        Scan(
            levels,
            FieldOfView(grid, np.array(view["axis_mm"]), np.array(view["radii_mm"]), view["padding_hu"]),
        ),
        [
            Structure(
                **s
                | {
                    "points": list(np.array(s["points"])),
                    "colour": tuple(s["colour"]),
                    "notes": tuple(s["notes"]),
                }
            )
            for s in facts["structures"]
        ],
        {name: Rule(**rule | {"role": Role(rule["role"])}) for name, rule in facts["rules"].items()},
        {
            key.removeprefix("shape/"): Shape(image)
            for key, image in images.items()
            if key.startswith("shape/")
        },
        facts["damaged"],
    )
