"""Intensity-corrected Demons, with the forces of all voxels solved for together.

Classic Demons steps each voxel along its own gradient and then blurs the field, which takes
hundreds of passes. Here the same forces are gathered onto a coarser grid of nodes and balanced
against the tissue's stiffness in one linear solve, so a few passes per level are enough, and the
coarsest level finds motion of some 30 mm.
"""

from dataclasses import dataclass

import numpy as np
import torch

from couchside.geometry import Array
from couchside.registration.contrast import Window, soft_tissue_levels
from couchside.registration.elastic import Elastic, unfold
from couchside.registration.images import BONE_HU, Level, Scan, overlap
from couchside.registration.transform import Transform
from couchside.tensors import Image, gradient, resampler, separable

_NODE_REACH = 0.55  # the Gaussian that spreads a node's value, in node spacings
_BONE_STIFFNESS = 2.0
_UNMATCHED = 5.0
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


_STAGES = (  # one for each level of a scan
    _Stage(node_mm=16, passes=10, stiffness=0.3, window_voxels=1.0, plan_share=0.5),
    _Stage(node_mm=9, passes=9, stiffness=0.2, window_voxels=1.2, plan_share=0.6),
    _Stage(node_mm=7, passes=4, stiffness=0.12, window_voxels=2.0, plan_share=1.0),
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


def _run(stage: _Stage, views: list[_View], plan: Scan, matrix: Array, start: Image) -> Image:
    level, nodes, field = views[0].cbct, start.grid, start.data
    grid, points = level.grid, level.hu.points()
    moving = [view.plan.hu.seen_through(matrix) for view in views]
    elastic = Elastic(nodes, stage.stiffness, field.device)
    spread = resampler(nodes, grid, field.device, _NODE_REACH * stage.node_mm)
    gather = [weights.T * (level.mm / stage.node_mm) for weights in spread]
    pulls = [field] * len(views)
    for count in range(stage.passes):
        at = separable(field, spread).movedim(0, -1).add_(points)
        values = [image.sample(at) for image in moving]
        # Weights and gradients change slowly, and cost more than the rest of a pass.
        refresh = stage is _STAGES[0] or count % 3 == 0
        if count == 0 or (count % 3 == 0 and stage is not _STAGES[-1]):
            valid = overlap(level, plan, matrix, at)
            windows = [Window(valid, grid, view.window_voxels * level.mm) for view in views]
            fixed = [w.normalise(v.cbct.hu.data, v.floor_hu) for w, v in zip(windows, views, strict=True)]
            bone = _BONE_STIFFNESS * separable((values[0] > BONE_HU) * valid, gather)
        if refresh:
            curvature = field.new_zeros(3, *field.shape)
        force = torch.zeros_like(field)
        for k, view in enumerate(views):
            residual = windows[k].normalise(values[k], view.floor_hu).sub_(fixed[k])
            if refresh:
                slope = gradient(fixed[k].add(residual, alpha=stage.plan_share), grid.spacing_mm)
                # Where the scans disagree whatever the field (gas, metal, a couch), they pull little.
                squared = residual.square().mul_(valid)
                nearby = 1.7 * separable(squared, gather)
                if stage.plan_share < 1:
                    # An edge that the plan lacks would pull for ever, through the CBCT's gradient.
                    surplus = -residual * (2 * fixed[k] + residual) * valid
                    nearby += _UNMATCHED * separable(surplus, gather).clamp_min_(0)
                doubt = separable(nearby, spread).add_(squared, alpha=0.3)
                pulls[k] = slope * torch.div(valid, doubt.add_(view.noise), out=doubt)
                for i, j in zip(*np.triu_indices(3), strict=True):
                    curvature[i, j] += view.weight / 1.1 * separable(pulls[k][i] * slope[j], gather)
                    curvature[j, i] = curvature[i, j]
            force += view.weight * separable(pulls[k] * residual, gather)
        update = elastic.step(field, force, curvature, bone)
        # A gradient holds for about a voxel.
        field = field + update / (1 + update.square().sum(0) / level.mm**2).sqrt()
    return Image(field, nodes)
