"""Carry a plan's shape onto the CBCT's own planes."""

from dataclasses import dataclass

import torch

from couchside.contours.distance import Shape
from couchside.refinement.refine import Correction
from couchside.registration.field_of_view import FieldOfView
from couchside.registration.transform import Transform
from couchside.tensors import Image

_MAX_PIXEL_MM = 1.5
_GROWTH_MM = 8.0  # room for refinement


@dataclass(frozen=True, eq=False)
class Contour:
    """Today's structure. `whole` runs on past the field of view, and `shown` is cut by it."""

    whole: Shape
    shown: Shape
    correction: Correction | None


def seen_share(shape: Shape, transform: Transform, view: FieldOfView) -> float:
    """Return the share of a plan's shape that lands in the CBCT's field of view."""
    return float((view.depth_mm(transform.inverse(shape.interior)) > 0).float().mean())


def propagate(
    shape: Shape, transform: Transform, view: FieldOfView, correction: Correction | None = None
) -> Contour | None:
    """Return the shape on the planes of `view`'s grid, or None if none of it is in view."""
    box = transform.reach(shape.distance.grid, view.grid, _GROWTH_MM if correction else 1.0)
    if box is None:
        return None
    pixel = min(shape.pixel_mm, _MAX_PIXEL_MM)
    grid = view.grid.crop(box).with_spacing([pixel, pixel, view.grid.spacing_mm[2]])
    whole = Image(transform.pull(shape.distance, grid), grid)
    if correction is not None:
        whole.data.add_(correction.change.sample(whole.points(), outside=0))
    shown = Shape(Image(torch.maximum(whole.data, view.depth_on(grid, whole.device).neg_()), grid))
    return Contour(Shape(whole), shown, correction) if shown.distance.data.min() < 0 else None
