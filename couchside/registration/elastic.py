"""The stiffness of the tissue: solve for a smooth update of the field, and keep it from folding."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.fft import dct
from torch import Tensor

from couchside.geometry import Grid
from couchside.registration.transform import jacobian
from couchside.tensors import Image, separable, tensor

_BENDING_MM = 10.0
_ITERATIONS = 6
MIN_JACOBIAN = 0.15


class Elastic:
    """Stretching and bending energy on a grid of nodes, plus strain energy where there is bone.

    The first two are diagonal in a cosine basis, which therefore preconditions the solver. They
    also carry the field smoothly into places where the images say nothing.
    """

    def __init__(self, nodes: Grid, stiffness: float, device: torch.device) -> None:
        self.nodes = nodes
        mm = float(nodes.spacing_mm[0])
        self.to_waves = [tensor(dct(np.eye(n), norm="ortho", axis=0), device) for n in nodes.shape]
        self.from_waves = [matrix.T.contiguous() for matrix in self.to_waves]
        self.slopes = [tensor(np.gradient(np.eye(n), mm, axis=0), device) for n in nodes.shape]
        z, y, x = (tensor(2 - 2 * np.cos(np.pi * np.arange(n) / n), device) for n in nodes.shape)
        squared = (z[:, None, None] + y[:, None] + x) / mm**2
        self.spectrum = stiffness * (squared + (_BENDING_MM * squared) ** 2) + 1e-7

    def _strain_force(self, field: Tensor, bone: Tensor) -> Tensor:
        along_z, along_y, along_x = self.slopes
        slopes = torch.stack(
            [field @ along_x.T, along_y @ field, (along_z @ field.flatten(-2)).view_as(field)]
        )
        x, y, z = (slopes + slopes.transpose(0, 1)).mul_(bone)
        return x @ along_x + along_y.T @ y + (along_z.T @ z.flatten(-2)).view_as(field)

    def step(self, field: Tensor, force: Tensor, curvature: Tensor, bone: Tensor) -> Tensor:
        """Return the Gauss-Newton update, by conjugate gradients.

        `force` (3, z, y, x) and `curvature` (3, 3, z, y, x) are the image cost's derivatives.
        """
        residual = -separable(force + self._strain_force(field, bone), self.to_waves)
        residual -= self.spectrum * separable(field, self.to_waves)
        scale = 1 / (self.spectrum + curvature[0, 0].mean() + 1e-6)
        update, direction = torch.zeros_like(residual), residual * scale
        energy = (residual * direction).sum()
        for _ in range(_ITERATIONS):
            trial = separable(direction, self.from_waves)
            response = self._strain_force(trial, bone)
            for column, part in zip(curvature, trial, strict=True):  # it is symmetric
                response.addcmul_(column, part)
            response = separable(response, self.to_waves).addcmul_(self.spectrum, direction)
            length = energy / (direction * response).sum().clamp_min(1e-20)
            update.addcmul_(direction, length)
            residual.addcmul_(response, -length)
            scaled = residual * scale
            previous, energy = energy, (residual * scaled).sum()
            direction = scaled.addcmul_(direction, energy / previous.clamp_min(1e-20))
        return separable(update, self.from_waves)


def unfold(field: Image) -> Image:
    """Smooth the field around any node whose Jacobian is below `MIN_JACOBIAN`, until none is."""
    mm = float(field.grid.spacing_mm[0])
    attempt = 0
    while (tight := jacobian(field) < MIN_JACOBIAN).any():
        # The smoothing widens each time, so the field ends constant at the worst.
        attempt += 1
        sigma_mm = mm * 1.15**attempt
        near = Image(F.max_pool3d(tight[None].float(), 3, 1, 1)[0], field.grid).smooth(sigma_mm).data
        share = (2 * near / near.max()).clamp_(0, 1)
        field = Image(torch.lerp(field.data, field.smooth(sigma_mm).data, share), field.grid)
    return field
