"""What an adaptation found. `report.json` is this, as it stands."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Literal, get_args

from couchside.errors import InputError


def score_notice(commissioned: bool) -> str:
    if commissioned:
        return "Scores are estimates calibrated on this clinic's cases, not an approval."
    return "Scores are uncommissioned estimates learnt from simulated scans, not an approval."


@dataclass(frozen=True)
class Options:
    """How to adapt."""

    registration: Literal["rigid", "deformable"] = "deformable"
    refine: bool = True
    method: Literal["default", "published"] = "default"
    """`published` is Mattes mutual information followed by classic Demons."""

    def __post_init__(self) -> None:
        for name in ("registration", "method"):
            choices = get_args(Options.__annotations__[name])
            if getattr(self, name) not in choices:
                raise InputError(f"{name} must be {' or '.join(choices)}, not {getattr(self, name)!r}")


@dataclass
class StructureReport:
    """One structure of the plan. A figure is None where it does not apply or could not be had."""

    role: str
    rule: str
    """What was done: `refine`, `deform`, `rigid`, `rebuild` or `leave_out`."""
    exported_as: str | None = None
    predicted_dice: float | None = None
    dice_lower_bound: float | None = None
    threshold: float | None = None
    volume_cc: float | None = None
    plan_volume_cc: float | None = None
    seen: float | None = None
    """The share of the structure within the CBCT's field of view."""
    partial: bool = False
    volume_change: float | None = None
    """From the plan's, as a share of it, within the field of view."""
    shift_mm: list[float] | None = None
    """How far its centre lies from where rigid alignment puts it, towards left, posterior and superior."""
    doubtful_slices: list[int] = field(default_factory=list)
    """The CBCT's slices with the most expected error, worst first, counted from 0 along their normal."""
    flagged: bool = False
    reasons: list[str] = field(default_factory=list)
    failed_checks: list[str] = field(default_factory=list)
    """A short, lasting name for each reason."""
    notes: list[str] = field(default_factory=list)

    def flag(self, check: str, reason: str) -> None:
        self.flagged = True
        self.failed_checks.append(check)
        self.reasons.append(reason)


@dataclass
class RegistrationReport:
    """How well the scans were aligned. Similarities run from 0 (no likeness) to 1."""

    kind: str
    cbct_to_plan: list[list[float]]
    """The rigid part, as a 4 x 4 matrix on LPS mm."""
    rotation_degrees: float
    overlap: float
    """The share of the CBCT's tissue that the planning CT covers."""
    rigid_similarity: float
    similarity: float
    fell_back: bool = False
    jacobian_min: float = 1.0
    jacobian_max: float = 1.0
    inverse_consistency_mm: float = 0.0
    displacement_mm: float = 0.0
    """The farthest that tissue moves beyond the rigid alignment, leaving out the last 1%."""
    from_start_mm: float | None = None
    """How far the rigid alignment lies from the couch match or the shared frame of reference."""


@dataclass
class Report:
    """A case passes only if there is no reason to review it."""

    registration: RegistrationReport
    structures: dict[str, StructureReport]
    reasons: list[str]
    seconds: dict[str, float]
    models: str
    device: str
    commissioned: bool = False
    """Whether a clinic has calibrated the scores on its own cases."""

    @property
    def status(self) -> Literal["passed", "needs_review"]:
        return "needs_review" if self.reasons else "passed"

    def to_json(self) -> str:
        values = {"status": self.status, "notice": score_notice(self.commissioned), **asdict(self)}
        return json.dumps(values, indent=1, ensure_ascii=False, allow_nan=False)


@contextmanager
def timed(seconds: dict[str, float], stage: str) -> Iterator[None]:
    """Add the block's wall time to `seconds[stage]`."""
    start = time.perf_counter()
    yield
    # A GPU works behind our back: wait for it, or its time would count towards a later stage.
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    seconds[stage] = round(seconds.get(stage, 0) + time.perf_counter() - start, 3)


def case_reason(structure: str, reason: str) -> str:
    """Return a structure's reason as it stands among the case's."""
    return f"{structure}: {reason}."
