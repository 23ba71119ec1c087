"""The registration of Ma et al.'s RgDL paper, as a baseline on the same images and primitives."""

import numpy as np
import SimpleITK as sitk
import torch
from torch import Tensor

from couchside.geometry import Array, Grid, make_affine
from couchside.registration.contrast import Window
from couchside.registration.elastic import unfold
from couchside.registration.images import Scan, overlap
from couchside.tensors import Image, gradient, map_points

_MAX_PASSES = 150
_PATCH_VOXELS = 3
_SMOOTHING_VOXELS = 2.0  # the paper gives no width


def _to_itk(data: Tensor, grid: Grid) -> sitk.Image:
    image = sitk.GetImageFromArray(data.cpu().numpy())
    image.SetSpacing(grid.spacing_mm.tolist())
    image.SetOrigin(grid.affine[:3, 3].tolist())
    return image


def register_mattes(cbct: Scan, plan: Scan, start: Array) -> Array:
    """Refine a rigid matrix by Mattes mutual information and regular-step gradient descent."""
    fixed, moving = cbct.finest, plan.finest
    centre = fixed.grid.centre
    transform = sitk.Euler3DTransform(centre.tolist())
    transform.SetMatrix(start[:3, :3].ravel().tolist(), 1e-6)
    transform.SetTranslation((start[:3, :3] @ centre + start[:3, 3] - centre).tolist())
    method = sitk.ImageRegistrationMethod()
    method.SetInitialTransform(transform)
    method.SetShrinkFactorsPerLevel([4, 2, 1])
    method.SetSmoothingSigmasPerLevel([4, 2, 0])
    method.SetMetricAsMattesMutualInformation(50)
    method.SetMetricFixedMask(_to_itk(fixed.valid.byte(), fixed.grid))
    method.SetMetricSamplingStrategy(method.REGULAR)
    method.SetMetricSamplingPercentagePerLevel([1, 0.25, 0.05], seed=1)
    method.SetOptimizerAsRegularStepGradientDescent(1.0, minStep=0.01, numberOfIterations=200)
    method.SetOptimizerScalesFromPhysicalShift()
    method.Execute(_to_itk(fixed.hu.data, fixed.grid), _to_itk(moving.hu.data, moving.grid))
    return make_affine(np.reshape(transform.GetMatrix(), (3, 3)), transform.TransformPoint((0.0, 0.0, 0.0)))


def has_converged(ratios: list[float]) -> bool:
    """The published rule: the step's size, relative to the field's, no longer falls over ten passes."""
    return len(ratios) > 10 and ratios[-11] - ratios[-1] <= 1e-4


def register_classic_demons(cbct: Scan, plan: Scan, matrix: Array) -> Image:
    """Run Thirion's Demons, giving each CBCT patch the warped CT's mean and deviation every pass."""
    field = Image(
        torch.zeros(3, *cbct.levels[0].grid.shape, device=cbct.finest.hu.device), cbct.levels[0].grid
    )
    for level, moving in zip(cbct.levels, plan.levels, strict=True):
        grid, points = level.grid, level.hu.points()
        field = field.resize(grid)
        valid = overlap(level, plan, matrix, points + field.data.movedim(0, -1))
        window = Window(valid, grid, _PATCH_VOXELS * level.mm)
        contrast = window.normalise(level.hu.data, 30)
        ratios: list[float] = []
        while len(ratios) < _MAX_PASSES and not has_converged(ratios):
            warped = moving.hu.sample(map_points(matrix, points + field.data.movedim(0, -1)))
            mean, deviation = window.moments(warped, 30)
            fixed = contrast * deviation + mean
            difference, slope = (warped - fixed) * valid, gradient(fixed, np.ones(3))
            step = slope * (level.mm * difference / (slope.square().sum(0) + difference**2 + 1e-3))
            field = Image(field.data - step, grid).smooth(_SMOOTHING_VOXELS * level.mm)
            ratios.append(float(step.abs().sum() / (field.data.abs().sum() + 1e-9)))
    return unfold(field)
