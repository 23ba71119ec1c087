"""Which cases pass: with a clinic's crowded plan, which should, and mirrored, which must not."""

import numpy as np
import torch

from benchmarks.cases import given_or_phantoms, parser
from couchside import pipeline
from couchside.bundle import load_models
from couchside.contours.margin import grow
from couchside.contours.propagate import Contour
from couchside.contours.trace import trace
from couchside.dicom.folders import read_folder
from couchside.dicom.inputs import PlanInput, read_cbct, read_plan
from couchside.geometry import Volume
from couchside.plan import prepare_plan
from couchside.report import Options
from couchside.simulation.patient import Patient
from couchside.simulation.shapes import random_shapes
from couchside.structures import Structure
from couchside.tensors import choose_device

STRUCTURES = 60


def crowded(source: PlanInput, seed: int) -> list[Structure]:
    """Return the plan's structures with a body, PRVs, a GTV, two CTVs and PTVs, and lumps up to 60."""
    ct = source.ct.volume
    plan = prepare_plan(ct, source.structures, torch.device("cpu"), {})
    patient, rng = Patient(plan.scan.finest.hu, plan.shapes), np.random.default_rng(seed)
    structures = {structure.name: structure for structure in source.structures}

    def add(name: str, parent: str, margin_mm: float) -> None:
        shape = shapes[parent]
        grown = grow(Contour(shape, shape, None), margin_mm, plan.scan.field_of_view)
        assert grown
        shapes[name] = grown.whole

    shapes = dict(plan.shapes)
    lumps = random_shapes(patient, rng, STRUCTURES)
    by_nearness = sorted(
        lumps.values(), key=lambda s: float(np.linalg.norm(s.distance.grid.centre - patient.isocentre))
    )
    shapes["GTV"], shapes["GTVn"] = [shape for shape in by_nearness if 3 < shape.volume_cc < 40][:2]
    for name, parent, margin_mm in (
        ("CTV70", "GTV", 5),
        ("PTV70", "CTV70", 3),
        ("CTV56", "GTVn", 20),
        ("PTV56", "CTV56", 3),
    ):
        add(name, parent, margin_mm)
    for organ in {"SpinalCord", "Brainstem"} & shapes.keys():
        add(f"{organ}_PRV05", organ, 5)
    structures["Body"] = Structure(
        "Body", trace(-500.5 - ct.array.astype(np.float32), ct.grid), roi_type="EXTERNAL"
    )
    everything = Patient(patient.hu, shapes | lumps)
    for name in everything.organs:
        if name not in structures and len(structures) < STRUCTURES:
            structures[name] = Structure(name, everything.outline(name, ct.grid))
    return list(structures.values())


def main() -> None:
    cases, models = given_or_phantoms(parser(__doc__).parse_args().cases), load_models(choose_device())
    passed = {"crowded": 0, "mirrored": 0}
    for seed, case in enumerate(cases):
        source, cbct = read_plan(read_folder(case / "plan")), read_cbct(read_folder(case / "cbct")).volume
        trials = {
            "crowded": (crowded(source, seed), cbct),
            "mirrored": (source.structures, Volume(cbct.array[..., ::-1].copy(), cbct.grid)),
        }
        for trial, (structures, volume) in trials.items():
            plan = prepare_plan(source.ct.volume, structures, models.device, {})
            report = pipeline.run(plan, volume, models, Options(), {}).report
            passed[trial] += report.status == "passed"
            print(f"{case.name}, {trial}: {report.status}", *report.reasons[:3], flush=True)
    for trial, count in passed.items():
        print(f"{trial}: {count} of {len(cases)} pass")


if __name__ == "__main__":
    main()
