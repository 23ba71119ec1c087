"""The map from the CBCT to the planning CT."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from couchside.geometry import Array, Box, Grid, make_affine
from couchside.tensors import Image, gradient, grid_points, map_points

_INVERSE_MM = 8.0
_PULL_MM = 4.0


@dataclass(frozen=True, eq=False)
class Transform:
    """Takes a CBCT point `x` to the plan point `matrix @ (x + field(x))`, in LPS mm.

    The field has three channels (x, y, z) on a grid along the LPS axes, and keeps its edge value
    beyond that grid.
    """

    matrix: Array
    field: Image | None = None

    def __call__(self, points: Tensor) -> Tensor:
        if self.field is not None:
            points = points + self.field.sample(points).movedim(0, -1)
        return map_points(self.matrix, points)

    @property
    def rigid(self) -> "Transform":
        return Transform(self.matrix)

    @cached_property
    def _field_back(self) -> Image | None:
        """The field that undoes this one, by damped fixed-point steps on the same grid."""
        if self.field is None:
            return None
        nodes = self.field.grid.with_spacing(_INVERSE_MM)
        points = grid_points(nodes, self.field.device)
        back = -self.field.sample(points)
        for _ in range(6):
            back = torch.lerp(back, -self.field.sample(points + back.movedim(0, -1)), 0.7)
        return Image(back, nodes)

    def inverse(self, points: Tensor, polish: int = 0) -> Tensor:
        """Return the CBCT points that go to these plan points. Each `polish` step adds accuracy."""
        goal = map_points(np.linalg.inv(self.matrix), points)
        if self.field is None or self._field_back is None:
            return goal
        found = goal + self._field_back.sample(goal).movedim(0, -1)
        for _ in range(polish):
            found = torch.lerp(found, goal - self.field.sample(found).movedim(0, -1), 0.7)
        return found

    def reach(self, source: Grid, target: Grid, margin_mm: float) -> Box | None:
        """Return the part of a CBCT grid that a plan grid lands on, if any."""
        device = torch.device("cpu") if self.field is None else self.field.device
        lattice = source.part(np.zeros(3), [9] * 3, np.maximum(source.size - 1, 1) / 8)
        landed = target.to_index(self.inverse(grid_points(lattice, device).reshape(-1, 3)).cpu().numpy())
        margin = margin_mm / target.spacing_mm
        low = np.maximum(np.floor(landed.min(0) - margin), 0).astype(int)
        high = np.minimum(np.ceil(landed.max(0) + margin) + 1, target.size).astype(int)
        return tuple(map(slice, low[::-1].tolist(), high[::-1].tolist())) if (high > low).all() else None

    def pull(self, image: Image, target: Grid) -> Tensor:
        """Return a plan image's values on a CBCT grid."""
        # The map is smooth: find it on a coarser grid, and enlarge that by matrix products.
        step = np.maximum(_PULL_MM / target.spacing_mm, 1)
        coarse = target.part(-step, np.ceil((target.size - 1) / step) + 3, step)
        at = Image(image.to_unit(self(grid_points(coarse, image.device))).movedim(-1, 0), coarse)
        return image.sample_unit(at.resize(target).data.movedim(0, -1))

    @property
    def rotation_degrees(self) -> float:
        return float(np.degrees(Rotation.from_matrix(self.matrix[:3, :3]).magnitude()))


def rigid_matrix(rotation_radians: Array, shift_mm: Array, centre: Array) -> Array:
    """Return the matrix that turns about `centre` by a rotation vector, and then shifts."""
    rotation = Rotation.from_rotvec(rotation_radians).as_matrix()
    return make_affine(rotation, centre - rotation @ centre + shift_mm)


def jacobian(field: Image) -> Tensor:
    """Return the plan's volume per unit of the CBCT's at each node. Zero or less is a fold."""
    eye = torch.eye(3, device=field.device)[..., None, None, None]
    a, b, c = gradient(field.data, field.grid.spacing_mm) + eye
    return (a * torch.linalg.cross(b, c, dim=0)).sum(0)
