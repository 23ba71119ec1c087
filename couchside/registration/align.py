"""Register two scans, and measure how well that went."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from couchside.errors import RegistrationError
from couchside.geometry import Array, apply_affine
from couchside.registration.comparison import Comparison
from couchside.registration.deformable import register_demons
from couchside.registration.images import BONE_HU, TISSUE_HU, Scan
from couchside.registration.rigid import register_rigidly
from couchside.registration.transform import Transform, jacobian
from couchside.report import Options, RegistrationReport

_MIN_OVERLAP = 0.1
_MIN_BONE_SIMILARITY = 0.7
_WORSE_BY = 0.005  # in similarity: less than this is rounding


@dataclass(frozen=True, eq=False)
class Registration:
    cbct: Scan
    plan: Scan
    transform: Transform
    report: RegistrationReport
    coarse: Comparison
    """Both scans on the 4 mm level."""
    rigid_stage: "Registration | None" = None

    @cached_property
    def scans(self) -> Comparison:
        """Both scans on the CBCT's working grid."""
        return Comparison.of(self.cbct.finest, self.plan, self.transform)

    @cached_property
    def bone_similarity(self) -> float:
        """Around the plan's bones, under the rigid part alone: deformation can fit one skull to another."""
        scans = self.rigid.coarse
        return scans.similarity(torch.max_pool3d((scans.plan.hu.data > BONE_HU)[None].float(), 3, 1, 1)[0])

    @property
    def same_bones(self) -> bool:
        return self.bone_similarity >= _MIN_BONE_SIMILARITY

    @cached_property
    def rigid(self) -> "Registration":
        if self.transform.field is None:
            return self
        return self.rigid_stage or assess(self.cbct, self.plan, self.transform.rigid)


def register(cbct: Scan, plan: Scan, options: Options, start: Array | None = None) -> Registration:
    """Find the map from the CBCT to the plan. `start` is a known CBCT-to-plan matrix, if any."""
    matrix = register_rigidly(cbct, plan, start)
    if options.method == "published":
        from couchside.registration import published  # SimpleITK is slow to load

        matrix = published.register_mattes(cbct, plan, matrix)
    rigid = assess(cbct, plan, Transform(matrix))
    if rigid.report.overlap < _MIN_OVERLAP:
        raise RegistrationError("the CBCT and the planning CT show no anatomy in common")
    if start is not None:
        apart = apply_affine(matrix, cbct.finest.grid.centre) - apply_affine(start, cbct.finest.grid.centre)
        rigid.report.from_start_mm = round(float(np.linalg.norm(apart)), 1)
    if options.registration == "rigid":
        return rigid
    if options.method == "published":
        field = published.register_classic_demons(cbct, plan, matrix)
    else:
        field = register_demons(cbct, plan, matrix, rigid.report.similarity)
    return deform(rigid, Transform(matrix, field))


def deform(rigid: Registration, transform: Transform) -> Registration:
    """Return the registration by `transform`, or the rigid one, marked, if that fits better."""
    deformed = assess(rigid.cbct, rigid.plan, transform, rigid.report.similarity)
    deformed.report.from_start_mm = rigid.report.from_start_mm
    if deformed.report.similarity >= rigid.report.similarity - _WORSE_BY:
        return replace(deformed, rigid_stage=rigid)
    rigid.report.fell_back = True
    return rigid


def assess(
    cbct: Scan, plan: Scan, transform: Transform, rigid_similarity: float | None = None
) -> Registration:
    """Measure a transform within the patient, on the 4 mm level."""
    level = cbct.levels[1]
    scans = Comparison.of(level, plan, transform)
    tissue = (level.hu.data > TISSUE_HU) & level.valid.bool()
    similarity = round(scans.similarity(), 3)
    report = RegistrationReport(
        kind="rigid" if transform.field is None else "deformable",
        cbct_to_plan=transform.matrix.round(6).tolist(),
        rotation_degrees=round(transform.rotation_degrees, 2),
        overlap=round(float(scans.valid[tissue].mean()), 3),
        rigid_similarity=similarity if rigid_similarity is None else rigid_similarity,
        similarity=similarity,
    )
    if transform.field is not None:
        low, high = torch.aminmax(jacobian(transform.field.resize(level.grid))[tissue])
        points = level.hu.points()[tissue][::23]
        round_trip = (transform.inverse(transform(points), polish=2) - points).norm(dim=1)
        report.jacobian_min, report.jacobian_max = round(float(low), 3), round(float(high), 3)
        report.displacement_mm = round(float(transform.field.sample(points).norm(dim=0).quantile(0.99)), 1)
        report.inverse_consistency_mm = round(float(round_trip.quantile(0.99)), 3)
    return Registration(cbct, plan, transform, report, scans)
