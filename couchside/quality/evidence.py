"""What the predictor sees of a contour: the scans and the field around points on its surface.

The number of points is fixed, so a body outline costs no more to score than a gland.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from couchside.contours.carry import Carried
from couchside.contours.propagate import Contour
from couchside.contours.surface import Surface, find_surface
from couchside.plan import Plan
from couchside.registration.align import Registration
from couchside.registration.transform import jacobian
from couchside.rulebook import Action
from couchside.tensors import Image, gradient, tensor

POINTS = 256
POINT_FEATURES = 45
WHOLE_FEATURES = 11
_OWN_FEATURES = 2  # the first ones, which tell of size alone
_OFFSETS_MM = (-6.0, -3.0, -1.5, 0.0, 1.5, 3.0, 6.0)


@dataclass(frozen=True, eq=False)
class Evidence:
    surface: Surface
    local: Tensor
    """Shape (POINTS, POINT_FEATURES)."""
    whole: Tensor
    """Shape (WHOLE_FEATURES,). The first is the log of the Dice lost per mm of surface error."""
    organ: str | None

    @property
    def dice_per_mm(self) -> float:
        return float(self.whole[0].exp())


def gather_evidence(plan: Plan, carried: Mapping[str, Carried]) -> dict[str, Evidence]:
    """Return the evidence on each contour that has some of its surface in view."""
    witness = cache(_Witness)
    found = {}
    for name, own in carried.items():
        if own.contour and (surface := find_surface(own.contour, POINTS)):
            local, whole = witness(own.registration).observe(
                own.contour, surface, own.seen, plan.shapes[name].volume_cc
            )
            found[name] = Evidence(surface, local, whole, plan.rules[name].organ)
    for name in found:
        # A rebuilt margin is as far out as the structure that it was grown from, whatever lies under it.
        source = name
        while carried[source].action is Action.REBUILD and (parent := plan.rules[source].parent) in found:
            source = str(parent)
        if source != name:
            whole = torch.cat([found[name].whole[:_OWN_FEATURES], found[source].whole[_OWN_FEATURES:]])
            found[name] = replace(found[source], whole=whole, organ=None)
    return found


class _Witness:
    """Holds the maps that all structures of one case share."""

    def __init__(self, registration: Registration) -> None:
        self.registration, scans = registration, registration.scans
        cbct, plan = scans.contrasts
        coarse = registration.cbct.levels[1].grid
        edges = gradient(plan, scans.grid.spacing_mm).square().sum(0)
        parts = (cbct * plan, cbct**2, plan**2, edges, scans.valid)
        near = Image(torch.stack([Image(p, scans.grid).resize(coarse, 3).data for p in parts]), coarse)
        maps = []
        for both, first, second, edge, valid in (near.data, near.smooth(9).data):
            share = valid.clamp_min(0.05)
            unlike = (first + second - 2 * both).clamp_min(0) / share
            maps += [
                both / (first * second + 1e-4).sqrt(),
                (unlike + 0.01).log() / 2,
                3 * (edge / share).sqrt(),
                valid,
            ]
        field = registration.transform.field
        if field is None:
            maps += [torch.zeros_like(maps[0])] * 3
        else:
            field = field.resize(coarse)
            strain = gradient(field.data, coarse.spacing_mm).square().sum((0, 1)).sqrt()
            maps += [
                2 * jacobian(field).clamp_min(0.05).log(),
                3 * strain,
                field.data.square().sum(0).sqrt().log1p(),
            ]
        self.maps = Image(torch.stack(maps), coarse)

    def observe(
        self, contour: Contour, surface: Surface, seen: float, plan_volume_cc: float
    ) -> tuple[Tensor, Tensor]:
        """Return the local and the whole features of one contour."""
        points, report = surface.points, self.registration.report
        rays = points[:, None] + surface.normals[:, None] * tensor(_OFFSETS_MM, points.device)[:, None]
        correction = contour.correction
        change = (
            correction.shift.sample(points, 0).clamp(-6, 6) if correction else torch.zeros_like(points[:, 0])
        )
        doubt = correction.doubt.sample(points).log() if correction else change
        local = torch.column_stack(
            [
                self.registration.scans.views.sample(rays).transpose(0, 1).flatten(1),
                self.maps.sample(points).T,
                contour.whole.at(rays[:, [0, -1]]).clamp(-3, 3) / 3,
                surface.normals[:, 2].abs(),
                change,
                change.abs(),
                doubt,
            ]
        )
        volume_cc = max(contour.shown.volume_cc, 1e-3)
        whole = [
            np.log(surface.area_mm2 / (2000 * volume_cc)),
            np.log(volume_cc) / 3,
            np.clip(3 * np.log(volume_cc / max(seen * plan_volume_cc, 1e-3)), -3, 3),
            seen,
            report.kind == "deformable",
            correction is not None,
            np.log(1.01 - report.similarity),
            np.log(1.01 - report.rigid_similarity),
            report.overlap,
            float(doubt.mean()),
            np.log(0.1 + float(change.abs().mean())),
        ]
        return local, tensor(np.array(whole, float), points.device)
