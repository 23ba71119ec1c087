"""The two scans side by side under a transform: what refinement and quality look at."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from couchside.geometry import AIR_HU, Grid
from couchside.registration.contrast import Window, normalised
from couchside.registration.images import TISSUE_HU, Level, Scan, overlap
from couchside.registration.transform import Transform
from couchside.tensors import Image, map_points


def tone(hu: Tensor) -> Tensor:
    """Scale HU for a network: keep soft-tissue contrast, and compress air and bone."""
    return torch.asinh(hu / 100) / 2


@dataclass(frozen=True, eq=False)
class Comparison:
    """The CBCT and the warped planning CT on the CBCT's working grid, where both have data."""

    cbct: Level
    plan: Level

    @classmethod
    def of(cls, cbct: Level, plan: Scan, transform: Transform) -> "Comparison":
        displaced = cbct.hu.points()
        if transform.field is not None:
            displaced += transform.field.resize(cbct.grid).data.movedim(0, -1)
        source = next(level for level in plan.levels if round(level.mm) == round(cbct.mm))
        warped = source.hu.sample(map_points(transform.matrix, displaced), outside=AIR_HU)
        valid = overlap(cbct, plan, transform.matrix, displaced)
        return cls(Level(cbct.hu, valid), Level(Image(warped, cbct.grid), valid))

    @property
    def grid(self) -> Grid:
        return self.cbct.grid

    @property
    def valid(self) -> Tensor:
        return self.cbct.valid

    @cached_property
    def contrasts(self) -> tuple[Tensor, Tensor]:
        """The CBCT and the plan, each locally normalised."""
        return normalised(self.cbct) * self.valid, normalised(self.plan) * self.valid

    @cached_property
    def unshaded(self) -> Tensor:
        """The CBCT's HU, less its slowly varying offset from the plan in soft tissue."""
        difference = self.cbct.hu.data - self.plan.hu.data
        soft = self.valid * (self.plan.hu.data.abs() < 150) * (self.cbct.hu.data > -700)
        offset = Window(soft, self.grid, 16).mean(difference)
        # Air is not shaded as tissue is.
        return self.cbct.hu.data - offset * ((self.cbct.hu.data - AIR_HU) / 500).clamp(0, 1)

    @cached_property
    def views(self) -> Image:
        """What networks see: the CBCT's tone and contrast, then the plan's."""
        cbct, plan = self.contrasts
        return Image(torch.stack([tone(self.unshaded), cbct, tone(self.plan.hu.data), plan]), self.grid)

    def similarity(self, where: Tensor | None = None) -> float:
        """Return the correlation of local contrast in the patient, or in `where`: 1 if alike."""
        if where is None:
            where = torch.maximum(self.cbct.hu.data, self.plan.hu.data) > TISSUE_HU
        a, b = (contrast * where for contrast in self.contrasts)
        return float((a * b).sum() / (a.norm() * b.norm() + 1e-6))
