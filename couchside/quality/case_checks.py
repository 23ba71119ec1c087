"""Checks on the whole case that need no network. Each gives its reason in a physicist's words."""

from couchside.registration.align import Registration
from couchside.registration.rigid import mirror_scores

MIN_RIGID_SIMILARITY = 0.6
MIN_SIMILARITY = 0.7
MIN_OVERLAP = 0.6
MAX_ROTATION_DEGREES = 10.0
MAX_SHIFT_MM = 30.0
JACOBIAN_RANGE = (0.25, 4.0)


def registration_reasons(registration: Registration) -> list[str]:
    return [*_identity_reasons(registration), *_motion_reasons(registration)]


def _identity_reasons(registration: Registration) -> list[str]:
    report, bones, reasons = registration.report, registration.bone_similarity, []
    if not registration.same_bones:
        reasons.append(
            f"The bones do not match the planning CT's (similarity {bones:.2f}): this may be another patient."
        )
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
    return reasons


def _motion_reasons(registration: Registration) -> list[str]:
    report, reasons = registration.report, []
    if report.rotation_degrees > MAX_ROTATION_DEGREES:
        reasons.append(f"The patient is rotated by {report.rotation_degrees:.0f} degrees from the plan.")
    if (report.from_start_mm or 0) > MAX_SHIFT_MM:
        reasons.append(
            f"The anatomy lies {report.from_start_mm:.0f} mm from where the couch match "
            "or the frame of reference puts it."
        )
    if report.displacement_mm > MAX_SHIFT_MM:
        reasons.append(f"Some tissue has moved by {report.displacement_mm:.0f} mm relative to the rest.")
    if report.fell_back:
        reasons.append("Deformable registration made the match worse, so the contours were moved rigidly.")
    if report.jacobian_min <= 0:
        reasons.append("The deformation folds tissue over itself.")
    elif report.jacobian_min < JACOBIAN_RANGE[0] or report.jacobian_max > JACOBIAN_RANGE[1]:
        reasons.append(
            f"Implausible deformation: Jacobian {report.jacobian_min:.2f} to {report.jacobian_max:.2f}."
        )
    return reasons
