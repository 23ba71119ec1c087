"""A contoured structure, free of any file format."""

from dataclasses import dataclass, field

from couchside.geometry import Array


@dataclass(frozen=True, eq=False)
class Structure:
    """One region of interest: closed planar loops, filled even-odd, or else single points.

    Each loop and `points` entry is in LPS mm, with shape (n, 3) and (3,).
    """

    name: str
    loops: list[Array] = field(default_factory=list)
    points: list[Array] = field(default_factory=list)
    roi_type: str = ""
    colour: tuple[int, ...] = (255, 255, 0)
    description: str = ""
    notes: tuple[str, ...] = ()
    """What could not be read as it was drawn."""
    damaged: bool = False
    """Whether a contour that may have enclosed something was lost."""
