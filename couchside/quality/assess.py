"""Score and check every contour of a case."""

import logging
from collections.abc import Mapping

import numpy as np
import torch

from couchside.contours.carry import Carried
from couchside.geometry import Array, Grid
from couchside.plan import Plan
from couchside.quality import structure_checks as checks
from couchside.quality.case_checks import registration_reasons
from couchside.quality.evidence import Evidence, gather_evidence
from couchside.quality.network import Predictor
from couchside.registration.align import Registration
from couchside.report import StructureReport, case_reason
from couchside.rulebook import Action
from couchside.rules import Role

log = logging.getLogger(__name__)
_DOUBTFUL_SLICES = 3


def assess(
    predictor: Predictor,
    plan: Plan,
    registration: Registration,
    carried: Mapping[str, Carried],
    entries: Mapping[str, StructureReport],
) -> tuple[list[str], dict[str, Array]]:
    """Fill in the entries. Return every reason to review the case, and what drove each score.

    An error here flags the case and keeps the contours.
    """
    reasons, doubts = [], {}
    try:
        reasons += registration_reasons(registration)
        for name, evidence in gather_evidence(plan, carried).items():
            entries[name].threshold = checks.threshold_for(plan.rules[name], evidence.dice_per_mm)
            doubts[name] = _score(predictor, evidence, entries[name], registration.cbct.field_of_view.grid)
            _check_shape(name, plan, carried, evidence, entries[name])
    except Exception as error:
        log.exception("the quality checks failed")
        reasons.append(f"The quality checks failed ({type(error).__name__}), so the contours are unchecked.")
    for name, entry in entries.items():
        rule = plan.rules[name]
        if name in plan.damaged and rule.role in (Role.ORGAN, Role.TARGET):
            entry.flag("damaged", "some of its contours in the plan could not be used")
        checks.check_rule(rule, entry)
        checks.check_view(rule, entry)
        checks.check_contour(rule, entry)
        reasons += [case_reason(name, reason) for reason in entry.reasons]
    return reasons, doubts


def _score(predictor: Predictor, evidence: Evidence, entry: StructureReport, scan: Grid) -> Array:
    kind = torch.tensor([predictor.kind_of(evidence.organ)], device=evidence.local.device)
    dice, bound, errors = (
        part[0].cpu().numpy() for part in predictor.predict(evidence.local[None], evidence.whole[None], kind)
    )
    doubts = np.c_[evidence.surface.points.cpu().numpy(), np.nan_to_num(errors)]
    if 0 <= bound <= dice <= 1:  # false for NaN
        entry.predicted_dice, entry.dice_lower_bound = round(float(dice), 3), round(float(bound), 3)
        entry.doubtful_slices = doubtful_slices(doubts, scan)
    return doubts


def doubtful_slices(doubts: Array, scan: Grid) -> list[int]:
    """Return the slices that hold the most error above the structure's usual one, at least 6 mm apart."""
    heights, slice_mm = scan.to_index(doubts[:, :3])[:, 2], scan.spacing_mm[2]
    slices = np.unique(np.rint(heights).clip(0, scan.shape[0] - 1).astype(int))
    near = np.exp(-0.5 * ((slices[:, None] - heights) * slice_mm / 2) ** 2)
    burden = near @ np.maximum(doubts[:, 3] - np.median(doubts[:, 3]), 0)
    found: list[int] = []
    for index in slices[np.argsort(-burden)].tolist():
        if len(found) < _DOUBTFUL_SLICES and all(abs(index - other) * slice_mm >= 6 for other in found):
            found.append(index)
    return found


def _check_shape(
    name: str, plan: Plan, carried: Mapping[str, Carried], evidence: Evidence, entry: StructureReport
) -> None:
    rule, own = plan.rules[name], carried[name]
    assert own.contour
    if rule.role is Role.BODY:
        checks.check_skin(entry, evidence.surface, own.registration.scans)
    if rule.role in (Role.ORGAN, Role.TARGET) and not entry.partial:
        checks.check_pieces(entry, plan.shapes[name], own.contour)
    parent = carried.get(rule.parent or "")
    if rule.parent and parent and parent.contour and own.action is not Action.REBUILD:
        planned = plan.shapes[rule.parent], plan.shapes[name]
        checks.check_margin(entry, rule.parent, planned, (parent.contour, own.contour))
