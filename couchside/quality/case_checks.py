"""Checks on the whole case that need no network. Each gives its reason in a physicist's words."""

import numpy as np

from couchside.plan import Plan
from couchside.registration.align import Registration
from couchside.registration.comparison import Comparison
from couchside.registration.images import TISSUE_HU
from couchside.registration.rigid import mirror_scores
from couchside.rules import Role

MIN_RIGID_SIMILARITY = 0.6
MIN_SIMILARITY = 0.7
MIN_OVERLAP = 0.6
MAX_ROTATION_DEGREES = 10.0
JACOBIAN_RANGE = (0.25, 4.0)
MAX_NECK_CM2 = 330.0


def site_reason(scans: Comparison, plan: Plan) -> str | None:
    """Say why the scan is not a head and neck, if it is not."""
    level = scans.plan  # the same anatomy as the CBCT's, in HU that can be trusted
    tissue = ((level.hu.data > TISSUE_HU) * level.valid).sum((1, 2)).cpu().numpy()
    seen = level.valid.sum((1, 2)).cpu().numpy()
    # The cone ends are narrow whatever the patient's size.
    full = (seen >= 0.8 * seen[tissue.argmax()]) & (tissue >= min(tissue.max(), 1))
    narrowest_cm2 = np.percentile(tissue[full], 20) * level.mm**2 / 100
    rules = [plan.rules[name] for name in plan.shapes]
    if narrowest_cm2 > MAX_NECK_CM2:
        why = f"the patient is at least {narrowest_cm2:.0f} cm2 in section"
    elif not any(rule.role is Role.ORGAN and not rule.runs_past for rule in rules):
        why = "the plan names no organ that lies only there"  # a thorax has a cord and an oesophagus too
    else:
        return None
    return f"This does not look like a head and neck ({why}), and the models know no other site."


def registration_reasons(registration: Registration) -> list[str]:
    report, reasons = registration.report, []
    unlike = report.kind == "deformable" and report.similarity < MIN_SIMILARITY
    if unlike or report.rigid_similarity < MIN_RIGID_SIMILARITY:
        reasons.append(
            f"The CBCT matches the planning CT poorly (similarity {report.rigid_similarity:.2f} rigid, "
            f"{report.similarity:.2f} final): check that the patient and the site are the same."
        )
    straight, mirrored = mirror_scores(registration.cbct, registration.plan, registration.transform.matrix)
    if mirrored > straight:
        reasons.append(
            "The CBCT matches the planning CT better when mirrored: left and right may be swapped."
        )
    if report.overlap < MIN_OVERLAP:
        reasons.append(f"The planning CT covers only {report.overlap:.0%} of the anatomy in the CBCT.")
    if report.rotation_degrees > MAX_ROTATION_DEGREES:
        reasons.append(f"The patient is rotated by {report.rotation_degrees:.0f} degrees from the plan.")
    if report.fell_back:
        reasons.append("Deformable registration made the match worse, so the contours were moved rigidly.")
    if report.jacobian_min < JACOBIAN_RANGE[0] or report.jacobian_max > JACOBIAN_RANGE[1]:
        reasons.append(
            f"Implausible deformation: Jacobian {report.jacobian_min:.2f} to {report.jacobian_max:.2f}."
        )
    return reasons
