"""Score and check every contour of a case."""

import logging
from collections.abc import Mapping

import torch

from couchside.contours.propagate import Contour
from couchside.plan import Plan
from couchside.quality import structure_checks as checks
from couchside.quality.case_checks import registration_reasons
from couchside.quality.evidence import Witness
from couchside.quality.network import Predictor
from couchside.registration.align import Registration
from couchside.registration.comparison import Comparison
from couchside.report import StructureReport
from couchside.rules import Role

log = logging.getLogger(__name__)


def assess(
    predictor: Predictor,
    plan: Plan,
    registration: Registration,
    scans: Comparison,
    contours: Mapping[str, Contour],
    entries: Mapping[str, StructureReport],
) -> list[str]:
    """Fill in the entries, and return every reason to review the case.

    An error here flags the case and keeps the contours.
    """
    reasons = []
    try:
        reasons += registration_reasons(registration)
        witness = Witness(registration, scans)
        for name, contour in contours.items():
            entry, rule = entries[name], plan.rules[name]
            evidence = witness.observe(contour, entry.seen or 0, plan.shapes[name].volume_cc)
            if evidence is None:
                continue
            entry.threshold = checks.threshold_for(rule, evidence.dice_per_mm)
            dice, bound = torch.cat(predictor.predict(evidence.local[None], evidence.whole[None])).tolist()
            if 0 <= bound <= dice <= 1:  # false for NaN
                entry.predicted_dice, entry.dice_lower_bound = round(dice, 3), round(bound, 3)
            if rule.role is Role.BODY:
                checks.check_skin(entry, evidence.surface, scans)
            if rule.parent is not None and rule.parent in contours:
                planned = plan.shapes[rule.parent], plan.shapes[name]
                checks.check_margin(entry, rule.parent, planned, (contours[rule.parent], contour))
    except Exception as error:
        log.exception("the quality checks failed")
        reasons.append(f"The quality checks failed ({type(error).__name__}), so the contours are unchecked.")
    for name, entry in entries.items():
        rule = plan.rules[name]
        if name in plan.damaged and rule.role in (Role.ORGAN, Role.TARGET):
            entry.flag("some of its contours in the plan could not be used")
        checks.check_view(rule, entry)
        checks.check_contour(rule, entry)
        reasons += [f"{name}: {reason}." for reason in entry.reasons]
    return reasons
