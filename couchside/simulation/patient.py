"""A patient whose anatomy is known everywhere."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from couchside.contours.distance import Shape
from couchside.contours.trace import trace
from couchside.geometry import Array, Grid
from couchside.registration.transform import Transform
from couchside.tensors import Image, grid_points

_TRACE_MM = 1.0


@dataclass(frozen=True, eq=False)
class Patient:
    """HU on a grid along the LPS axes, and each organ's true shape."""

    hu: Image
    organs: dict[str, Shape]

    @cached_property
    def centroids(self) -> dict[str, Array]:
        return {
            name: shape.distance.points()[shape.distance.data < 0].mean(0).numpy().astype(float)
            for name, shape in self.organs.items()
        }

    @property
    def isocentre(self) -> Array:
        """The middle of the organs that lie in the head."""
        head = [point for name, point in self.centroids.items() if name not in ("SpinalCord", "Esophagus")]
        return np.mean(head, axis=0) if head else self.hu.grid.centre

    def outline(self, name: str, scan: Grid, motion: Transform | None = None) -> list[Array]:
        """Return an organ's true loops on a scan's planes. `motion` maps the scan to the patient."""
        motion = motion or Transform(np.eye(4))
        shape = self.organs[name]
        box = motion.reach(shape.distance.grid, scan, margin_mm=4)
        if box is None:
            return []
        grid = scan.crop(box).with_spacing([_TRACE_MM, _TRACE_MM, scan.spacing_mm[2]])
        return trace(shape.at(motion(grid_points(grid, shape.distance.device))).numpy(), grid)
