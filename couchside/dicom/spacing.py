"""Tell missing slices from a protocol whose spacing changes along the scan."""

import numpy as np

from couchside.errors import IncompleteSeriesError, InputError
from couchside.geometry import Array

TOLERANCE_MM = 0.15  # scanners round positions to as little as 0.1 mm
_GAP = 1.7  # times the usual step


def require_no_gap(heights_mm: Array, thicknesses_mm: Array, numbers: Array) -> None:
    """Raise if slices, sorted by height, leave a gap.

    A step is a gap if it is about twice what is usual for slices of that thickness, or twice its
    neighbours, unless it is one of a run of equal steps between consecutive instance numbers.
    """
    steps = np.diff(heights_mm)
    if steps.min() < 0.01:
        raise InputError("two different slices lie at the same position")
    usual = _usual_steps(steps, thicknesses_mm.round(1))
    wider, narrower = np.maximum(usual[:-1], usual[1:]), np.minimum(usual[:-1], usual[1:])
    counted = np.abs(np.diff(numbers))
    repeats = np.abs(np.diff(steps)) < TOLERANCE_MM
    protocol = (counted == 1) & (np.r_[repeats, False] | np.r_[False, repeats])
    beside = np.array([np.r_[0, steps[:-1]], np.r_[steps[1:], 0]])
    # A jump in the instance numbers shows a gap that is too narrow to tell from a change of spacing.
    room = (steps > 1.25 * narrower + TOLERANCE_MM) | (np.abs(steps - counted * beside) < TOLERANCE_MM).any(0)
    skipped = (counted > 1) & (np.median(counted) == 1) & room
    wider = np.where(steps > _GAP * beside.max(0), np.minimum(beside.max(0), wider), wider)
    gaps = skipped | ((steps > _GAP * wider) & ~protocol)
    if gaps.any():
        missing = np.maximum(np.rint(steps / wider) - 1, 1)[gaps].sum()
        widest = np.argmax(steps * gaps)
        raise IncompleteSeriesError(
            f"the series has gaps: {missing:.0f} missing, "
            f"with up to {steps[widest]:.1f} mm between slices that are {wider[widest]:.1f} mm apart"
        )


def _usual_steps(steps: Array, thicknesses: Array) -> Array:
    """Return for each slice the step between slices of its thickness, when none is missing."""
    usual = np.empty(len(thicknesses))
    for thickness in np.unique(thicknesses):
        alike = thicknesses == thickness
        own = steps[alike[:-1] & alike[1:]]
        step = np.median(own) if len(own) else thickness or np.median(steps)
        # Where most steps are gaps, they are multiples of a shorter one that fits the thickness.
        least = own[own > 0.45 * thickness].min(initial=step)
        if np.abs(own / least - np.rint(own / least)).max(initial=0) < 0.15:
            step = least
        near = own[np.abs(own - step) < 0.25 * step]
        usual[alike] = np.median(near) if len(near) else step
    return usual
