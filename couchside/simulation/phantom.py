"""A head and neck drawn from simple solids, so that the demo and the tests need no patient data.

The origin is in the pharynx, level with the angle of the jaw. Solids are approximate signed
distances in mm.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from couchside.contours.distance import FAR_MM, Shape
from couchside.geometry import AIR_HU, Grid, bounding_box
from couchside.simulation.motion import smooth_noise
from couchside.simulation.patient import Patient
from couchside.tensors import Image

Point = Sequence[float]
_VOXEL_MM = 2.0
_SIDES = {"L": 1, "R": -1}


def _union(*solids: Tensor) -> Tensor:
    return reduce(torch.minimum, solids)


def _blend(a: Tensor, b: Tensor, mm: float) -> Tensor:
    """A union with a rounded seam."""
    return torch.minimum(a, b) - (mm - (a - b).abs()).clamp_min(0) ** 2 / (4 * mm)


def _spine_y(z: float) -> float:
    """The neck's lordosis: where the vertebral bodies lie, front to back."""
    return 20 + (z + 35) ** 2 / 650


class _Studio:
    """Draws solids on a grid. Each seed gives a person of another build."""

    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self.grid = Grid.spanning((-170, -116, -160), (170, 126, 160), _VOXEL_MM)
        axes = (torch.linspace(a, b, n) for a, b, n in zip(*self.grid.bounds, self.grid.size, strict=True))
        x, y, z = (
            axis / self.rng.uniform(0.92, 1.06) + self.rng.uniform(-5, 5) * torch.sin(axis / 28)
            for axis in axes
        )
        self.x, self.y, self.z = x[None, None], y[None, :, None], z[:, None, None]
        self.hu = torch.full(self.grid.shape, float(AIR_HU))

    def egg(self, centre: Point, radii: Point, vary_mm: float = 0) -> Tensor:
        middle, size = np.array([centre, radii]) + self.rng.uniform(-vary_mm, vary_mm, (2, 3))
        x, y, z = ((axis - c) / r for axis, c, r in zip((self.x, self.y, self.z), middle, size, strict=True))
        level = (x * x + y * y + z * z).sqrt_()
        slope = ((x / size[0]) ** 2 + (y / size[1]) ** 2 + (z / size[2]) ** 2).sqrt_()
        return (level - 1).mul_(level + 1e-6).div_(slope.add_(1e-6 / size.min()))

    def tube(self, path: Sequence[Point], radius: float, tall: float = 1.0) -> Tensor:
        """A tube along a path, `tall` times as high as it is wide."""
        squared = torch.full(self.grid.shape, 30.0**2)
        for start, end in pairwise(np.array(path, float)):
            reach = (radius + 12) * np.array([1, 1, tall])
            near = [
                ((axis.flatten() > low) & (axis.flatten() < high)).nonzero()[:, 0]
                for axis, low, high in zip(
                    (self.x, self.y, self.z),
                    np.minimum(start, end) - reach,
                    np.maximum(start, end) + reach,
                    strict=True,
                )
            ]
            if not all(map(len, near)):
                continue
            i, j, k = (slice(int(index[0]), int(index[-1]) + 1) for index in near)
            x, y, z = (self.x[..., i] - start[0], self.y[:, j] - start[1], (self.z[k] - start[2]) / tall)
            along = (end - start) / [1, 1, tall]
            t = ((x * along[0] + y * along[1] + z * along[2]) / (along @ along)).clamp(0, 1)
            gap = (x - t * along[0]) ** 2 + (y - t * along[1]) ** 2 + (z - t * along[2]) ** 2
            squared[k, j, i] = torch.minimum(squared[k, j, i], gap)
        return squared.sqrt_() - radius

    def paint(self, solid: Tensor, hu: float | Tensor) -> Tensor:
        self.hu += (hu - self.hu) * (0.5 - solid / _VOXEL_MM).clamp_(0, 1)
        return solid

    def bone(self, solid: Tensor) -> Tensor:
        self.paint(solid, 950)
        self.paint(solid + 2.5, 330)
        return solid


def make_phantom(seed: int = 0) -> Patient:
    """Return a patient with nine organs, a tumour with its margins, and a body outline."""
    s = _Studio(seed)
    cranium = s.egg((0, 8, 78), (74, 94, 72), 2)
    body = _blend(cranium, s.egg((0, -27, 12), (70, 64, 68), 2), 16)
    body = _blend(body, s.egg((0, 22, -50), (62, 60, 130), 3), 16)
    body = _blend(body, s.egg((0, 36, -175), (165, 78, 78), 3), 30)
    body = _blend(body, s.tube([(0, -84, 56), (0, -96, 28)], 9), 8)
    s.paint(body, 30)
    s.paint(body + 2, -105)
    marbling = smooth_noise(s.rng, s.grid, 11)
    s.paint(body + s.rng.uniform(7, 10), 50 - 130 * (marbling - 0.7).clamp(0, 1))

    organs = _glands_and_muscles(s, body)
    organs |= _skull_and_spine(s, cranium)
    organs["Bone_Mandible"] = _jaws(s)
    _airway(s)
    tumour = s.paint(s.egg((21, -9, -3), (11, 13, 15), 1), 85)
    organs |= {"GTV": tumour, "CTV70": tumour - 5, "PTV70": tumour - 8, "Body": body}
    shapes = {}
    for name, solid in organs.items():
        near = Image(solid.clamp(-FAR_MM, FAR_MM), s.grid).crop(bounding_box((solid < 0).numpy(), 4))
        shapes[name] = Shape(near)
    return Patient(Image(s.hu, s.grid).smooth(1.0), shapes)


def _glands_and_muscles(s: _Studio, body: Tensor) -> dict[str, Tensor]:
    organs = {}
    s.paint(s.egg((0, -36, -2), (22, 30, 20), 2), 65)  # tongue
    for side, x in _SIDES.items():
        neck = s.tube([(x * 50, 32, 10), (x * 42, 12, -50), (x * 20, -14, -112)], 10)
        s.paint(torch.maximum(neck - 3, body + 2), -90)
        s.paint(torch.maximum(neck, body + 3), 60)
        s.paint(
            s.tube([(x * 27, 12, 20), (x * (26 + 3 * s.rng.random()), 6, -50), (x * 18, 8, -130)], 4.5), 130
        )
        for name, centre, radii, hu in (
            ("Parotid", (x * 51, 9, 16), (12, 17, 27), -15),
            ("Glnd_Submand", (x * 27, -17, -34), (10, 13, 14), 35),
            ("Musc_Masseter", (x * 52, -28, 12), (8, 17, 25), 70),
        ):
            organ = torch.maximum(s.egg(centre, radii, 1.5), body + 3)
            s.paint(torch.maximum(organ - 2.5, body + 2), -95)
            organs[f"{name}_{side}"] = s.paint(organ, hu)
    return organs


def _skull_and_spine(s: _Studio, cranium: Tensor) -> dict[str, Tensor]:
    base = 36 - 0.25 * s.y - s.z
    s.bone(torch.maximum(cranium + 6, base))
    s.paint(torch.maximum(cranium + 13, base + 7), 35)
    for x in _SIDES.values():
        s.bone(s.tube([(x * 30, -70, 44), (x * 55, -45, 42), (x * 60, -10, 42)], 4))
        s.paint(s.egg((x * 30, -60, 60), (17, 20, 16)), -90)
        s.paint(s.egg((x * 30, -66, 60), (11, 11, 11)), 20)
        sinus = s.egg((x * 22, -56, 30), (10, 13, 10), 3)
        s.bone(sinus - 3)
        s.paint(sinus, AIR_HU)
        s.paint(s.egg((x * 52, 28, 36), (6, 8, 9), 2), -600)  # mastoid
        s.bone(s.tube([(x * 16, -18, -132), (x * 70, -4, -126), (x * 125, 28, -130)], 6))  # clavicle
    z = 16.0
    while z > -160:
        y, twist = _spine_y(z), s.rng.uniform(-4, 4)
        ring = [(14 * np.sin(a), y + 20 - 12 * np.cos(a), z) for a in np.linspace(0, 2 * np.pi, 9)]
        wing = 24 - z / 18 + s.rng.uniform(-3, 3)
        s.bone(
            _union(
                s.tube([(-4, y, z), (4, y, z)], 8, tall=0.85),
                s.tube(ring, 3, tall=1.6),
                s.tube([(-wing, y + 9, z + twist / 2), (0, y + 4, z), (wing, y + 9, z - twist / 2)], 3.5),
                s.tube([(0, y + 32, z), (twist, y + s.rng.uniform(38, 50), z - 8)], 3.5),
            )
        )
        z -= s.rng.uniform(16, 20) - z / 50
    canal = [(0, _spine_y(z) + 20, z) for z in range(20, -181, -20)]
    stem = [(0, _spine_y(20) + 20, 20), (0, 36, 44), (0, 24, 68)]
    s.paint(_union(s.tube(canal, 8), s.tube(stem, 13)), 12)
    cord = torch.maximum(s.tube(canal, 5), s.z - 20)
    brainstem = torch.maximum(_blend(s.tube(stem, 8), s.egg((0, 26, 60), (14, 12, 16)), 5), 20 - s.z)
    return {"SpinalCord": s.paint(cord, 40), "Brainstem": s.paint(brainstem, 38)}


def _jaws(s: _Studio) -> Tensor:
    chin = s.rng.uniform(-68, -62)
    half = [(0, chin, -28), (17, chin + 6, -27), (32, -40, -22), (41, -14, -14)]
    arch = [(-x, y, z) for x, y, z in half[:0:-1]] + half
    rami = [
        s.tube([(x * 41, y, -12), (x * 43, y + 2, 14), (x * 46, y + 4, top)], 4.5)
        for x in _SIDES.values()
        for y, top in ((-13, 32), (-20, 16), (-27, 26))
    ]
    mandible = s.bone(_union(s.tube(arch, 5.5, tall=2.0), *rami))
    teeth = [(27 * np.sin(a), -34 + (chin + 34) * np.cos(a)) for a in np.linspace(-1.45, 1.45, 12)]
    s.bone(s.tube([(x, y, 13) for x, y in teeth], 4.5, tall=1.4))
    for x, y in teeth:
        if s.rng.random() > 0.12:
            s.paint(s.tube([(x, y, -12), (x, y, 5)], 3), 2800 if s.rng.random() < 0.15 else 1400)
    return mandible


def _airway(s: _Studio) -> None:
    s.bone(
        s.tube([(-17, -4, -50), (-11, -20, -52), (0, -25, -53), (11, -20, -52), (17, -4, -50)], 2.5)
    )  # hyoid
    s.paint(s.tube([(-17, 0, -72), (0, -24, -74), (17, 0, -72)], 2.2, tall=4.5), 260)  # thyroid cartilage
    bend = s.rng.uniform(-3, 3)
    s.paint(s.tube([(0, -88, 30), (0, -40, 30), (0, -4, 26), (-3, 2, -10), (bend, -4, -48)], 6.5), AIR_HU)
    s.paint(s.tube([(bend, -4, -48), (0, -7, -80)], 4.5), AIR_HU)
    s.paint(s.tube([(0, -5, -86), (bend, 14, -180)], 8), AIR_HU)
