"""Points on a contour's surface, between voxels."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from couchside.contours.propagate import Contour
from couchside.tensors import map_points


@dataclass(frozen=True, eq=False)
class Surface:
    """Points spread evenly over the part of a surface that is in view, with outward normals."""

    points: Tensor
    normals: Tensor
    area_mm2: float

    @property
    def shares(self) -> Tensor:
        """Each point's share of the area. Voxel faces overstate a slant by the sum of its normal's parts."""
        areas = 1 / self.normals.abs().sum(1).clamp_min(1)
        return areas / areas.sum()


def find_surface(contour: Contour, count: int | None = None) -> Surface | None:
    """Return the surface, less the faces where the field of view cuts it.

    With no `count`, there are enough points for every voxel face to have one.
    """
    distance, grid = contour.whole.distance.data, contour.whole.distance.grid
    inside, shown = distance < 0, contour.shown.distance.data < 0
    faces_mm2 = (1000 * grid.voxel_cc / grid.spacing_mm)[::-1].tolist()
    found, areas = [], []
    for axis, size in enumerate(grid.shape):
        crossed = inside.narrow(axis, 0, size - 1) != inside.narrow(axis, 1, size - 1)
        index = (crossed & (shown.narrow(axis, 0, size - 1) | shown.narrow(axis, 1, size - 1))).nonzero()
        step = torch.eye(3, dtype=torch.long, device=index.device)[axis]
        here, there = distance[index.unbind(1)], distance[(index + step).unbind(1)]
        found.append(index + step * (here / (here - there))[:, None])
        areas.append(torch.full_like(here, faces_mm2[axis]))
    total = torch.cat(areas).double().cumsum(0)
    if not len(total):
        return None
    count = count or int(total[-1] / min(faces_mm2)) + 1
    marks = (torch.arange(count, device=total.device) + 0.5) / count * total[-1]
    points = map_points(grid.affine, torch.cat(found)[torch.searchsorted(total, marks)].flip(1))
    steps = 1.5 * torch.eye(3, device=points.device)
    slope = contour.whole.at(points[:, None] + steps) - contour.whole.at(points[:, None] - steps)
    normals = F.normalize(slope, dim=1)
    return Surface(points, normals, float(total[-1] * (1 / normals.abs().sum(1).clamp_min(1)).mean()))
