"""Build the refiner's input for one structure, and turn its output into a correction."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from couchside.contours.distance import FAR_MM, Shape
from couchside.geometry import Box, bounding_box
from couchside.morphology import label
from couchside.refinement.network import SIZE_MULTIPLE, Refiner
from couchside.registration.comparison import Comparison, tone
from couchside.registration.transform import Transform
from couchside.tensors import Image, gradient

_MARGIN_VOXELS = 5


@dataclass(frozen=True, eq=False)
class Patch:
    """The neighbourhood of one structure on the CBCT's working grid."""

    inputs: Tensor
    guide: Image
    """The propagated signed distance."""
    steepness: Tensor
    """The guide's change per mm, which is over 1 where the surface runs along the plan's slices."""


@dataclass(frozen=True, eq=False)
class Correction:
    """What to add to the guide's signed distance, and the refiner's doubt in mm."""

    change: Image
    doubt: Image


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
    distance = wide.crop(inner)
    slope = gradient(distance.data, distance.grid.spacing_mm)
    steepness = Image(slope.square().sum(0).sqrt().clamp_min(1), distance.grid).smooth(1.5).data

    cbct, plan = (contrast[box] for contrast in scans.contrasts)
    valid = scans.valid[box]
    # One step of optical flow along the surface's normal: a product that a small network is slow to learn.
    across = (gradient((cbct + plan) / 2, distance.grid.spacing_mm) * slope).sum(0) * valid / steepness
    pull, weight = Image(torch.stack([(cbct - plan) * across, across**2]), distance.grid).smooth(3).data
    inputs = [
        tone(scans.unshaded[box]) * valid,
        tone(scans.plan.hu.data[box]) * valid,
        cbct - plan,
        pull / (weight + 0.003) / 2,
        (distance.data / steepness).clamp(-FAR_MM, FAR_MM) / 3,
        valid,
    ]
    return Patch(torch.stack(inputs), distance, steepness)


def correct(network: Refiner, patch: Patch) -> Correction:
    """Run the network. It may reshape the guide where there is data, but not add separate pieces."""
    z, y, x = patch.guide.grid.shape
    padding = [side for size in (x, y, z) for side in (0, -size % SIZE_MULTIPLE)]
    shift, doubt = (out[0, :z, :y, :x] for out in network(F.pad(patch.inputs[None], padding, "replicate")))
    guide, grid = patch.guide.data, patch.guide.grid
    change = shift * patch.steepness * patch.inputs[-1]

    pieces = label(guide + change < 0)
    shared = torch.bincount(pieces[guide < 0], minlength=int(pieces.max()) + 1)
    stray = (shared[pieces] == 0) & (pieces > 0)
    if stray.any():
        around = F.max_pool3d(stray[None].float(), 3, 1, 1)[0].bool()
        change = torch.where(around, change.clamp_min(0), change)
    return Correction(Image(change, grid), Image(doubt, grid))
