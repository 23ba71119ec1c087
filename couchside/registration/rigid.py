"""Rigid registration: a global search by FFT, then Gauss-Newton from the best starts."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.fft import next_fast_len
from torch import Tensor

from couchside.errors import RegistrationError
from couchside.geometry import Array, make_affine
from couchside.registration.contrast import normalised
from couchside.registration.images import TISSUE_HU, Level, Scan
from couchside.registration.transform import rigid_matrix
from couchside.tensors import Image, gradient, tensor

_MIN_POINTS = 50
_PEAKS = 4
_TURNS = np.radians(7) * np.array([[0, 0, 0], [1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])
_FINALISTS = 3
_STAY_MARGIN = 1.25
"""How much better than a shared frame of reference another alignment must score to replace it."""


def register_rigidly(cbct: Scan, plan: Scan, start: Array | None = None) -> Array:
    """Return the CBCT-to-plan matrix.

    A `start`, such as the identity for scans in one frame of reference, is kept and refined unless
    the search finds a clearly better place.
    """
    coarse = _Matcher(cbct.levels[0], plan.levels[0], points=2500)
    starts = [rigid_matrix(turn, shift, coarse.centre) for shift in coarse.search() for turn in _TURNS]
    matrices, scores = coarse.refine(np.array(starts if start is None else [start, *starts]), 14)
    finalists = [] if start is None else [0]
    for index in np.argsort(-scores):
        if len(finalists) < _FINALISTS and all(
            coarse.apart_mm(matrices[index], matrices[i]) > 4 for i in finalists
        ):
            finalists.append(index)
    fine = _Matcher(cbct.levels[1], plan.levels[1], points=12000)
    matrices, scores = fine.refine(matrices[finalists], 14)
    best = int(scores.argmax())
    if start is not None and scores[best] < _STAY_MARGIN * scores[0]:
        best = 0
    return matrices[best]


def mirror_scores(cbct: Scan, plan: Scan, matrix: Array) -> tuple[float, float]:
    """Return the score of `matrix`, and of the best alignment near it with left and right swapped."""
    coarse = _Matcher(cbct.levels[0], plan.levels[0], points=2500)
    flip = make_affine(np.diag([-1, 1, 1]), [2 * coarse.centre[0], 0, 0])
    starts = [matrix @ flip @ rigid_matrix(turn, np.zeros(3), coarse.centre) for turn in _TURNS]
    matrices, scores = coarse.refine(np.array(starts), 14)
    fine = _Matcher(cbct.levels[1], plan.levels[1], points=6000)
    straight, mirrored = fine.refine(np.array([matrix, matrices[scores.argmax()]]), 8)[1]
    return float(straight), float(mirrored)


class _Matcher:
    """Compares the two scans at one level, after normalising each one's local contrast."""

    def __init__(self, cbct: Level, plan: Level, points: int) -> None:
        fixed = normalised(cbct)
        self.fixed = Image(fixed * cbct.valid, cbct.grid)
        self.moving = Image(torch.stack([normalised(plan) * plan.valid, plan.valid]), plan.grid)
        self.valid = cbct.valid
        near_tissue = F.max_pool3d((cbct.hu.data > TISSUE_HU).float()[None], 3, 1, 1)[0]
        interior = -F.max_pool3d(-cbct.valid[None], 3, 1, 1)[0]
        chosen = (near_tissue * interior).flatten().nonzero()[:, 0]
        if len(chosen) < _MIN_POINTS:
            raise RegistrationError("the CBCT shows too little anatomy to be registered")
        chosen = chosen[np.random.default_rng(0).permutation(len(chosen))[:points].tolist()].sort().values
        self.points = cbct.hu.points().reshape(-1, 3)[chosen]
        self.values = fixed.flatten()[chosen]
        self.centre = self.points.mean(0).cpu().numpy().astype(float)
        slope = gradient(fixed, cbct.grid.spacing_mm).flatten(1)[:, chosen].T
        arm = self.points - self.points.mean(0)
        self.slopes = torch.cat([torch.linalg.cross(arm, slope), slope], dim=1)

    def apart_mm(self, a: Array, b: Array) -> float:
        return float(
            np.linalg.norm((a - b)[:3] @ np.c_[self.fixed.grid.corners, np.ones(8)].T, axis=0).mean()
        )

    def search(self) -> list[Array]:
        """Return the best distinct shifts, out of all that leave the scans overlapping."""
        fixed, moving = self.fixed.grid, self.moving.grid
        shape = [next_fast_len(a + b, real=True) for a, b in zip(fixed.shape, moving.shape, strict=True)]

        def correlate(small: Tensor, large: Tensor) -> Tensor:
            spectrum = torch.fft.rfftn(large, shape) * torch.fft.rfftn(small, shape).conj()
            return torch.fft.irfftn(spectrum, shape)

        energy = correlate(self.valid, self.moving.data[0] ** 2).clamp_min(0)
        score = correlate(self.fixed.data, self.moving.data[0]) / (energy + 0.05 * energy.max()).sqrt()
        score = score.roll(fixed.shape, (0, 1, 2))
        shifts = []
        for _ in range(_PEAKS):
            peak = np.array(np.unravel_index(int(score.argmax()), shape))
            score[tuple(slice(max(i - 1, 0), i + 2) for i in peak)] = -torch.inf
            shifts.append(moving.to_lps(peak[::-1] - fixed.size) - fixed.to_lps(np.zeros(3)))
        return shifts

    def _sample(self, matrices: Array) -> tuple[Tensor, Tensor]:
        rows = tensor(matrices[:, :3], self.points.device)
        values, valid = self.moving.sample(self.points @ rows[..., :3].mT + rows[:, None, :, 3], 0)
        return values, (valid > 0.99).float()

    def refine(self, matrices: Array, iterations: int) -> tuple[Array, Array]:
        """Improve many matrices at once, by robust inverse-compositional steps, and score them."""
        for _ in range(iterations):
            values, valid = self._sample(matrices)
            residual = values - self.values
            weighted = (valid / (1 + (residual / 0.7) ** 2))[..., None] * self.slopes
            normal = (weighted.mT @ self.slopes).cpu().double().numpy()
            pull = (weighted.mT @ residual[..., None]).cpu().double().numpy()
            # Gradients that the scans do not share make plain steps too short.
            steps = -1.6 * np.linalg.solve(normal + 1e-3 * np.eye(6), pull)[..., 0]
            matrices = matrices @ np.array([rigid_matrix(s[:3], s[3:], self.centre) for s in steps])
        values, valid = self._sample(matrices)
        values = values * valid
        scores = values @ self.values / (values.norm(dim=1) * self.values.norm() + 1e-6)
        return matrices, scores.cpu().numpy()
