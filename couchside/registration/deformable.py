"""Intensity-corrected Demons, with the forces of all voxels solved for together.

Classic Demons steps each voxel along its own gradient and then blurs the field, which takes
hundreds of passes. Here the same forces are gathered onto a coarser grid of nodes and balanced
against the tissue's stiffness in one linear solve, so a few passes per level are enough.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from couchside.geometry import Array, Grid
from couchside.registration.elastic import Elastic, unfold
from couchside.registration.images import BONE_HU, Scan, local_contrast, overlap
from couchside.tensors import Image, gradient, resampler, separable

_NODE_REACH = 0.55  # the Gaussian that spreads a node's value, in node spacings
_FLOOR_HU = 30.0
_BONE_STIFFNESS = 1.0


@dataclass(frozen=True)
class _Stage:
    level: int
    node_mm: float
    passes: int
    stiffness: float
    window_voxels: float
    """The patch within which intensities are corrected."""
    plan_share: float
    """Of the gradient. The mean of both scans' reaches farther; the plan's has less noise."""


_STAGES = (
    _Stage(level=0, node_mm=16, passes=10, stiffness=0.3, window_voxels=1.0, plan_share=0.5),
    _Stage(level=1, node_mm=8, passes=9, stiffness=0.2, window_voxels=1.2, plan_share=0.6),
    _Stage(level=2, node_mm=6, passes=5, stiffness=0.12, window_voxels=2.0, plan_share=1.0),
)


def register_demons(cbct: Scan, plan: Scan, matrix: Array) -> Image:
    """Return the field that, with `matrix`, takes the CBCT to the plan. It has no folds."""
    grid = cbct.levels[0].grid
    field = Image(torch.zeros(3, *grid.shape, device=cbct.finest.hu.device), grid)
    for stage in _STAGES:
        field = _run(stage, cbct, plan, matrix, field)
    return unfold(field.resize(cbct.levels[1].grid, _NODE_REACH * _STAGES[-1].node_mm))


def _run(stage: _Stage, cbct: Scan, plan: Scan, matrix: Array, start: Image) -> Image:
    level, source = cbct.levels[stage.level], plan.levels[stage.level].hu
    grid, device, points = level.grid, level.hu.device, level.hu.points()
    moving = Image(source.data, Grid(source.grid.shape, np.linalg.inv(matrix) @ source.grid.affine))
    nodes = cbct.finest.grid.with_spacing(stage.node_mm)
    elastic = Elastic(nodes, stage.stiffness, device)
    spread = resampler(nodes, grid, device, _NODE_REACH * stage.node_mm)
    gather = [weights.T * (level.mm / stage.node_mm) for weights in spread]

    def corrected(hu: Tensor, valid: Tensor) -> Tensor:
        mean, deviation = local_contrast(hu, valid, grid, stage.window_voxels * level.mm, _FLOOR_HU)
        return (hu - mean).div_(deviation)

    field = start.resize(nodes).data
    for count in range(stage.passes):
        at = separable(field, spread).movedim(0, -1).add_(points)
        hu = moving.sample(at)
        refresh = stage.level == 0 or count % 3 == 0
        if count == 0 or (refresh and level is not cbct.finest):
            valid = overlap(level, plan, matrix, at)
            fixed = corrected(level.hu.data, valid)
            bone = _BONE_STIFFNESS * separable((hu > BONE_HU) * valid, gather)
        warped = corrected(hu, valid)
        residual = warped - fixed
        if refresh:
            slope = gradient(torch.lerp(fixed, warped, stage.plan_share), grid.spacing_mm)
            # Where the scans disagree whatever the field (gas, metal, a couch), they pull little.
            squared = residual.square().mul_(valid)
            nearby = separable(separable(squared, gather), spread)
            pull = slope * (valid / nearby.mul_(1.7).add_(squared, alpha=0.3).add_(0.05))
            curvature = field.new_empty(3, *field.shape)
            for i, j in zip(*np.triu_indices(3), strict=True):
                curvature[i, j] = curvature[j, i] = separable(pull[i] * slope[j], gather) / 1.1
        update = elastic.step(field, separable(pull * residual, gather), curvature, bone)
        # A gradient holds for about a voxel.
        field = field + update / (1 + update.square().sum(0) / level.mm**2).sqrt()
    return Image(field, nodes)
