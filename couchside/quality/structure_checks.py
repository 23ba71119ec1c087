"""Which findings on a single structure flag the case. docs/structures.md has the table."""

import numpy as np
import torch

from couchside.contours.distance import Shape
from couchside.contours.propagate import Contour
from couchside.contours.surface import Surface
from couchside.morphology import label
from couchside.registration.comparison import Comparison
from couchside.registration.images import TISSUE_HU
from couchside.report import StructureReport
from couchside.rulebook import Action
from couchside.rules import Role, Rule
from couchside.tensors import Image

TOLERANCE_MM = 1.5
MAX_TARGET_SHRINKAGE = 0.2
MAX_VOLUME_CHANGE = 0.3
MIN_MEASURED_CC = 1.0
MIN_PIECE = 0.05
MAX_ESCAPE = 0.02
MAX_OFF_SKIN = 0.1
SKIN_MM = 5.0


def threshold_for(rule: Rule, dice_per_mm: float) -> float:
    """Return the organ's own threshold, or the Dice that a mean error of `TOLERANCE_MM` leaves."""
    return rule.threshold or round(float(np.clip(np.exp(-TOLERANCE_MM * dice_per_mm), 0.5, 0.9)), 2)


def check_view(rule: Rule, entry: StructureReport) -> None:
    """Being cut by the field of view is usual. It flags only what must be seen."""
    seen = entry.seen or 0.0
    vital = rule.high_dose or (rule.role is Role.ORGAN and not rule.runs_past)
    if entry.partial and (rule.gross_tumour or (vital and seen < 0.5)):
        entry.flag("unseen", f"only {np.floor(100 * seen):.0f}% of it is in the field of view")


def check_contour(rule: Rule, entry: StructureReport) -> None:
    """Check the score and size of an organ or target that is in view."""
    if rule.role not in (Role.ORGAN, Role.TARGET) or not entry.seen:
        return
    if not entry.volume_cc:
        # A sliver at the rim can fall between two planes, and `check_view` has judged that.
        if entry.seen > 0.1:
            entry.flag("empty", "its contour is empty")
        return
    dice, bound, threshold = entry.predicted_dice, entry.dice_lower_bound, entry.threshold
    if dice is None or bound is None or threshold is None:
        entry.flag("no_score", "it has no valid score")
    elif bound < threshold:
        entry.flag(
            "score",
            f"its Dice may be as low as {bound:.2f} (predicted {dice:.2f}, threshold {threshold:.2f})",
        )
    change, target = entry.volume_change or 0, rule.role is Role.TARGET
    # Whether a slice more or less falls within a small organ would decide this.
    if target or (entry.plan_volume_cc or 0) * entry.seen >= MIN_MEASURED_CC:
        if change < -(rule.volume_limit or (MAX_TARGET_SHRINKAGE if target else MAX_VOLUME_CHANGE)):
            entry.flag("volume", f"it is {-change:.0%} smaller than planned")
        elif change > (rule.volume_limit or MAX_VOLUME_CHANGE):
            entry.flag("volume", f"it is {change:.0%} larger than planned")


def check_rule(rule: Rule, entry: StructureReport) -> None:
    """A margin that was only moved must not pass for one that was rebuilt."""
    if rule.action is Action.REBUILD and entry.exported_as and entry.rule != Action.REBUILD:
        entry.flag(
            "rule", "its rule rebuilds it from a parent that is absent or out of view, so it was only moved"
        )


def _pieces(shape: Shape, least: float) -> int:
    """Count the separate pieces that hold at least this share of the volume."""
    sizes = torch.bincount(label(shape.distance.data < 0).flatten())[1:]
    return int((sizes >= least * sizes.sum()).sum())


def check_pieces(entry: StructureReport, planned: Shape, today: Contour) -> None:
    if (count := _pieces(today.whole, MIN_PIECE)) > 1 and count > (before := _pieces(planned, MIN_PIECE / 3)):
        entry.flag("pieces", f"it has come apart into {count} pieces, from {before} in the plan")


def _escaped(parent: Shape, margin: Shape) -> float:
    return float((margin.distance.sample(parent.interior, outside=1.0) > 0.5).float().mean())


def check_margin(
    entry: StructureReport, parent_name: str, planned: tuple[Shape, Shape], today: tuple[Contour, Contour]
) -> None:
    """Flag a margin that holds less of its parent than it did. Pairs are (parent, margin)."""
    lost = _escaped(today[0].shown, today[1].whole) - _escaped(*planned)
    if lost > MAX_ESCAPE:
        entry.flag("margin", f"it no longer holds {lost:.0%} of {parent_name}")


def check_skin(entry: StructureReport, surface: Surface, scans: Comparison) -> None:
    """Flag a body outline with air inside it, or tissue outside it, where the plan had none."""
    images = Image(torch.stack([scans.unshaded, scans.plan.hu.data, scans.valid]), scans.grid)
    step = SKIN_MM * surface.normals
    cbct, plan, valid = images.sample(torch.stack([surface.points - step, surface.points + step]))
    compared = (valid > 0.99).all(0)
    off = ((cbct > TISSUE_HU) != (plan > TISSUE_HU)).any(0) & compared
    share = float(off.sum() / compared.sum().clamp_min(1))
    if share > MAX_OFF_SKIN:
        entry.flag("skin", f"{share:.0%} of the outline is over {SKIN_MM:.0f} mm from the CBCT's skin")
