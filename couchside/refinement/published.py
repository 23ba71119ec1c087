"""The network of Ma et al.: one U-Net for each kind of guidance, with a channel for each organ."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from couchside.contours.distance import FAR_MM, Shape
from couchside.geometry import AIR_HU, Grid, bounding_box, make_affine
from couchside.refinement.correction import Correction, Guide, Refiner, guarded
from couchside.refinement.layers import Conv3d, convolution, low_precision
from couchside.registration.align import Registration
from couchside.registration.images import Scan
from couchside.tensors import Image

ORGANS = (
    *("Bone_Mandible", "Parotid_L", "Parotid_R"),
    *("Glnd_Submand_L", "Glnd_Submand_R", "Musc_Masseter_L", "Musc_Masseter_R"),
)
WIDTH = 32
GUIDANCES = ("rigid", "deformable")
_SIZE = np.array([128, 128, 64])
_SPACING_MM = np.array([2.04, 2.04, 1.99])
_LEVELS = 4
_RARE_LOGIT = -4.0


def _block(before: int, after: int) -> nn.Sequential:
    return nn.Sequential(convolution(before, after), convolution(after, after))


class PublishedUNet(nn.Module):
    """Maps the CBCT and a mask per organ to logits for the background and each organ."""

    def __init__(self, organs: int = len(ORGANS), width: int = WIDTH) -> None:
        super().__init__()
        widths = [width * 2**level for level in range(_LEVELS + 1)]
        self.down = nn.ModuleList(_block(*pair) for pair in pairwise([1 + organs, *widths[:-1]]))
        self.bottom = _block(*widths[-2:])
        self.enlarge = nn.ModuleList(nn.ConvTranspose3d(2 * w, w, 2, 2) for w in widths[-2::-1])
        self.up = nn.ModuleList(_block(2 * w, w) for w in widths[-2::-1])
        self.head = Conv3d(width, 1 + organs, 1)
        # Nearly every voxel is background. Soft Dice would take thousands of steps to find that out.
        assert self.head.bias is not None
        nn.init.constant_(self.head.bias[1:], _RARE_LOGIT)

    def forward(self, x: Tensor) -> Tensor:
        with low_precision(x.device):
            x, skips = x.contiguous(memory_format=torch.channels_last_3d), []
            for block in self.down:
                skips.append(block(x))
                x = torch.max_pool3d(skips[-1], 2)
            x = self.bottom(x)
            for enlarge, block in zip(self.enlarge, self.up, strict=True):
                x = block(torch.cat([skips.pop(), enlarge(x)], dim=1))
            return self.head(x).float()


def slab(cbct: Scan, coarsen: int = 1) -> Grid:
    """Return the network's grid: the top of the scan, about its axis, along the LPS axes."""
    size, spacing = _SIZE // coarsen, _SPACING_MM * coarsen
    scan = cbct.field_of_view.grid
    origin = scan.centre - (size - 1) / 2 * spacing
    origin[2] = scan.centre[2] + scan.size[2] * scan.spacing_mm[2] / 2 - (size[2] - 0.5) * spacing[2]
    return Grid(tuple(size[::-1].tolist()), make_affine(np.diag(spacing), origin))


def network_input(shapes: Sequence[Shape | None], registration: Registration, grid: Grid) -> Tensor:
    """Return the CBCT and each propagated mask, which is empty for an organ that the plan lacks."""
    hu = registration.cbct.finest.hu.on(grid, outside=AIR_HU).data
    channels = torch.cat([hu[None] / 1000, hu.new_zeros(len(shapes), *grid.shape)])
    for mask, shape in zip(channels[1:], shapes, strict=True):
        if shape and (box := registration.transform.reach(shape.distance.grid, grid, 1)):
            mask[box] = registration.transform.pull(shape.distance, grid.crop(box)) < 0
    return channels


class PublishedRefiner(Refiner):
    trained: Tensor
    """Whether any training patient had each organ. One that none had is left alone."""

    def __init__(self, organs: Sequence[str] = ORGANS, width: int = WIDTH, coarsen: int = 1) -> None:
        """A smaller `width`, and voxels `coarsen` times the size, let a CPU train it."""
        super().__init__()
        self.organs, self.coarsen = list(organs), coarsen
        self.config = {"organs": self.organs, "width": width, "coarsen": coarsen}
        self.networks = nn.ModuleDict({kind: PublishedUNet(len(organs), width) for kind in GUIDANCES})
        self.register_buffer("trained", torch.ones(len(organs), dtype=torch.bool))

    def unet(self, guidance: str) -> PublishedUNet:
        return cast(PublishedUNet, self.networks[guidance])

    def correct(self, guides: Mapping[str, Guide], registration: Registration) -> dict[str, Correction]:
        known = [organ for organ, trained in zip(self.organs, self.trained.tolist(), strict=True) if trained]
        names = {guide.organ: name for name, guide in guides.items() if guide.organ in known}
        shapes = [guides[names[organ]].shape if organ in names else None for organ in self.organs]
        grid = slab(registration.cbct, self.coarsen)
        inputs = network_input(shapes, registration, grid)
        logits = self.unet(registration.report.kind)(inputs[None])[0]
        logits[1:][~inputs[1:].flatten(1).any(1)] = -torch.inf  # an organ with no guide cannot win
        corrections = {}
        for channel, (organ, shape) in enumerate(zip(self.organs, shapes, strict=True), 1):
            if shape and inputs[channel].any():
                distance = Image(margin_mm(logits, channel), grid)
                correction = _replacing(shape, distance, inputs[channel] > 0, registration)
                if correction:
                    corrections[names[organ]] = correction
        return corrections


def margin_mm(logits: Tensor, channel: int) -> Tensor:
    """Return a stand-in for a signed distance, which is negative exactly where the channel wins."""
    shares = logits.softmax(0)
    own, shares[channel] = shares[channel].clone(), 0
    return FAR_MM / 2 * (shares.amax(0) - own)


def _replacing(shape: Shape, distance: Image, mask: Tensor, registration: Registration) -> Correction | None:
    """Return the correction that puts the network's answer in the guide's place, within the slab."""
    found = distance.crop(bounding_box(((distance.data < 0) | mask).cpu().numpy(), 3))
    guide = Image(registration.transform.pull(shape.distance, found.grid), found.grid)
    valid = (registration.cbct.field_of_view.depth_mm(found.points()) > 0).float()
    doubt = (FAR_MM / 2 - found.data.abs()).clamp_min(0.05)
    return guarded(guide, torch.zeros_like(valid), found.data, found.data - guide.data, doubt, valid)
