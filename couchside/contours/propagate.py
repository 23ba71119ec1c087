"""Carry a plan's shape onto the CBCT's own planes."""

from dataclasses import dataclass

import numpy as np
import torch

from couchside.contours.distance import Shape
from couchside.geometry import enclosing_box
from couchside.refinement.correction import Correction
from couchside.registration.field_of_view import FieldOfView
from couchside.registration.transform import Transform
from couchside.tensors import Image

_MAX_PIXEL_MM = 1.5
_READ_MM = 3.0  # the predictor looks no farther from a surface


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
    room = shape.distance.grid if correction else shape.surroundings(_READ_MM)
    box = transform.reach(room, view.grid, margin_mm=1)
    if box is None:
        return None
    if correction and (grown := Transform(np.eye(4)).reach(correction.extent, view.grid, margin_mm=0)):
        box = enclosing_box(box, grown)
    pixel = min(shape.pixel_mm, _MAX_PIXEL_MM)
    grid = view.grid.crop(box).with_spacing([pixel, pixel, view.grid.spacing_mm[2]])
    whole = Image(transform.pull(shape.distance, grid), grid)
    return cut_to_view(correction.apply(whole) if correction else whole, view, correction)


def cut_to_view(whole: Image, view: FieldOfView, correction: Correction | None = None) -> Contour | None:
    """Return the contour of a signed distance on the CBCT's planes, or None if none of it is in view."""
    shown = Shape(
        Image(torch.maximum(whole.data, view.depth_on(whole.grid, whole.device).neg_()), whole.grid)
    )
    return Contour(Shape(whole), shown, correction) if shown.distance.data.min() < 0 else None
