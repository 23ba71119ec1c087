"""The Dice predictor of Bannister et al., as a baseline: a 2D network for each organ.

It sees an axial slice and the displacement field on it, and never the contour. No flag rests on it.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from couchside.contours.propagate import Contour
from couchside.geometry import AIR_HU, Grid, make_affine
from couchside.registration.align import Registration
from couchside.rulebook import without_side

SIDE = 512
_FIELD_MM = 256.0
_SLICE_STEP_MM = 6.0
_BOX_PIXELS = 4


def slice_network(side: int = SIDE) -> nn.Sequential:
    """The paper names no activations. These are ReLU."""
    left = ((side - 2) // 2 - 2) // 2 - 2
    return nn.Sequential(
        nn.Sequential(nn.Conv2d(4, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
        nn.Sequential(nn.Conv2d(32, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2)),
        nn.Sequential(nn.Conv2d(64, 128, 3), nn.BatchNorm2d(128), nn.ReLU()),
        nn.Sequential(nn.Flatten(), nn.Linear(128 * left**2, 32), nn.BatchNorm1d(32), nn.ReLU()),
        nn.Linear(32, 1),
    )


def slices_through(contour: Contour, organ: str, registration: Registration, side: int) -> Tensor:
    """Return slices of the CBCT and the field across an organ, as (slice, 4, side, side).

    A right organ's are mirrored, so that one network serves a pair.
    """
    heights, cbct = contour.shown.interior[:, 2], registration.cbct.finest.hu
    low, high = float(heights.min()), float(heights.max())
    count, pixel = int((high - low) / _SLICE_STEP_MM) + 1, _FIELD_MM / side
    size, spacing = np.array([side, side, count]), np.array([pixel, pixel, _SLICE_STEP_MM])
    centre = np.array([*cbct.grid.centre[:2], (low + high) / 2])
    grid = Grid((count, side, side), make_affine(np.diag(spacing), centre - (size - 1) / 2 * spacing))
    image, field = cbct.on(grid, outside=AIR_HU).data[None] / 1000, registration.transform.field
    slices = torch.cat([image, field.on(grid).data / 10 if field else image.new_zeros(3, *grid.shape)])
    if organ.endswith("_R"):
        slices = slices.flip(-1)
        slices[1] *= -1
    return slices.transpose(0, 1).contiguous()


class PublishedPredictor(nn.Module):
    def __init__(self, organs: Sequence[str], side: int = SIDE) -> None:
        """`organs` are without their sides. A smaller `side` lets a CPU train it."""
        super().__init__()
        self.organs, self.side, self.config = list(organs), side, {"organs": list(organs), "side": side}
        self.networks = nn.ModuleList(slice_network(side) for _ in organs)

    def network_for(self, organ: str | None) -> nn.Module | None:
        name = without_side(organ or "")
        return self.networks[self.organs.index(name)] if name in self.organs else None


def occlusion_map(network: nn.Module, one_slice: Tensor) -> Tensor:
    """Return how much the prediction changes under a black box of 4 x 4 pixels, for each place of it."""
    boxes = one_slice.shape[-1] // _BOX_PIXELS
    box_of = torch.arange(one_slice.shape[-1], device=one_slice.device) // _BOX_PIXELS
    box_of = box_of[:, None] * boxes + box_of
    black = one_slice.new_tensor([AIR_HU / 1000, 0, 0, 0])[:, None, None]
    found = [
        network(torch.where(box_of == chosen[:, None, None, None], black, one_slice))
        for chosen in torch.arange(boxes**2, device=one_slice.device).split(32)
    ]
    return (torch.cat(found) - network(one_slice[None])).view(boxes, boxes)
