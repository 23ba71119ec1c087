"""Dice, HD95, point errors and the predictor's figures, with and without refinement."""

from pathlib import Path

import numpy as np
import torch

from benchmarks.cases import given_or_phantoms, parser
from benchmarks.scoring import score_case
from couchside.adaptation import write_outcome
from couchside.bundle import Models, load_models
from couchside.dicom.folders import read_folder
from couchside.dicom.inputs import read_cbct, read_plan
from couchside.evaluation import figures
from couchside.evaluation.measure import METHODS, SERVED, Row, baseline_estimate
from couchside.evaluation.metrics import Metrics
from couchside.pipeline import run_registered
from couchside.plan import prepare_plan
from couchside.registration.align import register
from couchside.registration.images import prepare_scan
from couchside.report import Options
from couchside.tensors import choose_device, tensor


@torch.inference_mode()
def measure(case: Path, same_patient: bool, models: Models, method: str) -> list[Row]:
    source, cbct = read_plan(read_folder(case / "plan")), read_cbct(read_folder(case / "cbct"))
    plan = prepare_plan(source.ct.volume, source.structures, models.device, {})
    start = np.eye(4) if cbct.headers[0].frame_uid == source.header.frame_uid else None
    deformable = register(
        prepare_scan(cbct.volume, models.device, "CBCT"), plan.scan, Options(method=method), start
    )
    rows = []
    for name, (kind, refine) in METHODS.items():
        if kind == "rigid" and not same_patient:
            continue
        outcome = run_registered(
            plan, deformable.rigid if kind == "rigid" else deformable, models, refine, {}
        )
        result = write_outcome(plan, source.ct.headers, cbct, outcome)
        for organ, score in score_case(case, result.rtstruct).items():
            metrics = Metrics(score["dice"], score["hd95"], np.nan, np.nan, np.nan)
            entry, passed = result.report.structures[organ], result.report.status == "passed"
            baseline, _ = baseline_estimate(
                models, name, plan.rules[organ].organ, outcome.contours.get(organ), deformable
            )
            rows.append(Row(case.name, same_patient, organ, name, metrics, entry, passed, baseline))
    dice = np.mean([row.metrics.dice for row in rows if row.method == SERVED])
    line = f"{case.name}: Dice {dice:.3f}, least Jacobian {deformable.report.jacobian_min:.2f}"
    if (case / "motion.npz").exists():
        today, planned = (
            tensor(np.load(case / "motion.npz")[key], models.device) for key in ("cbct", "plan")
        )
        errors = (deformable.transform(today) - planned).norm(dim=1)
        line += f", {(errors < 2).float().mean():.1%} of points within 2 mm"
    print(line + ",", result.report.status, *result.report.reasons[: 3 * same_patient], flush=True)
    return rows


def print_table(table: figures.Table) -> None:
    lines = [table.head, *(row for row in table.rows if row[2] != "0")]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print(f"\n{table.title}")
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument(
        "--between", nargs="*", type=Path, default=[], help="cases whose CBCT is another patient's"
    )
    arguments.add_argument("--method", choices=["default", "published"], default="default")
    arguments.add_argument("--models", type=Path)
    given = arguments.parse_args()
    models = load_models(choose_device(), given.models)
    cases = [
        *((case, True) for case in given_or_phantoms(given.cases)),
        *((case, False) for case in given.between),
    ]
    rows = [row for case, same in cases for row in measure(case, same, models, given.method)]
    for table in (figures.case_table(rows), *figures.accuracy_tables(rows), *figures.score_tables(rows)):
        print_table(table)


if __name__ == "__main__":
    main()
