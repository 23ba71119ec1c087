"""Tell a scan that is unlike all that the networks were trained on. It is flagged, and not refined."""

import numpy as np

from couchside.plan import Plan
from couchside.registration.align import Registration
from couchside.registration.comparison import Comparison
from couchside.registration.images import TISSUE_HU
from couchside.rules import Role

MAX_NECK_CM2 = 330.0
MAX_VOXEL_MM = 6.0
MAX_NOISE_HU = 100.0
MAX_OFFSET_HU = 500.0
MIN_BONE_CONTRAST_HU = 150.0
MIN_SIMILARITY = 0.4


def unfamiliarity(registration: Registration, plan: Plan) -> list[str]:
    reasons = []
    if why := _other_site(registration.coarse, plan):
        reasons.append(f"This does not look like a head and neck ({why}), and the models know no other site.")
    if why := _other_image(registration):
        reasons.append(f"The CBCT is unlike the scans that the models were trained on ({why}).")
    return reasons


def _other_site(scans: Comparison, plan: Plan) -> str | None:
    level = scans.plan  # the same anatomy as the CBCT's, in HU that can be trusted
    tissue = ((level.hu.data > TISSUE_HU) * level.valid).sum((1, 2)).cpu().numpy()
    seen = level.valid.sum((1, 2)).cpu().numpy()
    # The cone ends are narrow whatever the patient's size.
    full = (seen >= 0.8 * seen[tissue.argmax()]) & (tissue >= min(tissue.max(), 1))
    narrowest_cm2 = np.percentile(tissue[full], 20) * level.mm**2 / 100
    if narrowest_cm2 > MAX_NECK_CM2:
        return f"the patient is at least {narrowest_cm2:.0f} cm2 in section"
    # A thorax has a cord and an oesophagus too.
    if not any(
        rule.role is Role.ORGAN and not rule.runs_past for rule in map(plan.rules.__getitem__, plan.shapes)
    ):
        return "the plan names no organ that lies only there"
    return None


def _other_image(registration: Registration) -> str | None:
    report, coarse, fine = registration.report, registration.coarse, registration.cbct.finest
    if (voxel := registration.cbct.field_of_view.grid.spacing_mm.max()) > MAX_VOXEL_MM:
        return f"its voxels are {voxel:.0f} mm long"
    if report.kind == "deformable" and report.similarity < MIN_SIMILARITY:
        return "little of it resembles the planning CT"
    today = coarse.cbct.hu.data[(coarse.plan.hu.data > -100) & (coarse.valid > 0)]
    rows, valid = fine.hu.data[::4, ::4], fine.valid[::4, ::4, 1:] > 0
    steps = rows.diff(dim=2).abs()[valid & (rows[..., 1:] > TISSUE_HU)]
    if not (len(today) and len(steps)):
        return "it shows no tissue that the planning CT does"
    soft = float(today.median())
    if abs(soft) > MAX_OFFSET_HU:
        return f"soft tissue measures {soft:.0f} HU"
    if float(today.quantile(0.99)) - soft < MIN_BONE_CONTRAST_HU:
        return "bone does not stand out in it"
    if (noise := float(steps.median())) > MAX_NOISE_HU:
        return f"neighbouring 2 mm voxels differ by {noise:.0f} HU"
    return None
