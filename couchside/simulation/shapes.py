"""Structures that follow no anatomy, as a plan's targets and optimisation helpers do."""

import numpy as np
import torch

from couchside.contours.distance import FAR_MM, Shape
from couchside.geometry import Grid
from couchside.simulation.motion import smooth_noise
from couchside.simulation.patient import Patient
from couchside.tensors import Image, grid_points, tensor


def random_shapes(patient: Patient, rng: np.random.Generator, count: int) -> dict[str, Shape]:
    """Return lumps and shells near the isocentre, from the size of a lens to that of a boost volume."""
    cpu, shapes = torch.device("cpu"), {}
    for number in range(count):
        places = tensor(patient.isocentre + rng.normal(0, 35, (50, 3)), cpu)
        centre = places[(patient.hu.sample(places, -1000) > -300).float().argmax()]
        radii = np.exp(rng.uniform(np.log(4), np.log(26)) + rng.normal(0, 0.25, 3))
        reach = 1.3 * radii + FAR_MM
        grid = Grid.spanning(centre.numpy() - reach, centre.numpy() + reach, 1.5)
        scaled = (grid_points(grid, cpu) - centre) / tensor(radii, cpu)
        distance = (scaled.norm(dim=-1) - 1 + 0.07 * smooth_noise(rng, grid, radii.mean())) * radii.mean()
        if radii.min() > 12 and rng.random() < 0.4:
            distance = torch.maximum(distance, -distance - rng.uniform(3, 8))
        shapes[f"Shape{number}"] = Shape(Image(distance.clamp(-FAR_MM, FAR_MM).float(), grid))
    return shapes
