"""Image a patient as a planning CT or a CBCT would."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from couchside.geometry import AIR_HU, Grid, Volume, make_affine
from couchside.registration.transform import Transform
from couchside.simulation.motion import smooth_noise
from couchside.simulation.patient import Patient
from couchside.structures import Structure
from couchside.tensors import Image, grid_points, tensor

POSITIONS = {"HFS": (1, 1, 1), "HFP": (-1, -1, 1), "FFS": (-1, 1, -1), "FFP": (1, -1, -1)}
_CPU = torch.device("cpu")
_RENDER_MM = 1.5  # anatomy is drawn no finer than this, and then enlarged


def scanner_grid(
    centre: Sequence[float],
    size: Sequence[int],
    spacing_mm: Sequence[float],
    position: str = "HFS",
    tilt_degrees: float = 0.0,
) -> Grid:
    """Return a scan's grid for a patient position, with a couch angle built into its axes."""
    tilt = Rotation.from_euler("y", tilt_degrees, degrees=True).as_matrix()
    axes = tilt @ np.diag(np.multiply(POSITIONS[position], spacing_mm))
    return Grid(tuple(size[::-1]), make_affine(axes, centre - axes @ (np.array(size) - 1) / 2))


def _to_volume(hu: Tensor, grid: Grid) -> Volume:
    return Volume(hu.clamp(AIR_HU, 3071).round().short().numpy(), grid)


def _render_grid(grid: Grid) -> Grid:
    fine = grid.spacing_mm[0] < _RENDER_MM
    return grid.with_spacing([_RENDER_MM, _RENDER_MM, grid.spacing_mm[2]]) if fine else grid


def _noise(rng: np.random.Generator, grid: Grid) -> Tensor:
    return torch.from_numpy(rng.standard_normal(grid.shape, dtype=np.float32))


def planning_ct(patient: Patient, grid: Grid, rng: np.random.Generator) -> tuple[Volume, list[Structure]]:
    """Return the planning CT on `grid`, and the organs as contoured on its planes."""
    hu = patient.hu.on(_render_grid(grid), outside=AIR_HU).resize(grid).data
    hu += rng.uniform(0, 12) * _noise(rng, grid) * (hu > -950)
    organs = [Structure(name, patient.outline(name, grid), roi_type="ORGAN") for name in patient.organs]
    return _to_volume(hu, grid), organs


def cone_beam_ct(
    patient: Patient, motion: Transform, grid: Grid, rng: np.random.Generator, artefacts: float = 1.0
) -> Volume:
    """Return the CBCT of the moved patient. The gantry turns about the middle of `grid`'s slices.

    `artefacts` scales lost contrast, cupping, shading, rings, streaks and noise; 1 is a usual scan.
    """
    render = _render_grid(grid)
    hu = patient.hu.sample(motion(grid_points(render, _CPU)), outside=AIR_HU)
    x, y, _ = _gantry_axes(render)
    radius = torch.hypot(x, y)
    tissue = Image((hu > -500).float(), render)
    if rng.random() < 0.5:  # a couch or head rest that the plan does not show
        shell = (y - rng.uniform(95, 120) + x**2 / rng.uniform(300, 2000)).abs() < 2
        hu = torch.where(shell & (hu < -800), rng.uniform(-600, 100), hu)
    if rng.random() < 0.3:  # gas or mucus that comes and goes
        pocket = smooth_noise(rng, render, 18) > 3.1
        hu = torch.where(pocket & (tissue.smooth(10).data > 0.7) & (hu < 100), -900 - hu.clamp_max(0), hu)
    hu = Image(hu, render).smooth(rng.uniform(0.4, 1.1)).data

    hu -= artefacts * rng.uniform(0, 0.2) * hu.clamp_min(0)
    shading = rng.normal(0, 50) - rng.uniform(0, 130) * (tissue.smooth(25).data - 0.6)
    shading += rng.uniform(10, 50) * smooth_noise(rng, render, rng.uniform(60, 160))
    shading += rng.normal(0, 0.4) * x + rng.normal(0, 0.4) * y
    shading -= rng.uniform(0, 0.4) * Image(hu.clamp_min(150) - 150, render).smooth(12).data
    rings = tensor(rng.standard_normal(512) * (rng.random(512) < 0.15), _CPU)
    shading += rng.uniform(0, 15) * rings[(radius / 1.5).long().clamp_max(511)]
    shading += _streaks(hu, x, y, rng)
    in_air = rng.uniform(0, 0.6)
    hu += artefacts * shading * (in_air + (1 - in_air) * ((hu - AIR_HU) / 1000).clamp(0, 1))
    hu += artefacts * rng.uniform(3, 15) * smooth_noise(rng, render, 4)

    hu = Image(hu, render).resize(grid).data
    hu += artefacts * rng.uniform(8, 35) / float(grid.spacing_mm[0]) ** 0.5 * _noise(rng, grid)
    x, y, z = _gantry_axes(grid)
    rim = float((grid.size * grid.spacing_mm)[:2].min()) / 2
    cone = rim * rng.uniform(0.3, 1) + (z.max() - z.abs()) * rng.uniform(5, 11)
    hu[torch.hypot(x, y) > cone.clamp_max(rim)] = AIR_HU
    return _to_volume(hu, grid)


def _gantry_axes(grid: Grid) -> tuple[Tensor, Tensor, Tensor]:
    """Return mm from the grid's centre along its own axes, shaped to broadcast."""
    x, y, z = (
        tensor((np.arange(n) - (n - 1) / 2) * mm, _CPU)
        for n, mm in zip(grid.size, grid.spacing_mm, strict=True)
    )
    return x[None, None], y[None, :, None], z[:, None, None]


def _streaks(hu: Tensor, x: Tensor, y: Tensor, rng: np.random.Generator) -> Tensor:
    """Return rays from the densest point of each slice, the stronger the denser it is."""
    peak, at = hu.flatten(1).max(1)
    dx = x - x.flatten()[at % hu.shape[2], None, None]
    dy = y - y.flatten()[at // hu.shape[2], None, None]
    angle = torch.atan2(dy, dx)
    rays = torch.zeros_like(hu)
    for count in rng.integers(2, 14, 3):
        rays += torch.cos(2 * int(count) * angle + rng.uniform(0, 2 * np.pi))
    strength = rng.uniform(0, 0.06) * (peak - 700).clamp_min(0)[:, None, None]
    return strength * rays / (1 + torch.hypot(dx, dy) / 25)
