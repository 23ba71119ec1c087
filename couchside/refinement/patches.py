"""What each stage of the refiner sees of one structure."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from couchside.contours.distance import FAR_MM, Shape
from couchside.geometry import Box, bounding_box
from couchside.refinement.network import SIZE_MULTIPLE
from couchside.registration.comparison import Comparison, tone
from couchside.registration.transform import Transform
from couchside.tensors import Image, gradient

SURFACE_INPUTS = ("cbct", "plan", "contrast_difference", "normal_flow", "guide", "valid")
ANATOMY_INPUTS = ("cbct", "contrast", "valid", "doubt", "plan", "plan_contrast", "guide", "refined")
GUIDE_UNIT_MM = 3.0
_MARGIN_VOXELS = 5
_CONTEXT_MM = 16.0
_NEAR_MM, _FOLLOW_MM = 3.0, 9.0


@dataclass(frozen=True, eq=False)
class Patch:
    """The neighbourhood of one structure on the CBCT's working grid."""

    inputs: Tensor
    guide: Image
    """The propagated signed distance."""
    steepness: Tensor
    views: Tensor
    """As `Comparison.views`."""

    @property
    def valid(self) -> Tensor:
        return self.inputs[SURFACE_INPUTS.index("valid")]

    @property
    def guide_mm(self) -> Tensor:
        return GUIDE_UNIT_MM * self.inputs[SURFACE_INPUTS.index("guide")]


def steepness_of(slope: Tensor, like: Image) -> Tensor:
    """Return a distance's change per mm. It is over 1 where a surface runs along the drawn slices."""
    return Image(slope.square().sum(0).sqrt().clamp_min(1), like.grid).smooth(1.5).data


def cut_patch(guide: Shape, transform: Transform, scans: Comparison) -> Patch | None:
    """Return the patch around a plan's shape, or None if the scans do not show it."""
    reach = transform.reach(guide.distance.grid, scans.grid, margin_mm=2 * _MARGIN_VOXELS)
    if reach is None:
        return None
    wide = Image(transform.pull(guide.distance, scans.grid.crop(reach)), scans.grid.crop(reach))
    inside = ((wide.data < 0) * scans.valid[reach]).bool().cpu().numpy()
    if inside.sum() < 8:
        return None
    inner = bounding_box(inside, _MARGIN_VOXELS)
    box: Box = tuple(slice(a.start + b.start, a.start + b.stop) for a, b in zip(reach, inner, strict=True))
    cbct, plan = (contrast[box] for contrast in scans.contrasts)
    views = torch.stack([tone(scans.unshaded[box]), cbct, tone(scans.plan.hu.data[box]), plan])
    return _patch(wide.crop(inner), views, scans.valid[box])


def _patch(guide: Image, views: Tensor, valid: Tensor) -> Patch:
    grid, (cbct_tone, cbct, plan_tone, plan) = guide.grid, views
    slope = gradient(guide.data, grid.spacing_mm)
    steepness = steepness_of(slope, guide)
    # One step of optical flow along the surface's normal: a product that a small network is slow to learn.
    across = (gradient((cbct + plan) / 2, grid.spacing_mm) * slope).sum(0) * valid / steepness
    pull, weight = Image(torch.stack([(cbct - plan) * across, across**2]), grid).smooth(3).data
    inputs = [
        cbct_tone * valid,
        plan_tone * valid,
        cbct - plan,
        pull / (weight + 0.003) / 2,
        (guide.data / steepness).clamp(-FAR_MM, FAR_MM) / GUIDE_UNIT_MM,
        valid,
    ]
    return Patch(torch.stack(inputs), guide, steepness, views)


def followed(patch: Patch, shift: Tensor) -> Patch:
    """Return the patch with the guide, and the planning CT around it, moved as the surface was."""
    grid, near = patch.guide.grid, (patch.guide_mm + shift / 2).abs() < _NEAR_MM
    normals = F.normalize(gradient(patch.guide.smooth(2).data, grid.spacing_mm), dim=0)
    spread = (
        Image(torch.cat([shift * normals, torch.ones_like(shift)[None]]) * near, grid).smooth(_FOLLOW_MM).data
    )
    points = patch.guide.points() + (spread[:3] / (spread[3] + 0.01)).movedim(0, -1)
    guide, *plan = Image(torch.cat([patch.guide.data[None], patch.views[2:]]), grid).sample(points)
    return _patch(Image(guide, grid), torch.stack([*patch.views[:2], *plan]), patch.valid)


def widen(patch: Patch, shift: Tensor, doubt: Tensor, scans: Comparison, extra_voxels: int = 0) -> Image:
    """Return `ANATOMY_INPUTS` on voxels twice the size, with the organ's surroundings."""
    fine, refined = patch.guide.grid, (patch.guide_mm + shift).clamp(-FAR_MM, FAR_MM)
    margin = 2 * (_CONTEXT_MM / fine.spacing_mm - _MARGIN_VOXELS)
    size = np.ceil((fine.size + margin) / 2 / SIZE_MULTIPLE) * SIZE_MULTIPLE + extra_voxels
    grid = fine.part(fine.size // 2 - size + 0.5, size, 2)
    cbct, contrast, plan, plan_contrast = scans.views.resize(grid).data
    valid = Image(scans.valid, scans.grid).on(grid, outside=0).data
    own = torch.stack([doubt.log(), patch.guide_mm / GUIDE_UNIT_MM, refined / GUIDE_UNIT_MM])
    doubt, guide, refined = Image(own, fine).resize(grid).data
    inputs = [
        cbct * valid,
        contrast * valid,
        valid,
        doubt,
        plan * valid,
        plan_contrast * valid,
        guide,
        refined,
    ]
    return Image(torch.stack(inputs), grid)
