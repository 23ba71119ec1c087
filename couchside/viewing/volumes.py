"""The scans and the motion, on the CBCT's own planes and turned the way that they are shown."""

import gzip

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from couchside.geometry import AIR_HU, Array, Grid, Volume, bounding_box, make_affine
from couchside.registration.align import Registration
from couchside.registration.images import TISSUE_HU, WORKING_MM
from couchside.registration.transform import jacobian
from couchside.tensors import Image, grid_points

_PIXEL_MM = 0.9
_MAX_VOXELS = 24e6
_ROOM_MM = 15
_FIELD_MM = 5.0


def display_scan(cbct: Volume) -> Volume:
    """Crop a scan to the patient and average fine pixels. Every slice is kept."""
    return _upright(_binned(_cropped(cbct)))


def _cropped(scan: Volume) -> Volume:
    tissue = scan.array.max(0) > TISSUE_HU
    plane = bounding_box(tissue, int(_ROOM_MM / scan.grid.spacing_mm[:2].min()))
    box = (slice(0, len(scan.array)), *plane)
    return Volume(scan.array[box], scan.grid.crop(box))


def _binned(scan: Volume) -> Volume:
    wanted = round(_PIXEL_MM / float(scan.grid.spacing_mm[:2].max()))
    step = max(wanted, int(np.ceil((scan.array.size / _MAX_VOXELS) ** 0.5)))
    if step == 1:
        return scan
    array = np.stack(
        [
            torch.nn.functional.avg_pool2d(torch.from_numpy(plane[None]).float(), step)[0].round().short()
            for plane in scan.array
        ]
    )
    return Volume(array, scan.grid.part([(step - 1) / 2] * 2 + [0], array.shape[::-1], [step, step, 1]))


def _upright(scan: Volume) -> Volume:
    """Swap and reverse the axes so that they run as nearly as can be to left, posterior and superior."""
    directions = scan.grid.affine[:3, :3] / scan.grid.spacing_mm
    order = linear_sum_assignment(np.abs(directions), maximize=True)[1]
    backwards = directions[np.arange(3), order] < 0
    turn = np.eye(3)[:, order] * np.where(backwards, -1, 1)
    start = (turn < 0).any(1) * (scan.grid.size - 1)
    array = np.flip(scan.array.T.transpose(order), tuple(np.flatnonzero(backwards).tolist())).T
    return Volume(array, Grid(array.shape, scan.grid.affine @ make_affine(turn, start)))


def motion_volumes(registration: Registration, shown: Grid) -> dict[str, Volume]:
    """Return the registered planning CT in HU and, unless the motion is rigid, its field and Jacobian.

    The field is how far tissue has moved since the plan, beyond the rigid alignment, in hundredths of a mm
    along L, P and S. The Jacobian is today's volume per 1,000 of the plan's, and 0 or less in a fold.
    """
    hu, transform = registration.plan.finest.hu, registration.transform
    grid = shown.with_spacing(np.maximum(shown.spacing_mm, WORKING_MM))
    points = grid_points(grid, hu.device)
    volumes = {"plan_rigid": _whole(hu.sample(transform.rigid(points), AIR_HU), grid)}
    if transform.field is not None:
        volumes["plan_deform"] = _whole(hu.sample(transform(points), AIR_HU), grid)
        nodes = shown.with_spacing(_FIELD_MM)
        for name, channel in zip("xyz", transform.field.on(nodes).data, strict=True):
            volumes[f"field_{name}"] = _whole(-100 * channel, nodes)
        shrinkage = Image(jacobian(transform.field), transform.field.grid).on(nodes).data
        volumes["jacobian"] = _whole(torch.where(shrinkage > 0, 1000 / shrinkage, 0), nodes)
    return volumes


def _whole(values: Tensor, grid: Grid) -> Volume:
    return Volume(values.clamp(-32767, 32767).round().short().cpu().numpy(), grid)


def pack(array: Array) -> bytes:
    """Gzip 16-bit voxels as all their low bytes and then all their high ones, which compresses better."""
    pairs = np.ascontiguousarray(array, "<i2").reshape(-1, 1).view(np.uint8)
    return gzip.compress(pairs.T.tobytes(), 1, mtime=0)
