"""Measure a result against the contours that came back from the planning system."""

import io
from collections.abc import Sequence

import numpy as np
import pydicom

from couchside.dicom.read_structures import read_structures
from couchside.dicom.series import stack
from couchside.geometry import Array, Grid
from couchside.planes import locate, nearest_slice, on_planes
from couchside.rulebook import load_rulebook
from couchside.settings import Settings
from db import jobs
from db.database import Database
from db.inputs import slice_objects
from db.models import Case

_LINES = 256
_UNTOUCHED = 0.99  # a planning system may resample what it imports


def _crossings(loops: Sequence[Array], scan: Grid, low: float, step: float) -> tuple[Array, Array]:
    """Return where loops cross scan lines: a number for each slice's line, and the column."""
    sizes = np.array([len(loop) for loop in loops])
    x, y, _ = scan.to_index(np.concatenate(loops)).T
    y = (y - low) / step - 0.5
    following = np.arange(len(x)) + 1
    following[sizes.cumsum() - 1] -= sizes
    first, last = np.sort(np.ceil([y, y[following]]).astype(int), axis=0)
    counts = last - first
    edge = np.repeat(np.arange(len(x)), counts)
    line = first[edge] + np.arange(len(edge)) - (counts.cumsum() - counts)[edge]
    share = (line - y[edge]) / (y[following] - y)[edge]
    planes = np.repeat(nearest_slice(locate(list(loops), scan)[0]), sizes)
    return planes[edge] * (_LINES + 1) + line, x[edge] + share * (x[following] - x)[edge]


def dice(a: Sequence[Array], b: Sequence[Array], scan: Grid) -> float:
    """Return the Dice of two sets of loops on a scan's slices, filled even-odd, with no voxels between."""
    if not a or not b:
        return 0.0
    rows = scan.to_index(np.concatenate([*a, *b]))[:, 1]
    crossings = [_crossings(loops, scan, rows.min(), np.ptp(rows) / _LINES) for loops in (a, b)]
    lines, x = map(np.concatenate, zip(*crossings, strict=True))
    order = np.lexsort((x, lines))
    of_a, lengths = order < len(crossings[0][0]), np.diff(x[order])
    in_a, in_b = (own.cumsum()[:-1] % 2 == 1 for own in (of_a, ~of_a))
    total = lengths[in_a].sum() + lengths[in_b].sum()
    return float(2 * lengths[in_a & in_b].sum() / total) if total else 0.0


def compare(settings: Settings, database: Database, lease: jobs.Lease) -> None:
    with database.read() as session:
        case = session.get_one(Case, lease.subject_id)
        assert case.returned and case.report
        returned_id, entries = case.returned_id, case.report["structures"]
        sets = [str(file) for file in (case.rtstruct_file, case.final_file, case.returned.file)]
        slices = slice_objects(session, case.series, case.slices)
    scan, _ = stack(list(slices.values()))
    key = load_rulebook(settings.rules).canonical
    result, final, returned = (
        {
            each.name: on_planes(each, scan).loops
            for each in read_structures(pydicom.dcmread(io.BytesIO(data)))
        }
        for data in map(database.files.get, sets)
    )
    found = {}
    for name, entry in entries.items():
        if entry["role"] in ("organ", "target") and (own := entry["exported_as"]):
            fits = [loops for other, loops in returned.items() if loops and key(other) == key(own)]
            if truth := returned.get(own) or (fits[0] if len(fits) == 1 else None):
                untouched = (
                    max(dice(sent.get(own, []), truth, scan) for sent in (result, final)) >= _UNTOUCHED
                )
                found[name] = round(dice(result[own], truth, scan), 3), not untouched
    with database.write() as session:
        if isinstance(wanted := jobs.finish(session, lease), Case) and wanted.returned_id == returned_id:
            for row in wanted.structures:
                row.true_dice, row.edited = found.get(row.name, (None, False))
