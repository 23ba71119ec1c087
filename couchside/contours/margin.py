"""Grow a contour by a margin, as a planning system makes a PTV from a CTV."""

import numpy as np
import torch
import torch.nn.functional as F

from couchside.contours.distance import FAR_MM
from couchside.contours.propagate import Contour, cut_to_view
from couchside.morphology import distance_outside
from couchside.registration.field_of_view import FieldOfView
from couchside.tensors import Image

_APART_MM = 1e4  # between slices, so that each is measured alone


def grow(parent: Contour, margin_mm: float, view: FieldOfView) -> Contour | None:
    """Return all that lies within the margin of the parent, whose slices count as slabs."""
    source = parent.whole.distance
    pixel, _, slice_mm = source.grid.spacing_mm
    room = np.ceil(margin_mm / source.grid.spacing_mm).astype(int) + 2
    grid = source.grid.part(-room, source.grid.size + 2 * room)
    near = F.pad(source.data, room.repeat(2).tolist(), value=FAR_MM)
    # The nearest inside pixel lies a little within the outline. Beside it, the parent's distance is exact.
    far = distance_outside(near < 0, (_APART_MM, pixel, pixel)) - 0.3 * pixel
    in_plane = torch.where(far < pixel, near, far)
    grown = in_plane - margin_mm
    for step in range(1, room[2]):
        if (rise := (step - 0.5) * slice_mm) < margin_mm:
            cap = in_plane - float(np.sqrt(margin_mm**2 - rise**2))
            grown[step:] = torch.minimum(grown[step:], cap[:-step])
            grown[:-step] = torch.minimum(grown[:-step], cap[step:])
    return cut_to_view(Image(grown.clamp_(-FAR_MM, FAR_MM), grid), view)
