"""The refiner's U-Net."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

INPUTS = ("cbct", "plan", "contrast_difference", "normal_flow", "guide", "valid")
WIDTHS = (16, 32, 48, 64)
SIZE_MULTIPLE = 2 ** (len(WIDTHS) - 1)


def _convolution(before: int, after: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv3d(before, after, 3, stride, 1, bias=False), nn.BatchNorm3d(after), nn.ReLU(inplace=True)
    )


class Refiner(nn.Module):
    """Maps `INPUTS` to how far the surface should move inwards, and the doubt left, both in mm.

    Untrained, it moves nothing.
    """

    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList(
            nn.Sequential(_convolution(before, after, 2 if level else 1), _convolution(after, after))
            for level, (before, after) in enumerate(pairwise((len(INPUTS), *WIDTHS)))
        )
        self.narrow = nn.ModuleList(nn.Conv3d(wide, narrow, 1) for narrow, wide in pairwise(WIDTHS))
        self.up = nn.ModuleList(_convolution(width, width) for width in WIDTHS[:-1])
        self.head = nn.Conv3d(WIDTHS[0], 2, 1)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = x.contiguous(memory_format=torch.channels_last_3d)
        skips = []
        for block in self.down:
            x = block(x)
            skips.append(x)
        for level in reversed(range(len(self.up))):
            x = self.up[level](skips[level] + F.interpolate(self.narrow[level](x), scale_factor=2))
        shift, doubt = self.head(x).float().unbind(1)
        return 2 * shift, F.softplus(doubt) + 0.05
