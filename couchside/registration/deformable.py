"""Intensity-corrected Demons, with the forces of all voxels solved for together.

Classic Demons steps each voxel along its own gradient and then blurs the field, which takes
hundreds of passes. Here the same forces are gathered onto a coarser grid of nodes and balanced
against the tissue's stiffness in one linear solve, so a few passes per level are enough, and the
coarsest level finds motion of some 30 mm.
"""

from dataclasses import dataclass
from functools import reduce
from itertools import combinations_with_replacement

import numpy as np
import torch
from torch import Tensor

from couchside.geometry import Array
from couchside.registration.contrast import Window, soft_tissue_levels
from couchside.registration.elastic import Elastic, unfold
from couchside.registration.images import BONE_HU, Level, Scan, overlap
from couchside.registration.transform import Transform
from couchside.tensors import Image, gradient, resampler, separable

_NODE_REACH = 0.55  # the Gaussian that spreads a node's value, in node spacings
_BONE_STIFFNESS = 2.0
# A voxel is doubted for its own squared residual, for those nearby, and for edges that the plan lacks.
_OWN_DOUBT, _NEARBY_DOUBT, _UNMATCHED_DOUBT = 0.3, 1.7, 5.0
_OVERSHOOT = 1.1  # of each step, which saves passes
_UPPER = list(combinations_with_replacement(range(3), 2))
_FINEST_MM = 2.5  # half the voxels of the working grid, for nearly the same field
_MOTION_MM = 30.0


@dataclass(frozen=True)
class _Stage:
    node_mm: float
    passes: int
    stiffness: float
    window_voxels: float
    """The patch within which intensities are corrected."""
    plan_share: float
    """Of the gradient. The mean of both scans' reaches farther; the plan's has less noise."""
    gradient_every: int = 3
    overlap_every: int = 3
    """In passes, and a multiple of `gradient_every`."""


_STAGES = (  # one for each level of a scan
    _Stage(node_mm=16, passes=10, stiffness=0.3, window_voxels=1.0, plan_share=0.5, gradient_every=1),
    _Stage(node_mm=9, passes=9, stiffness=0.2, window_voxels=1.2, plan_share=0.6),
    _Stage(node_mm=7, passes=4, stiffness=0.12, window_voxels=2.0, plan_share=1.0, overlap_every=6),
)


@dataclass(frozen=True)
class _View:
    """One way of looking at both scans on one level."""

    cbct: Level
    plan: Level
    window_voxels: float
    floor_hu: float
    noise: float
    """The squared residual that even a perfect match leaves."""
    weight: float = 1.0


def register_demons(cbct: Scan, plan: Scan, matrix: Array, rigid_similarity: float) -> Image:
    """Return the field that, with `matrix`, takes the CBCT to the plan. It has no folds.

    The less alike the scans are after rigid alignment, the more a view of soft tissue alone counts.
    """
    levels = [*cbct.levels[:-1], cbct.finest.resized(_FINEST_MM)]
    views = [
        [_View(fixed, moving, stage.window_voxels, floor_hu=30, noise=0.05)]
        for stage, fixed, moving in zip(_STAGES, levels, plan.levels, strict=True)
    ]
    weight = float(np.interp(rigid_similarity, (0.4, 0.75), (2, 0)))
    near = Transform(np.linalg.inv(matrix)).reach(cbct.finest.grid, plan.finest.grid, _MOTION_MM)
    if weight and near:
        soft = soft_tissue_levels(cbct.finest), soft_tissue_levels(plan.finest.crop(near))
        for level, fixed, moving in zip(views, *soft, strict=False):
            level.append(_View(fixed, moving, 2.5, floor_hu=15, noise=0.4, weight=weight))

    grid = cbct.levels[0].grid
    field = Image(torch.zeros(3, *grid.shape, device=cbct.finest.hu.device), grid)
    for stage, level in zip(_STAGES, views, strict=True):
        field = _run(stage, level, plan, matrix, field.resize(cbct.finest.grid.with_spacing(stage.node_mm)))
    return unfold(field.resize(cbct.levels[1].grid, _NODE_REACH * _STAGES[-1].node_mm))


class _Pull:
    """What one view asks of the nodes. `spread` takes their values to the voxels, and `gather` back."""

    def __init__(
        self, view: _View, stage: _Stage, valid: Tensor, spread: list[Tensor], gather: list[Tensor]
    ) -> None:
        self.view, self.stage, self.valid, self.spread, self.gather = view, stage, valid, spread, gather
        self.window = Window(valid, view.cbct.grid, view.window_voxels * view.cbct.mm)
        self.fixed = self.window.normalise(view.cbct.hu.data, view.floor_hu)

    def residual(self, moved_hu: Tensor) -> Tensor:
        return self.window.normalise(moved_hu, self.view.floor_hu).sub_(self.fixed)

    def linearise(self, residual: Tensor) -> Tensor:
        """Take new gradients and weights, and return the curvature at each node, shaped (3, 3, ...)."""
        slope = gradient(
            self.fixed.add(residual, alpha=self.stage.plan_share), self.view.cbct.grid.spacing_mm
        )
        self.weighted = slope * self._trust(residual)
        upper = {(i, j): separable(self.weighted[i] * slope[j], self.gather) for i, j in _UPPER}
        rows = [torch.stack([upper[min(i, j), max(i, j)] for j in range(3)]) for i in range(3)]
        return self.view.weight / _OVERSHOOT * torch.stack(rows)

    def force(self, residual: Tensor) -> Tensor:
        return self.view.weight * separable(self.weighted * residual, self.gather)

    def _trust(self, residual: Tensor) -> Tensor:
        """Where the scans disagree whatever the field (gas, metal, a couch), they pull little."""
        squared = residual.square().mul_(self.valid)
        nearby = _NEARBY_DOUBT * separable(squared, self.gather)
        if self.stage.plan_share < 1:
            # An edge that the plan lacks would pull for ever, through the CBCT's gradient.
            surplus = -residual * (2 * self.fixed + residual) * self.valid
            nearby += _UNMATCHED_DOUBT * separable(surplus, self.gather).clamp_min_(0)
        doubt = separable(nearby, self.spread).add_(squared, alpha=_OWN_DOUBT)
        return torch.div(self.valid, doubt.add_(self.view.noise), out=doubt)


def _run(stage: _Stage, views: list[_View], plan: Scan, matrix: Array, start: Image) -> Image:
    level, nodes, field = views[0].cbct, start.grid, start.data
    points, moving = level.hu.points(), [view.plan.hu.seen_through(matrix) for view in views]
    elastic = Elastic(nodes, stage.stiffness, field.device)
    spread = resampler(nodes, level.grid, field.device, _NODE_REACH * stage.node_mm)
    gather = [weights.T * (level.mm / stage.node_mm) for weights in spread]
    for count in range(stage.passes):
        at = separable(field, spread).movedim(0, -1).add_(points)
        moved = [image.sample(at) for image in moving]
        # The overlap, weights and gradients change slowly, and cost more than the rest of a pass.
        if count % stage.overlap_every == 0:
            valid = overlap(level, plan, matrix, at)
            pulls = [_Pull(view, stage, valid, spread, gather) for view in views]
            bone = _BONE_STIFFNESS * separable((moved[0] > BONE_HU) * valid, gather)
        residuals = list(map(_Pull.residual, pulls, moved))
        if count % stage.gradient_every == 0:
            curvature = reduce(torch.add, map(_Pull.linearise, pulls, residuals))
        update = elastic.step(field, reduce(torch.add, map(_Pull.force, pulls, residuals)), curvature, bone)
        # A gradient holds for about a voxel.
        field = field + update / (1 + update.square().sum(0) / level.mm**2).sqrt()
    return Image(field, nodes)
