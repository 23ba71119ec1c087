"""Bring a scan into the form that registration works on."""

from collections.abc import Iterable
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
TISSUE_HU = -650  # low enough for soft tissue in a heavily shaded CBCT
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

    def resized(self, mm: float) -> "Level":
        grid = self.grid.with_spacing(mm)
        return Level(self.hu.resize(grid), Image(self.valid, self.grid).resize(grid).data.gt_(0.7))

    def halved(self, outside: float = AIR_HU) -> "Level":
        grid = self.grid.with_spacing(2 * self.mm)
        weights = resampler(self.grid, grid, self.hu.device, 0.9 * self.mm)
        total = _shrink(map(torch.mul, _slabs(self.hu.data), _slabs(self.valid)), weights)
        share = _shrink(_slabs(self.valid), weights).clamp_min_(0.02)
        hu = torch.where(share > 0.02, total.div_(share), outside)
        return Level(Image(hu, grid), (share > 0.7).float())


@dataclass(frozen=True, eq=False)
class Scan:
    """A scan cropped to the patient, at each of `LEVELS_MM`, with its field of view."""

    levels: tuple[Level, ...]
    field_of_view: FieldOfView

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
    slabs = (
        slab.to(device).float().clamp_(AIR_HU, _MAX_HU)
        for slab in _slabs(torch.from_numpy(volume.array[box]))
    )
    hu = Image(_shrink(slabs, resampler(cropped, reduced, device)), reduced)
    valid = Image(field_of_view.shrunk(_RIM_MM).depth_on(reduced, device).gt_(0), reduced)
    upright = Grid.spanning(*reduced.bounds, WORKING_MM)
    levels = [Level(hu.on(upright), valid.on(upright, outside=0).data.ge_(0.5))]
    while len(levels) < len(LEVELS_MM):
        levels.insert(0, levels[0].halved())
    return Scan(tuple(levels), field_of_view)


def _slabs(data: Tensor) -> tuple[Tensor, ...]:
    """A few slices at a time stay in the cache, and a whole scan is never held as floats."""
    return data.split(max(_SLAB_VOXELS // data[0].numel(), 1))


def _shrink(slabs: Iterable[Tensor], matrices: list[Tensor]) -> Tensor:
    """Do what `separable` does, for volumes so large that skipping the matrices' zeros pays."""
    bands_z, bands_y, bands_x = map(_bands, matrices)
    planes = []
    for slab in slabs:
        slab = torch.cat([weights @ slab[:, span] for weights, span in bands_y], dim=1)
        planes.append(torch.cat([slab[..., span] @ weights.T for weights, span in bands_x], dim=2))
    stack = torch.cat(planes)
    return torch.cat([torch.tensordot(weights, stack[span], 1) for weights, span in bands_z])


def _bands(matrix: Tensor, rows: int = 32) -> list[tuple[Tensor, slice]]:
    """Split a resampling matrix, which is mostly zeros, into blocks and the inputs that each reads."""
    blocks = matrix.split(rows)
    spans = (bounding_box(block.cpu().numpy() != 0)[1] for block in blocks)
    return [(block[:, span].contiguous(), span) for block, span in zip(blocks, spans, strict=True)]


def overlap(level: Level, plan: Scan, matrix: Array, displaced: Tensor) -> Tensor:
    """Return 1 where the CBCT has data and the plan has too, given each voxel's displaced point."""
    in_plan = plan.field_of_view.shrunk(_RIM_MM).depth_mm(map_points(matrix, displaced)) > 0
    return level.valid * in_plan
