"""Keep a result's registration and doubts, so that any worker can make its view without registering again."""

import io
from typing import Any

import numpy as np
import torch

from couchside.contours.carry import carry
from couchside.geometry import Grid, Volume
from couchside.pipeline import Outcome
from couchside.plan import Plan
from couchside.registration.align import assess
from couchside.registration.images import prepare_scan
from couchside.registration.transform import Transform
from couchside.report import Report, StructureReport
from couchside.tensors import Image

_DOUBTS = "doubts_"


def dump_motion(outcome: Outcome) -> bytes:
    transform = outcome.registration.transform
    arrays: dict[str, Any] = {"matrix": transform.matrix}
    for number, name in enumerate(outcome.report.structures):
        if name in outcome.doubts:
            arrays[f"{_DOUBTS}{number}"] = outcome.doubts[name]
    if transform.field is not None:
        arrays |= {"field": transform.field.data.cpu().numpy(), "affine": transform.field.grid.affine}
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


@torch.inference_mode()
def load_motion(data: bytes, stored: dict[str, Any], plan: Plan, cbct: Volume) -> Outcome:
    """Return the outcome with its contours only moved: the refined ones are in the result's structure set."""
    arrays, device, field = np.load(io.BytesIO(data)), plan.scan.finest.hu.device, None
    if "field" in arrays:
        values = torch.from_numpy(arrays["field"]).to(device)
        field = Image(values, Grid(tuple(values.shape[1:]), arrays["affine"]))
    registration = assess(prepare_scan(cbct, device, "CBCT"), plan.scan, Transform(arrays["matrix"], field))
    entries = {name: StructureReport(**entry) for name, entry in stored["structures"].items()}
    report = Report(
        registration.report, entries, *(stored[key] for key in ("reasons", "seconds", "models", "device"))
    )
    contours = {
        name: each.contour for name, each in carry(plan, registration, None, {}).items() if each.contour
    }
    doubts = {
        name: arrays[key] for number, name in enumerate(entries) if (key := f"{_DOUBTS}{number}") in arrays
    }
    return Outcome(report, contours, {}, registration, doubts)
