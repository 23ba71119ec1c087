"""The pictures of an evaluation."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from couchside.bundle import Models
from couchside.evaluation.figures import kinds_of_pair, scores_of
from couchside.evaluation.measure import METHODS, Row
from couchside.quality.published import occlusion_map

_WORST = 8
_OCCLUDED = 3
_COLOURS = ("#999999", "#56B4E9", "#E69F00", "#009E73")  # told apart by the colour-blind too


def plots(rows: Sequence[Row], models: Models) -> Iterator[tuple[str, Figure]]:
    """Yield each picture with its caption."""
    for title, chosen in kinds_of_pair(rows):
        yield f"Dice by structure and method, {title}", _dice_boxes(chosen)
    yield "Scores against the truth, their errors, and misses against false alarms", _scores(rows)
    yield "The worst contours, each on its worst slice. Dashed green is the truth.", _worst(rows)
    if occluded := [row for row in rows if row.baseline_slice is not None]:
        yield (
            "Occlusion maps of the published predictor: red raises its estimate when hidden",
            _occlusions(occluded, models),
        )


def _dice_boxes(rows: Sequence[Row]) -> Figure:
    organs = sorted({row.organ for row in rows})
    figure = Figure(figsize=(11, 4), layout="constrained")
    axes = figure.subplots()
    for place, (method, colour) in enumerate(zip(METHODS, _COLOURS, strict=True)):
        values = [
            [r.metrics.dice for r in rows if (r.method, r.organ) == (method, organ)] for organ in organs
        ]
        places = np.arange(len(organs)) + 0.2 * place - 0.3
        style = {
            "boxprops": {"facecolor": colour},
            "medianprops": {"color": "black"},
            "flierprops": {"markersize": 3},
        }
        axes.boxplot(values, positions=places, widths=0.17, patch_artist=True, manage_ticks=False, **style)  # type: ignore[arg-type]
    axes.set_xticks(range(len(organs)), organs, parse_math=False, rotation=15)
    axes.set_ylabel("Dice")
    figure.legend(
        handles=[Patch(color=c, label=m) for m, c in zip(METHODS, _COLOURS, strict=True)],
        loc="outside upper center",
        ncols=4,
    )
    return figure


def _scores(rows: Sequence[Row]) -> Figure:
    figure = Figure(figsize=(12, 4.2), layout="constrained")
    scatter, histogram, curve = figure.subplots(1, 3)
    for scores, colour in zip(scores_of(rows)[:3], _COLOURS[::-1], strict=False):
        scatter.scatter(scores.true, scores.predicted, s=9, color=colour, alpha=0.7, label=scores.predictor)
        errors = np.clip(scores.predicted - scores.true, -0.3, 0.3)
        histogram.hist(errors, 41, range=(-0.3, 0.3), histtype="step", color=colour, linewidth=1.5)
        if scores.bad.any() and scores.good.any():
            flagged = scores.clearance < np.r_[np.unique(scores.clearance), np.inf][:, None]
            curve.plot(flagged[:, scores.good].mean(1), 1 - flagged[:, scores.bad].mean(1), color=colour)
            now = scores.clearance < 0
            curve.plot(now[scores.good].mean(), 1 - now[scores.bad].mean(), "o", color=colour)
    scatter.axline((1, 1), slope=1, color="black", linewidth=0.7)
    scatter.set(xlabel="True Dice", ylabel="Predicted Dice")
    histogram.set(xlabel="Predicted less true Dice", ylabel="Contours")
    curve.set(
        xlabel="Good contours that are flagged",
        ylabel="Bad contours that pass",
        xlim=(-0.02, 1),
        ylim=(-0.02, 1),
    )
    if not curve.lines:
        curve.text(0.5, 0.5, "This needs both good and bad contours", ha="center")
    figure.legend(loc="outside upper center", ncols=3)
    return figure


def _worst(rows: Sequence[Row]) -> Figure:
    worst = [
        row
        for _, chosen in kinds_of_pair(rows)
        for row in sorted((row for row in chosen if row.sketch), key=lambda row: row.metrics.dice)[:_WORST]
    ]
    lines = -(-len(worst) // 4)
    figure = Figure(figsize=(12, 3.2 * lines), layout="constrained")
    for place, row in enumerate(worst, 1):
        assert row.sketch
        axes = figure.add_subplot(lines, 4, place)
        axes.imshow(row.sketch.image, cmap="gray", vmin=-300, vmax=600)
        for loops, colour, dashes in ((row.sketch.true, "lime", "--"), (row.sketch.found, "orange", "-")):
            for loop in loops:
                axes.fill(*loop.T, fill=False, edgecolor=colour, linestyle=dashes)
        fate = "sent" if row.case_passed else "held"
        _caption(axes, row, f"{row.entry.predicted_dice}, {fate}")
    return figure


@torch.inference_mode()
def _occlusions(rows: Sequence[Row], models: Models) -> Figure:
    figure = Figure(figsize=(12, 4.2), layout="constrained")
    for place, row in enumerate(sorted(rows, key=lambda row: row.metrics.dice)[:_OCCLUDED], 1):
        network = models.baseline and models.baseline.network_for(row.organ)
        assert network and row.baseline_slice is not None
        change = occlusion_map(network, row.baseline_slice.to(models.device).float()).cpu().numpy()
        axes, limit = figure.add_subplot(1, _OCCLUDED, place), np.abs(change).max() + 1e-9
        axes.imshow(
            row.baseline_slice[0].float().numpy(), cmap="gray", vmin=-0.5, vmax=0.8, extent=(0, 1, 1, 0)
        )
        axes.imshow(
            change,
            cmap="bwr",
            vmin=-limit,
            vmax=limit,
            alpha=0.8 * np.abs(change) / limit,
            extent=(0, 1, 1, 0),
        )
        _caption(axes, row, f"{row.baseline_dice:.2f}")
    return figure


def _caption(axes: Axes, row: Row, prediction: str) -> None:
    title = f"{row.case[-36:]}\n{row.organ}: {row.metrics.dice:.2f}, predicted {prediction}"
    axes.set_title(title, fontsize=8, parse_math=False)
    axes.set_axis_off()
