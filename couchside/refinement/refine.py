"""Our refiner. It takes one structure at a time, in two stages.

The surface stage compares the two scans around any structure, and moves the surface to where the
plan's anatomy lies today. If the scans show different bones, the plan is no more than an atlas, and
the anatomy stage draws on what it has learnt of the organ in other patients. On the patient's own
plan that would do harm, however doubtful the surface: it loses the planner's way of drawing.
"""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from couchside.refinement.correction import Correction, Guide, Refiner, guarded
from couchside.refinement.network import SIZE_MULTIPLE, UNet
from couchside.refinement.patches import (
    ANATOMY_INPUTS,
    GUIDE_UNIT_MM,
    SURFACE_INPUTS,
    Patch,
    cut_patch,
    followed,
    widen,
)
from couchside.registration.align import Registration
from couchside.registration.comparison import Comparison
from couchside.registration.images import WORKING_MM
from couchside.rulebook import without_side
from couchside.tensors import Image

_UNKNOWN_SHARE = 0.5  # on an organ that it has not met, the network is no surer than the registration
_REDRAWN_MM = 2.0  # a surface that moves this far keeps none of its guide's detail


class TwoStageRefiner(Refiner):
    def __init__(self, organs: Sequence[str], met: Sequence[str] = ()) -> None:
        """The anatomy stage knows `organs`, and the surface stage has also `met` others. None has a side."""
        super().__init__()
        self.organs, self.met = list(organs), [organ for organ in met if organ not in organs]
        self.config = {"organs": self.organs, "met": self.met}
        self.surface = UNet(len(SURFACE_INPUTS), WORKING_MM)
        self.anatomy = UNet(len(ANATOMY_INPUTS), 2 * WORKING_MM, max(len(organs), 1))

    def correct(self, guides: Mapping[str, Guide], registration: Registration) -> dict[str, Correction]:
        corrections = {}
        for name, guide in guides.items():
            patch = cut_patch(guide.shape, registration.transform, registration.scans)
            if patch and (correction := self._correct(patch, guide.organ or "", registration)):
                corrections[name] = correction
        return corrections

    def follow_surface(self, patch: Patch) -> tuple[Tensor, Tensor]:
        """Return the surface stage's shift and doubt."""
        z, y, x = patch.guide.grid.shape
        padding = [side for size in (x, y, z) for side in (0, -size % SIZE_MULTIPLE)]
        shift, doubt = (
            out[0, :z, :y, :x] for out in self.surface(F.pad(patch.inputs[None], padding, "replicate"))
        )
        return shift * patch.valid, doubt

    def _correct(self, patch: Patch, organ: str, registration: Registration) -> Correction | None:
        shift, doubt = self.follow_surface(patch)
        if not registration.same_bones:
            if without_side(organ) in self.organs:
                return self._redraw(patch, shift, doubt, organ, registration.scans)
        elif registration.transform.field is None:
            # A rigid guide is far off. Once the plan has followed the first answer, a second look sees more.
            nearer = followed(patch, shift)
            refined = nearer.guide.data + nearer.steepness * self.follow_surface(nearer)[0]
            shift = (refined - patch.guide.data) / patch.steepness
        elif without_side(organ) not in (*self.organs, *self.met):
            shift = _UNKNOWN_SHARE * shift
        return guarded(
            patch.guide, torch.ones_like(shift), shift * patch.steepness, shift, doubt, patch.valid
        )

    def _redraw(
        self, patch: Patch, shift: Tensor, doubt: Tensor, organ: str, scans: Comparison
    ) -> Correction | None:
        """Run the anatomy stage on the surface stage's answer."""
        wide = widen(patch, shift, doubt, scans)
        kind = torch.tensor([self.organs.index(without_side(organ))], device=wide.device)
        further, doubt = (
            as_left(out[0], organ) for out in self.anatomy(as_left(wide.data, organ)[None], kind)
        )
        smooth = GUIDE_UNIT_MM * wide.data[ANATOMY_INPUTS.index("refined")]
        grid = wide.grid.part([-0.25] * 3, 2 * wide.grid.size, 0.5)
        further, smooth, doubt = Image(torch.stack([further, smooth, doubt]), wide.grid).resize(grid).data
        fine = Image(torch.stack([patch.guide.data, patch.steepness, shift]), patch.guide.grid)
        guide, steepness, shift = fine.resize(grid).data
        keep = (1 - further.abs() / _REDRAWN_MM).clamp_min(0)
        change = steepness * (further + torch.lerp(smooth, shift, keep))
        valid = Image(scans.valid, scans.grid).on(grid, outside=0).data
        return guarded(Image(guide, grid), keep, change, shift + further, doubt.clamp_min(0.05), valid)


def as_left(data: Tensor, organ: str) -> Tensor:
    """Mirror a right organ, so that the anatomy stage learns both sides as one."""
    return data.flip(-1) if organ.endswith("_R") else data
