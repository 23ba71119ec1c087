"""What the predictor sees of a contour: the scans and the field around points on its surface.

The number of points is fixed, so a body outline costs no more to score than a gland.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from couchside.contours.propagate import Contour
from couchside.registration.align import Registration
from couchside.registration.comparison import Comparison, tone
from couchside.registration.transform import jacobian
from couchside.tensors import Image, gradient, map_points, tensor

POINTS = 256
POINT_FEATURES = 45
WHOLE_FEATURES = 9
_OFFSETS_MM = (-6.0, -3.0, -1.5, 0.0, 1.5, 3.0, 6.0)


@dataclass(frozen=True, eq=False)
class Surface:
    """Points spread evenly over the part of a surface that is in view, with outward normals."""

    points: Tensor
    normals: Tensor
    area_mm2: float


@dataclass(frozen=True, eq=False)
class Evidence:
    surface: Surface
    local: Tensor
    """Shape (POINTS, POINT_FEATURES)."""
    whole: Tensor
    """Shape (WHOLE_FEATURES,). The first is the log of the Dice lost per mm of surface error."""

    @property
    def dice_per_mm(self) -> float:
        return float(self.whole[0].exp())


def find_surface(contour: Contour) -> Surface | None:
    """Return the contour's surface, less the faces where the field of view cuts it."""
    distance, grid = contour.whole.distance.data, contour.whole.distance.grid
    inside, shown = distance < 0, contour.shown.distance.data < 0
    found, areas = [], []
    for axis, size in enumerate(grid.shape):
        crossed = inside.narrow(axis, 0, size - 1) != inside.narrow(axis, 1, size - 1)
        index = (crossed & (shown.narrow(axis, 0, size - 1) | shown.narrow(axis, 1, size - 1))).nonzero()
        step = torch.eye(3, dtype=torch.long, device=index.device)[axis]
        here, there = distance[index.unbind(1)], distance[(index + step).unbind(1)]
        found.append(index + step * (here / (here - there))[:, None])
        areas.append(torch.full_like(here, 1000 * grid.voxel_cc / grid.spacing_mm[2 - axis]))
    total = torch.cat(areas).double().cumsum(0)
    if not len(total):
        return None
    marks = (torch.arange(POINTS, device=total.device) + 0.5) / POINTS * total[-1]
    points = map_points(grid.affine, torch.cat(found)[torch.searchsorted(total, marks)].flip(1))
    steps = 1.5 * torch.eye(3, device=points.device)
    slope = contour.whole.at(points[:, None] + steps) - contour.whole.at(points[:, None] - steps)
    normals = F.normalize(slope, dim=1)
    # Voxel faces overstate a slanted surface by the sum of its normal's components.
    return Surface(points, normals, float(total[-1] * (1 / normals.abs().sum(1).clamp_min(1)).mean()))


class Witness:
    """Holds the maps that all structures of one case share."""

    def __init__(self, registration: Registration, scans: Comparison) -> None:
        self.registration = registration
        cbct, plan = scans.contrasts
        self.images = Image(
            torch.stack([tone(scans.unshaded), tone(scans.plan.hu.data), cbct, plan]), scans.grid
        )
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

    def observe(self, contour: Contour, seen: float, plan_volume_cc: float) -> Evidence | None:
        """Return the evidence on one contour, or None if none of its surface is in view."""
        surface = find_surface(contour)
        if surface is None:
            return None
        points, report = surface.points, self.registration.report
        rays = points[:, None] + surface.normals[:, None] * tensor(_OFFSETS_MM, points.device)[:, None]
        correction = contour.correction
        change = (
            correction.change.sample(points, 0).clamp(-6, 6) if correction else torch.zeros_like(points[:, 0])
        )
        doubt = correction.doubt.sample(points).log() if correction else change
        local = torch.column_stack(
            [
                self.images.sample(rays).transpose(0, 1).flatten(1),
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
        ]
        return Evidence(surface, local, tensor(np.array(whole, float), points.device))
