"""The numbers of an evaluation, as tables."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass

import numpy as np
from scipy.stats import spearmanr

from couchside.evaluation.measure import METHODS, PROPAGATED, SERVED, Row
from couchside.geometry import Array

MISS = 0.05
"""How far under its threshold a structure must be for a pass to count as a miss."""

_ALL = "All"


@dataclass(frozen=True)
class Table:
    title: str
    head: Sequence[str]
    rows: list[list[str]]


@dataclass(frozen=True, eq=False)
class Scores:
    """One predictor's estimates of some contours, a value for each."""

    predictor: str
    organs: Array
    true: Array
    predicted: Array
    bound: Array
    """NaN for a predictor that has none."""
    threshold: Array

    def of(self, chosen: Array) -> "Scores":
        return Scores(self.predictor, *(values[chosen] for values in astuple(self)[1:]))

    @property
    def clearance(self) -> Array:
        """How far above its threshold each contour is thought to be. Below zero, it is flagged."""
        return np.where(np.isnan(self.bound), self.predicted, self.bound) - self.threshold

    @property
    def bad(self) -> Array:
        return self.true <= self.threshold - MISS

    @property
    def good(self) -> Array:
        return self.true >= self.threshold


def kinds_of_pair(rows: Sequence[Row]) -> Iterator[tuple[str, list[Row]]]:
    for same, title in ((True, "same patient"), (False, "between patients")):
        if chosen := [row for row in rows if row.same_patient == same]:
            yield title, chosen


def _figure(values: Iterable[float], form: str, summary: Callable[[Array], float] = np.mean) -> str:
    known = np.array([value for value in values if not np.isnan(value)])
    return format(summary(known), form) if len(known) else ""


def accuracy_tables(rows: Sequence[Row]) -> Iterator[Table]:
    head = ("Structure", "Method", "Contours", "Dice", "HD95 mm", "ASD mm", "Surface Dice", "Added path mm")
    for title, chosen in kinds_of_pair(rows):
        lines = []
        for organ in [_ALL, *sorted({row.organ for row in chosen})]:
            for method in METHODS:
                values = [
                    astuple(r.metrics) for r in chosen if r.method == method and organ in (_ALL, r.organ)
                ]
                means = map(_figure, np.reshape(values, (-1, 5)).T, (".3f", ".2f", ".2f", ".3f", ".0f"))
                lines.append([organ, method, str(len(values)), *means])
        yield Table(f"Contours, {title}", head, lines)


def scores_of(rows: Sequence[Row]) -> list[Scores]:
    """Return our estimates, a constant guess per organ, and the published predictor's if there are any.

    The guess is each organ's median and 10th percentile in these very rows, which flatters it.
    """

    def gather(
        predictor: str, chosen: list[Row], estimate: Callable[[Row], tuple[float | None, ...]]
    ) -> Scores:
        values = np.array([(r.metrics.dice, *estimate(r), r.entry.threshold) for r in chosen], float).reshape(
            -1, 4
        )
        return Scores(predictor, np.array([row.organ for row in chosen]), *values.T)

    def ours(row: Row) -> tuple[float | None, ...]:
        return row.entry.predicted_dice, row.entry.dice_lower_bound

    scored = [row for row in rows if row.entry.predicted_dice is not None]
    served = [row for row in scored if row.method == SERVED]
    guesses = {
        organ: tuple(np.percentile([row.metrics.dice for row in served if row.organ == organ], (50, 10)))
        for organ in {row.organ for row in served}
    }
    found = [gather("Ours", served, ours), gather("Constant guess", served, lambda row: guesses[row.organ])]
    if both := [row for row in scored if row.method == PROPAGATED and row.baseline_dice is not None]:
        found += [
            gather("Published, unrefined", both, lambda row: (row.baseline_dice, None)),
            gather("Ours, unrefined", both, ours),
        ]
    return [scores for scores in found if len(scores.true)]


def rank_correlation(scores: Scores) -> float:
    """Return Spearman's correlation within an organ, as a mean over organs. A constant has none."""
    parts = (scores.of(scores.organs == organ) for organ in np.unique(scores.organs))
    found = [
        spearmanr(part.predicted, part.true).statistic if np.ptp(part.predicted) and np.ptp(part.true) else 0
        for part in parts
        if len(part.true) > 2
    ]
    return float(np.mean(found)) if found else np.nan


def score_tables(rows: Sequence[Row]) -> Iterator[Table]:
    head = (
        *("Structure", "Predictor", "Contours", "Mean error", "95th percentile", "Rank correlation"),
        *("At or above the bound", "Distance to the bound", "Misses", "False alarms"),
    )
    kinds = list(kinds_of_pair(rows))
    for title, chosen in [*kinds, *[("both kinds pooled", list(rows))] * (len(kinds) > 1)]:
        lines, found = [], scores_of(chosen)
        for organ in [_ALL, *sorted({row.organ for row in chosen})]:
            parts = (scores.of((scores.organs == organ) | (organ == _ALL)) for scores in found)
            lines += [[organ, *_score_line(part)] for part in parts if len(part.true)]
        yield Table(f"Scores, {title}", head, lines)


def _score_line(scores: Scores) -> list[str]:
    errors, gaps, flagged = (
        np.abs(scores.predicted - scores.true),
        scores.true - scores.bound,
        scores.clearance < 0,
    )
    return [
        scores.predictor,
        str(len(errors)),
        _figure(errors, ".4f"),
        _figure(errors, ".3f", lambda values: float(np.percentile(values, 95))),
        _figure([rank_correlation(scores)], ".2f"),
        _figure(gaps, ".0%", lambda values: float(np.mean(values >= 0))),
        _figure(np.abs(gaps), ".3f"),
        f"{np.sum(scores.bad & ~flagged)} of {np.sum(scores.bad)}",
        f"{np.sum(scores.good & flagged)} of {np.sum(scores.good)}",
    ]


def case_table(rows: Sequence[Row]) -> Table:
    """A case is held by its lowest bound or by any hard check, so this is what a clinic would see."""
    lines = []
    for title, chosen in kinds_of_pair([row for row in rows if row.method == SERVED]):
        cases = {row.case: row.case_passed for row in chosen}
        bad = [row for row in chosen if row.metrics.dice <= (row.entry.threshold or 1) - MISS]
        lines.append(
            [
                title.capitalize(),
                f"{sum(cases.values())} of {len(cases)}",
                f"{sum(row.case_passed for row in bad)} of {len(bad)}",
            ]
        )
    return Table(
        "Cases",
        ("Pairs", "Cases that pass", f"Structures {MISS} or more under their threshold that are sent"),
        lines,
    )
