"""The Dice predictor: a point-set network over a contour's surface."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from couchside.quality.evidence import POINT_FEATURES, WHOLE_FEATURES
from couchside.rulebook import without_side

_WIDTH = 64
_KIND_FEATURES = 4


class Predictor(nn.Module):
    """Estimates the surface's error at each point, and from those the contour's Dice.

    Dice is handled as `loss_level(dice)`, on which errors are of a size for good and bad contours.
    """

    offset: Tensor
    """What a clinic's calibration adds to the median level."""
    margin: Tensor
    """What conformal calibration adds to the pessimistic level."""

    def __init__(self, organs: Sequence[str]) -> None:
        """`organs`, without their sides, are those whose habits it learns. It scores any structure."""
        super().__init__()
        self.organs, self.config = list(organs), {"organs": list(organs)}
        self.kinds = nn.Embedding(1 + len(organs), _KIND_FEATURES)
        nn.init.zeros_(self.kinds.weight)
        whole = WHOLE_FEATURES + _KIND_FEATURES
        self.point = nn.Sequential(
            nn.Linear(POINT_FEATURES + whole, _WIDTH), nn.SiLU(), nn.Linear(_WIDTH, _WIDTH), nn.SiLU()
        )
        self.error = nn.Linear(_WIDTH, 1)
        self.head = nn.Sequential(
            nn.Dropout(0.1), nn.Linear(_WIDTH + whole, _WIDTH // 2), nn.SiLU(), nn.Linear(_WIDTH // 2, 2)
        )
        self.register_buffer("offset", torch.zeros(()))
        self.register_buffer("margin", torch.zeros(()))

    def kind_of(self, organ: str | None) -> int:
        name = without_side(organ or "")
        return 1 + self.organs.index(name) if name in self.organs else 0

    def forward(self, local: Tensor, whole: Tensor, kinds: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the error in mm at each point, and the median and pessimistic loss levels."""
        whole = torch.cat([whole, self.kinds(kinds)], dim=1)
        features = self.point(torch.cat([local, whole[:, None].expand(-1, local.shape[1], -1)], dim=2))
        errors = F.softplus(self.error(features)[..., 0]) + 0.01
        adjustment, spread = self.head(torch.cat([features.mean(1), whole], dim=1)).unbind(1)
        median = errors.mean(1).log() + whole[:, 0] + adjustment
        return errors, median, median.detach() + F.softplus(spread)

    def predict(self, local: Tensor, whole: Tensor, kinds: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the predicted Dice, its 90% lower bound, and the error in mm at each point."""
        errors, median, pessimistic = self(local, whole, kinds)
        median = median + self.offset
        return dice_of(median), dice_of(torch.maximum(pessimistic + self.margin, median)), errors


def loss_level(dice: Tensor) -> Tensor:
    return dice.clamp(0.01, 0.999).log().neg().log()


def dice_of(level: Tensor) -> Tensor:
    return level.exp().neg().exp()
