"""Evaluate a bundle on a data set, and write one self-contained page and a CSV file."""

import base64
import io
from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields
from importlib.resources import files
from pathlib import Path

from jinja2 import Template
from matplotlib.figure import Figure

from couchside.bundle import Models
from couchside.errors import InputError
from couchside.evaluation import figures
from couchside.evaluation.measure import Row, measure
from couchside.evaluation.metrics import TOLERANCE_MM, Metrics
from couchside.evaluation.plots import plots
from couchside.report import score_notice
from couchside.spreadsheet import csv_line
from couchside.training.datasets import Case, Dataset, Finding
from couchside.training.workshop import Workshop


@dataclass(frozen=True, eq=False)
class Evaluation:
    dataset: Dataset
    models: Models
    rows: list[Row]
    findings: list[Finding]

    @property
    def tables(self) -> list[figures.Table]:
        return [
            figures.case_table(self.rows),
            *figures.accuracy_tables(self.rows),
            *figures.score_tables(self.rows),
        ]

    def save(self, folder: Path) -> None:
        """Write `evaluation.html` and `evaluation.csv`."""
        template = Template(files(__package__).joinpath("report.html").read_text("utf-8"), autoescape=True)
        page = template.render(
            evaluation=self,
            notice=score_notice(self.models.commissioned),
            pictures=[(caption, _png(figure)) for caption, figure in plots(self.rows, self.models)],
            tolerance_mm=TOLERANCE_MM,
            miss=figures.MISS,
        )
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "evaluation.html").write_text(page, "utf-8")
        (folder / "evaluation.csv").write_text(_csv(self.rows), "utf-8-sig", newline="")


def evaluate(dataset: Dataset, models: Models, shop: Workshop) -> Evaluation:
    """Measure the bundle on the patients whom it was neither trained nor calibrated on."""
    known = {name for names in models.facts["patients"].values() for name in names}
    fresh = [name for name in dataset.patients if name not in known]
    if not fresh:
        raise InputError("there is no patient whom the models were not trained or calibrated on")
    findings = list(dataset.findings)
    for case in dataset.cases_of([name for name in dataset.patients if name in known]):
        findings.append(
            Finding(case.title, "the models were trained or calibrated on this patient", fatal=True)
        )

    def work(case: Case) -> list[Row]:
        return measure(case.title, sample, models) if (sample := shop.sample(case)) else []

    rows, cases = [], dataset.cases_of(fresh)
    for case, found in zip(cases, shop.each("evaluation", cases, work), strict=True):
        rows += found
        if not found:
            findings.append(
                Finding(case.title, "it could not be registered, or no true contour is in view", fatal=True)
            )
    if not rows:
        raise InputError("no case gave a contour that can be compared with a true one")
    return Evaluation(dataset, models, rows, findings)


def _png(figure: Figure) -> str:
    data = io.BytesIO()
    figure.savefig(data, format="png", dpi=100)
    return base64.b64encode(data.getvalue()).decode()


def _csv(rows: Sequence[Row]) -> str:
    scores = ("predicted_dice", "dice_lower_bound", "threshold", "flagged")
    head = (
        "case",
        "same_patient",
        "structure",
        "method",
        *(f.name for f in fields(Metrics)),
        *scores,
        "case_passed",
        "published_prediction",
    )
    lines = (
        (
            r.case,
            r.same_patient,
            r.organ,
            r.method,
            *astuple(r.metrics),
            *(getattr(r.entry, key) for key in scores),
            r.case_passed,
            r.baseline_dice,
        )
        for r in rows
    )
    return "".join(map(csv_line, [head, *lines]))
