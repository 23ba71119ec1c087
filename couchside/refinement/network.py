"""The U-Net that both stages of our refiner use."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from couchside.refinement.layers import convolution, low_precision

WIDTHS = (16, 32, 48, 64)
SIZE_MULTIPLE = 2 ** (len(WIDTHS) - 1)


class UNet(nn.Module):
    """Maps images to how far a surface should move inwards, and the doubt left, both in mm.

    Untrained, it moves nothing. With `kinds`, it is also told which of that many organs it sees.
    """

    def __init__(self, inputs: int, voxel_mm: float, kinds: int = 0) -> None:
        super().__init__()
        self.voxel_mm = voxel_mm
        self.down = nn.ModuleList(
            nn.Sequential(convolution(before, after, 2 if level else 1), convolution(after, after))
            for level, (before, after) in enumerate(pairwise((inputs, *WIDTHS)))
        )
        self.narrow = nn.ModuleList(nn.Conv3d(wide, narrow, 1) for narrow, wide in pairwise(WIDTHS))
        self.up = nn.ModuleList(convolution(width, width) for width in WIDTHS[:-1])
        self.head = nn.Conv3d(WIDTHS[0], 2, 1)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)
        self.gains = nn.Parameter(torch.zeros(kinds, sum(WIDTHS))) if kinds else None

    def forward(self, x: Tensor, kinds: Tensor | None = None) -> tuple[Tensor, Tensor]:
        gains = (
            None if self.gains is None else (1 + 3 * self.gains[kinds, :, None, None, None]).split(WIDTHS, 1)
        )
        with low_precision(x.device):
            x = x.contiguous(memory_format=torch.channels_last_3d)
            skips = []
            for level, block in enumerate(self.down):
                x = block(x)
                x = x if gains is None else x * gains[level].to(x.dtype)
                skips.append(x)
            for level in reversed(range(len(self.up))):
                x = self.up[level](skips[level] + F.interpolate(self.narrow[level](x), scale_factor=2))
            shift, doubt = self.head(x).float().unbind(1)
        return self.voxel_mm * shift, F.softplus(doubt) + 0.05
