"""What a refiner is asked, what it answers, and the guards that every answer passes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from couchside.contours.distance import Shape
from couchside.geometry import Grid, bounding_box
from couchside.morphology import label
from couchside.registration.align import Registration
from couchside.tensors import Image

MIN_AGREEMENT = 0.3
"""The Dice with its guide below which a refiner has found something else, such as the other side."""


@dataclass(frozen=True, eq=False)
class Guide:
    shape: Shape
    """On the planning CT."""
    organ: str | None


@dataclass(frozen=True, eq=False)
class Correction:
    """The refined signed distance is `keep * guide + change`."""

    keep_and_change: Image
    shift: Image
    """How far the surface moved inwards, in mm."""
    doubt: Image
    """The error in mm that the refiner expects to have left."""
    extent: Grid
    """Holds all that the correction adds to the guide."""

    def apply(self, guide: Image) -> Image:
        keep, change = self.keep_and_change.sample(guide.points())
        return Image(change.addcmul_(keep, guide.data), guide.grid)


class Refiner(nn.Module):
    """`config` holds the arguments that make the same network again."""

    config: dict[str, Any]

    def correct(self, guides: Mapping[str, Guide], registration: Registration) -> dict[str, Correction]:
        """Return a correction for each guide that this refiner can improve."""
        raise NotImplementedError


def guarded(
    guide: Image, keep: Tensor, change: Tensor, shift: Tensor, doubt: Tensor, valid: Tensor
) -> Correction | None:
    """Return the correction without what would do harm, or None if the guide is safer.

    A refiner may reshape its guide where the scans have data. It may not add a separate piece.
    """
    grid, before = guide.grid, guide.data < 0
    # The rim is left alone too, as its values continue beyond the grid.
    free = F.pad(valid[1:-1, 1:-1, 1:-1], [1] * 6) > 0.5
    keep, change = torch.where(free, keep, 1), torch.where(free, change, 0)
    pieces = label(keep * guide.data + change < 0)
    shared = torch.bincount(pieces[before], minlength=int(pieces.max()) + 1)
    stray = (shared[pieces] == 0) & (pieces > 0)
    if stray.any():
        around = F.max_pool3d(stray[None].float(), 3, 1, 1)[0].bool()
        keep, change = torch.where(around, 1, keep), torch.where(around, change.clamp_min(0), change)
    after = (keep * guide.data + change < 0) & free
    agreement = 2 * (before & after).sum() / ((before & free).sum() + after.sum())
    if not (agreement >= MIN_AGREEMENT and change.isfinite().all()):
        return None
    extent = grid.crop(bounding_box(after.cpu().numpy(), 2))
    return Correction(
        Image(torch.stack([keep, change]), grid), Image(shift * free, grid), Image(doubt, grid), extent
    )
