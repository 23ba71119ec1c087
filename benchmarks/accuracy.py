"""Dice, HD95, point errors and the predictor's error, with and without refinement."""

import itertools

import numpy as np
import torch

from benchmarks.cases import given_or_phantoms, parser
from benchmarks.scoring import score_case
from couchside.adaptation import adapt_series
from couchside.bundle import load_models
from couchside.dicom.inputs import read_cbct, read_folder, read_plan
from couchside.plan import prepare_plan
from couchside.registration.align import register
from couchside.registration.images import prepare_scan
from couchside.report import Options
from couchside.tensors import choose_device, tensor


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--method", choices=["default", "published"], default="default")
    given = arguments.parse_args()
    models = load_models(choose_device())
    variants = [
        Options(kind, refine, given.method)
        for kind, refine in itertools.product(("rigid", "deformable"), (False, True))
    ]
    rows: dict[Options, list[list[float]]] = {options: [] for options in variants}
    passed, within = dict.fromkeys(variants, 0), []
    for count, case in enumerate(given_or_phantoms(given.cases), 1):
        source, cbct = read_plan(read_folder(case / "plan")), read_cbct(read_folder(case / "cbct"))
        plan = prepare_plan(source.ct.volume, source.structures, models.device, {})
        for options in variants:
            result = adapt_series(plan, source.ct.headers[0], cbct, models, options, {}, [])
            passed[options] += result.report.status == "passed"
            scores = score_case(case, result.rtstruct)
            for name, score in scores.items():
                entry, dice = result.report.structures[name], score["dice"]
                rows[options].append(
                    [
                        dice,
                        score["hd95"],
                        abs((entry.predicted_dice or 0) - dice),
                        dice >= (entry.dice_lower_bound or 0),
                    ]
                )
        dice = np.mean([score["dice"] for score in scores.values()])
        line = f"{count:2} {case.name}: Dice {dice:.3f}, {result.report.status}"
        line += f", least Jacobian {result.report.registration.jacobian_min:.2f}"
        if (case / "motion.npz").exists():
            motion = np.load(case / "motion.npz")
            transform = register(
                prepare_scan(cbct.volume, models.device, "CBCT"), plan.scan, variants[-1]
            ).transform
            errors = torch.norm(
                transform(tensor(motion["cbct"], models.device)) - tensor(motion["plan"], models.device),
                dim=1,
            )
            within.append(float((errors < 2).float().mean()))
            line += f", {within[-1]:.1%} of points within 2 mm"
        print(line, flush=True)
    print(f"\n{'':22} Dice   HD95  score error  above bound  cases passed")
    for options, values in rows.items():
        dice, hd95, error, covered = np.mean(values, axis=0)
        name = options.registration + ", refined" * options.refine
        print(f"{name:22} {dice:.3f} {hd95:5.2f} {error:12.3f} {covered:12.0%} {passed[options]:13}")
    if within:
        print(f"points within 2 mm: {np.mean(within):.1%}")


if __name__ == "__main__":
    main()
