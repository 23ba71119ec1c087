"""The Dice predictor: a point-set network over a contour's surface."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from couchside.quality.evidence import POINT_FEATURES, WHOLE_FEATURES

_WIDTH = 64


class Predictor(nn.Module):
    """Estimates the surface's error at each point, and from those the contour's Dice.

    Dice is handled as `loss_level(dice)`, on which errors are of a size for good and bad contours.
    """

    margin: Tensor
    """What conformal calibration adds to the pessimistic level."""

    def __init__(self) -> None:
        super().__init__()
        self.point = nn.Sequential(
            nn.Linear(POINT_FEATURES + WHOLE_FEATURES, _WIDTH),
            nn.SiLU(),
            nn.Linear(_WIDTH, _WIDTH),
            nn.SiLU(),
        )
        self.error = nn.Linear(_WIDTH, 1)
        self.head = nn.Sequential(
            nn.Dropout(0.1),
            nn.Linear(_WIDTH + WHOLE_FEATURES, _WIDTH // 2),
            nn.SiLU(),
            nn.Linear(_WIDTH // 2, 2),
        )
        self.register_buffer("margin", torch.zeros(()))

    def forward(self, local: Tensor, whole: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the error in mm at each point, and the median and pessimistic loss levels."""
        features = self.point(torch.cat([local, whole[:, None].expand(-1, local.shape[1], -1)], dim=2))
        errors = F.softplus(self.error(features)[..., 0]) + 0.01
        adjustment, spread = self.head(torch.cat([features.mean(1), whole], dim=1)).unbind(1)
        median = errors.mean(1).log() + whole[:, 0] + adjustment
        return errors, median, median.detach() + F.softplus(spread)

    def predict(self, local: Tensor, whole: Tensor) -> tuple[Tensor, Tensor]:
        """Return the predicted Dice and its 90% lower bound."""
        _, median, pessimistic = self(local, whole)
        return dice_of(median), dice_of(torch.maximum(pessimistic + self.margin, median))


def loss_level(dice: Tensor) -> Tensor:
    return dice.clamp(0.01, 0.999).log().neg().log()


def dice_of(level: Tensor) -> Tensor:
    return level.exp().neg().exp()
