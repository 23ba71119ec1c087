"""Join holes to their outlines by channels of no width, for systems that would fill a nested loop."""

import io

import numpy as np
import pydicom

from couchside.dicom.elements import CONTOUR_TYPE, items, raw
from couchside.dicom.framing import CONTOUR_DATA
from couchside.dicom.write_structures import CONTOUR_IMAGES, contour_item, set_contours
from couchside.dicom.writing import derived_uid, encode
from couchside.geometry import Array


def with_keyholes(rtstruct: bytes) -> bytes:
    """Return one of our structure sets with its holes as keyholes (PS3.3 C.8.8.6.3).

    A set with no holes comes back as it is. Any other gets a UID that follows from its old one.
    """
    dataset, changed = pydicom.dcmread(io.BytesIO(rtstruct)), False
    for drawing in items(dataset, "ROIContourSequence"):
        planes: dict[tuple[bytes, bytes], list[Array]] = {}
        for contour in items(drawing, "ContourSequence"):
            key = raw(contour, CONTOUR_TYPE), contour.get_item(CONTOUR_IMAGES).value
            points = np.array(raw(contour, CONTOUR_DATA).split(b"\\"), float).reshape(-1, 3)
            planes.setdefault(key, []).append(points)
        contours = [
            (loop, geometry, images)
            for (geometry, images), loops in planes.items()
            for loop in (loops if geometry == b"POINT" else keyholed(loops))
        ]
        changed |= len(contours) < sum(map(len, planes.values()))
        if contours:
            set_contours(drawing, (contour_item(*contour) for contour in contours))
    if not changed:
        return rtstruct
    dataset.SOPInstanceUID = derived_uid(dataset.SOPInstanceUID, "keyholes")
    return encode(dataset)


def keyholed(loops: list[Array]) -> list[Array]:
    """Return one plane's loops with each hole made part of its outline. An island stays a loop."""
    if len(loops) < 2:
        return loops
    # Work in the two coordinates that the plane spreads over, and carry the third along.
    normal = np.abs(_vector_area(max(loops, key=len)))
    axes = np.roll([0, 1, 2], 2 - int(normal.argmax()))
    flat = [loop[:, axes] for loop in loops]
    low, high = (np.array([f(loop[:, :2], axis=0) for loop in flat]) for f in (np.min, np.max))
    around = []
    for i, loop in enumerate(flat):
        boxes = np.flatnonzero((low <= low[i]).all(1) & (high >= high[i]).all(1)).tolist()
        probe = (loop[0] + loop[1]) / 2  # loops can touch at a vertex
        around.append([j for j in boxes if j != i and len(_hits(flat[j], probe)[0]) % 2])
    outlines = {i: loop for i, loop in enumerate(flat) if len(around[i]) % 2 == 0}
    # From the right, so that a channel can meet only holes that are joined already.
    for i in sorted(set(range(len(flat))) - set(outlines), key=lambda i: -high[i, 0]):
        parent = max(around[i], key=lambda j: (j in outlines, len(around[j])))
        joined = _join(outlines[parent], flat[i]) if parent in outlines else None
        outlines[i if joined is None else parent] = flat[i] if joined is None else joined
    return [loop[:, np.argsort(axes)] for loop in outlines.values()]


def _vector_area(loop: Array) -> Array:
    arms = loop - loop[0]
    return np.cross(arms[:-1], arms[1:]).sum(0) / 2


def _hits(loop: Array, point: Array) -> tuple[Array, Array]:
    """Return the edges that a ray from the point to the right crosses, and where."""
    following = np.roll(loop, -1, axis=0)
    edges = np.flatnonzero((loop[:, 1] > point[1]) != (following[:, 1] > point[1]))
    a, b = loop[edges], following[edges]
    where = a + (b - a) * ((point[1] - a[:, 1]) / (b[:, 1] - a[:, 1]))[:, None]
    right = where[:, 0] >= point[0] - 1e-9
    return edges[right], where[right]


def _join(outline: Array, hole: Array) -> Array | None:
    if _vector_area(outline)[2] * _vector_area(hole)[2] > 0:
        hole = hole[::-1]
    hole = np.roll(hole, -int(hole[:, 0].argmax()), axis=0)
    edges, where = _hits(outline, hole[0])
    if not len(edges):
        return None
    nearest = where[:, 0].argmin()
    cut, mouth = edges[nearest] + 1, where[nearest][None]
    joined = np.concatenate([outline[:cut], mouth, hole, hole[:1], mouth, outline[cut:]])
    return joined[np.abs(joined - np.roll(joined, 1, axis=0)).max(1) > 1e-6]
