"""How a head and neck differs on the day of treatment."""

import numpy as np
import torch
from torch import Tensor

from couchside.geometry import Array, Grid
from couchside.registration.transform import Transform, rigid_matrix
from couchside.simulation.patient import Patient
from couchside.tensors import Image, gradient, grid_points, map_points, tensor

_FIELD_MM = 4.0
_SQUARINGS = 3
_CPU = torch.device("cpu")


def smooth_noise(rng: np.random.Generator, grid: Grid, scale_mm: float, *channels: int) -> Tensor:
    """Return noise of unit variance whose features are about `scale_mm` across."""
    coarse = grid.with_spacing(scale_mm)
    noise = Image(tensor(rng.standard_normal((*channels, *coarse.shape)), _CPU), coarse)
    values = noise.resize(grid).data
    return values / values.std()


def daily_motion(
    patient: Patient, rng: np.random.Generator, isocentre: Array, severity: float = 1.0
) -> Transform:
    """Return a map from the day's scan, whose origin is the isocentre, to the patient as planned.

    It joins set-up error, a bent neck, shifted shoulders, an open jaw, weight change, organs that
    shrink or swell, and a random drift of soft tissue. `severity` scales all but set-up error.
    """
    grid = Grid.spanning(isocentre - 150, isocentre + 150, _FIELD_MM)
    points = grid_points(grid, _CPU)
    hu = patient.hu.on(grid, outside=-1000).data
    bone = Image((hu > 220).float(), grid).smooth(5).data
    soft = (1 - 3 * bone).clamp(0, 1)
    spine = patient.centroids.get("SpinalCord", isocentre + [0, 20, 0])

    def turn(degrees: Array, shift_mm: Array, pivot: Array) -> Tensor:
        moved = map_points(rigid_matrix(np.radians(degrees), shift_mm, pivot), points)
        return (moved - points).movedim(-1, 0)

    velocity = torch.zeros(3, *grid.shape)
    for below_mm in (rng.uniform(10, 50), rng.uniform(60, 110)):  # two joints of the neck
        pivot = np.array([spine[0], spine[1], isocentre[2] - below_mm])
        lower = torch.sigmoid((pivot[2] - points[..., 2]) / rng.uniform(10, 25))
        velocity += lower * turn(rng.normal(0, [2.5, 1.5, 2.0]), rng.normal(0, 0.8, 3), pivot)
    body = Image((hu > -400).float(), grid).smooth(rng.uniform(7, 12)).data
    outwards = -gradient(body, grid.spacing_mm)
    patchy = 1 + 0.5 * smooth_noise(rng, grid, 70)
    velocity += rng.normal(1.5, 2) * soft * patchy * outwards / outwards.norm(dim=0).max()
    velocity += soft * rng.uniform(0.2, 1.2) * smooth_noise(rng, grid, rng.uniform(20, 35), 3)
    velocity += rng.uniform(0.2, 1.2) * smooth_noise(rng, grid, 70, 3)
    for name, shape in patient.organs.items():
        inside = Image((shape.at(points) < 0).float(), grid)
        if name == "Bone_Mandible" and inside.data.any():
            jaw = points[inside.data > 0].numpy()
            hinge = jaw[jaw[:, 2] >= np.percentile(jaw[:, 2], 95)].mean(0).astype(float)
            hinge[0] = patient.centroids[name][0]
            carried = (inside.smooth(7).data * 6).clamp(0, 1)
            velocity += carried * turn(rng.normal(0, [2.5, 0.4, 0.6]), rng.normal(0, 0.6, 3), hinge)
        elif name not in ("SpinalCord", "Brainstem") and inside.data.any():
            near = inside.smooth(6).data
            outwards = -gradient(near, grid.spacing_mm)
            swell = rng.normal(0.8, 1.0) * outwards / outwards.norm(dim=0).max()
            drift = tensor(rng.normal(0, 1.2, 3), _CPU)[:, None, None, None] * near
            velocity += soft * (swell + drift)

    # Flowing along a smooth velocity cannot fold.
    field = Image(velocity * severity / 2**_SQUARINGS, grid).smooth(3)
    for _ in range(_SQUARINGS):
        field = Image(field.data + field.sample(points + field.data.movedim(0, -1)), grid)
    shift = isocentre + rng.normal(0, 3, 3)
    matrix = rigid_matrix(np.radians(rng.normal(0, 1.5, 3)), shift, np.zeros(3))
    return Transform(matrix, Image(field.data, Grid.spanning(np.full(3, -150), np.full(3, 150), _FIELD_MM)))
