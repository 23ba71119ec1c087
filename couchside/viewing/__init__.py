"""What the review page needs of a case, as named files. docs/review.md describes them."""

import gzip
import json

import numpy as np
import torch

from couchside.dicom.series import Series
from couchside.geometry import Array, Grid
from couchside.pipeline import Outcome
from couchside.plan import Plan
from couchside.planes import UnevenGrid
from couchside.rulebook import Action
from couchside.viewing.alternatives import alternative_set
from couchside.viewing.volumes import display_scan, motion_volumes, pack


@torch.inference_mode()
def make_view(plan: Plan, cbct: Series, outcome: Outcome) -> dict[str, bytes]:
    scan, own = display_scan(cbct.volume), cbct.volume.grid
    volumes = {"cbct": scan, **motion_volumes(outcome.registration, scan.grid)}
    heights = own.heights if isinstance(own, UnevenGrid) else np.arange(own.shape[0])
    slices = scan.grid.to_index(own.to_lps(np.outer(heights, [0, 0, 1])))
    axis = int(np.abs(slices[-1] - slices[0]).argmax())
    layout = {
        "volumes": {
            name: {"size": each.grid.size.tolist(), "affine": each.grid.affine.tolist()}
            for name, each in volumes.items()
        },
        "slice_axis": axis,
        "slices": slices[:, axis].round(4).tolist(),
        "doubtful": {
            name: _doubtful_points(doubts, outcome.report.structures[name].doubtful_slices, own)
            for name, doubts in outcome.doubts.items()
        },
    }
    doubts = {name: rows.astype(float).round(2).tolist() for name, rows in outcome.doubts.items()}
    return {
        "layout.json": json.dumps(layout).encode(),
        "doubts.json.gz": gzip.compress(json.dumps(doubts).encode(), 1, mtime=0),
        **{f"{name}.gz": pack(each.array) for name, each in volumes.items()},
        **{f"{way}.dcm": alternative_set(plan, cbct, outcome, way) for way in (Action.DEFORM, Action.RIGID)},
    }


def _doubtful_points(doubts: Array, slices: list[int], scan: Grid) -> list[list[float]]:
    """Return the place on each doubtful slice where the most error is expected, in LPS."""
    index, points = scan.to_index(doubts[:, :3]), []
    for plane in slices:
        near = np.exp(-0.5 * ((index[:, 2] - plane) * scan.spacing_mm[2] / 2) ** 2)
        x, y, _ = index[(near * doubts[:, 3]).argmax()]
        points.append(scan.to_lps([x, y, plane]).round(2).tolist())
    return points
