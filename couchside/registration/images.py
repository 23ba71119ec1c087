"""Bring a scan into the form that registration works on."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from couchside.errors import RegistrationError
from couchside.geometry import AIR_HU, Array, Box, Grid, Volume, bounding_box
from couchside.registration.field_of_view import FieldOfView, find_field_of_view
from couchside.tensors import Image, map_points, resampler

WORKING_MM = 2.0
LEVELS_MM = (8.0, 4.0, WORKING_MM)
TISSUE_HU = -500
BONE_HU = 250
_MAX_HU = 1500  # metal counts as no more than dense bone
_AIR_MARGIN_MM = 12.0
_RIM_MM = 3.0
_SLAB_VOXELS = 1 << 20


@dataclass(frozen=True, eq=False)
class Level:
    """A scan at one resolution, along the LPS axes. `valid` is 1 where it has data, else 0."""

    hu: Image
    valid: Tensor

    @property
    def grid(self) -> Grid:
        return self.hu.grid

    @property
    def mm(self) -> float:
        return float(self.grid.spacing_mm[0])

    def crop(self, box: Box) -> "Level":
        return Level(self.hu.crop(box), self.valid[box])

    def halved(self, outside: float = AIR_HU) -> "Level":
        both = Image(torch.stack([self.hu.data * self.valid, self.valid]), self.grid)
        coarse = both.resize(self.grid.with_spacing(2 * self.mm), 0.9 * self.mm)
        total, share = coarse.data
        hu = torch.where(share > 0.02, total / share.clamp_min(0.02), outside)
        return Level(Image(hu, coarse.grid), (share > 0.7).float())


@dataclass(frozen=True, eq=False)
class Scan:
    """A scan cropped to the patient, at each of `LEVELS_MM`, with its field of view."""

    levels: tuple[Level, ...]
    field_of_view: FieldOfView

    @classmethod
    def from_finest(cls, hu: Image, field_of_view: FieldOfView) -> "Scan":
        valid = field_of_view.shrunk(_RIM_MM).depth_mm(hu.points()) > 0
        levels = [Level(hu, valid.float())]
        while len(levels) < len(LEVELS_MM):
            levels.insert(0, levels[0].halved())
        return cls(tuple(levels), field_of_view)

    @property
    def finest(self) -> Level:
        return self.levels[-1]


def prepare_scan(volume: Volume, device: torch.device, role: str) -> Scan:
    """Crop, clamp and resample a scan. `role` names it in errors."""
    field_of_view = find_field_of_view(volume, role)
    strides = np.maximum(4 / volume.grid.spacing_mm, 1).astype(int)
    probe = volume.array[:: strides[2], :: strides[1], :: strides[0]]
    tissue = (probe > TISSUE_HU) & (probe != field_of_view.padding_hu)
    if tissue.sum() * strides.prod() * volume.grid.voxel_cc < 20:
        raise RegistrationError(f"the {role} is blank: it shows nothing denser than air")
    margins = np.ceil(_AIR_MARGIN_MM / volume.grid.spacing_mm).astype(int)
    box = tuple(
        slice(max(part.start * stride - margin, 0), min(part.stop * stride + margin, size))
        for part, stride, margin, size in zip(
            bounding_box(tissue), strides[::-1], margins[::-1], volume.grid.shape, strict=True
        )
    )
    cropped = volume.grid.crop(box)
    reduced = cropped.with_spacing(WORKING_MM)
    along_z, along_y, along_x = resampler(cropped, reduced, device)
    # A few slices at a time stay in the cache, and the whole scan is never held as floats.
    slabs = torch.from_numpy(volume.array[box]).split(
        max(_SLAB_VOXELS // int(cropped.size[:2].prod()), 1)
    )
    planes = torch.cat(
        [along_y @ (slab.to(device).float().clamp_(AIR_HU, _MAX_HU) @ along_x.T) for slab in slabs]
    )
    hu = Image((along_z @ planes.flatten(1)).view(reduced.shape), reduced)
    upright = Grid.spanning(*reduced.bounds, WORKING_MM)
    if not np.allclose(upright.affine, reduced.affine, atol=1e-4):
        hu = hu.on(upright)
    return Scan.from_finest(hu, field_of_view)


def overlap(level: Level, plan: Scan, matrix: Array, displaced: Tensor) -> Tensor:
    """Return 1 where the CBCT has data and the plan has too, given each voxel's displaced point."""
    in_plan = plan.field_of_view.shrunk(_RIM_MM).depth_mm(map_points(matrix, displaced)) > 0
    return level.valid * in_plan
