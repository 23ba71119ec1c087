"""Intensity correction: views of a scan that shading and HU offsets leave alone."""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from couchside.geometry import Grid
from couchside.registration.images import Level
from couchside.tensors import Image, resampler, separable

_GAS_HU = -250  # below the surrounding tissue
_SOFT_HU = (-150, 60)
_LUMEN_HU = 30.0
_normalised: WeakKeyDictionary[Level, Tensor] = WeakKeyDictionary()


class Window:
    """Gaussian-weighted statistics of the valid voxels around each voxel.

    They are smooth, so they are gathered on a coarser grid.
    """

    def __init__(self, valid: Tensor, grid: Grid, width_mm: float) -> None:
        coarse = grid.with_spacing(max(width_mm, float(grid.spacing_mm[0])))
        self._gather = resampler(grid, coarse, valid.device, 0.85 * width_mm)
        self._spread = resampler(coarse, grid, valid.device, 0.55 * width_mm)
        self._valid = valid
        self._share = self._blur(valid).clamp_min_(1e-4)

    def _blur(self, data: Tensor) -> Tensor:
        return separable(separable(data, self._gather), self._spread)

    def mean(self, data: Tensor) -> Tensor:
        return self._blur(data * self._valid).div_(self._share)

    def moments(self, data: Tensor, floor_hu: float) -> tuple[Tensor, Tensor]:
        """Return the mean and the deviation. The floor keeps noise from counting as structure."""
        masked = data * self._valid
        mean = self._blur(masked).div_(self._share)
        variance = self._blur(masked.mul_(data)).div_(self._share).addcmul_(mean, mean, value=-1)
        return mean, variance.clamp_min_(0).add_(floor_hu**2).sqrt_()

    def normalise(self, data: Tensor, floor_hu: float) -> Tensor:
        """Return the data in local standard deviations from the local mean."""
        mean, deviation = self.moments(data, floor_hu)
        return torch.sub(data, mean, out=mean).div_(deviation)


def normalised(level: Level) -> Tensor:
    """Return the level's local contrast, which is kept for as long as the level lives."""
    if level not in _normalised:
        _normalised[level] = Window(level.valid, level.grid, 2 * level.mm).normalise(level.hu.data, 20.0)
    return _normalised[level]


def soft_tissue_levels(finest: Level) -> list[Level]:
    """Return the two coarser levels of a view with gas filled in, and bone and contrast dimmed.

    Gas and contrast agent come and go between scans. Being so strong, they hide the edges between
    fat and organs, which last.
    """
    hu = finest.hu.data
    tissue = finest.valid * (hu > -450) * (hu < 300)
    relative = hu - Window(tissue, finest.grid, 16).mean(hu)
    gas = Image((relative < _GAS_HU).float(), finest.grid).smooth(1.5).data.mul_(4).clamp_(0, 1)
    soft = relative.clamp_(*_SOFT_HU).lerp_(gas.new_tensor(_LUMEN_HU), gas)
    middle = Level(Image(soft, finest.grid), finest.valid).halved(outside=0)
    return [middle.halved(outside=0), middle]
