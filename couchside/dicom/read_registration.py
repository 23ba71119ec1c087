"""Read the couch match out of rigid registration objects (PS3.3 C.20.2)."""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np
from pydicom import Dataset

from couchside.dicom.elements import items, readable, text, uids
from couchside.dicom.objects import Header, Kind, describe
from couchside.errors import InputError
from couchside.geometry import Array


def couch_match(datasets: Iterable[Dataset], cbct: Header, plan: Header) -> Array | None:
    """Return the CBCT-to-plan matrix of the latest REG that ties the scans, given a slice of each.

    It is only a starting point, so an object that is damaged, not rigid or our own is passed over.
    A CBCT in the plan's frame of reference has been moved already, and gets none.
    """
    if cbct.frame_uid == plan.frame_uid:
        return None
    found = {}
    for dataset in datasets:
        with suppress(InputError), readable("the registration"):
            header = describe(dataset)
            if header.kind is Kind.REGISTRATION and concerns(header, cbct):
                today, planned = _to_registered(dataset, cbct), _to_registered(dataset, plan)
                if today is not None and planned is not None:
                    when = text(dataset, "ContentDate"), text(dataset, "ContentTime"), header.content
                    found[when] = np.linalg.inv(planned) @ today
    return found[max(found)] if found else None


def concerns(registration: Header, cbct: Header) -> bool:
    """Whether a REG may be of this CBCT: another day's can share its frame of reference."""
    named = registration.series_uids
    return not registration.ours and (len(named) < 2 or cbct.series_uid in named)


def _to_registered(dataset: Dataset, scan: Header) -> Array | None:
    """Return the rigid matrix from a scan's frame to the object's own."""
    entries = items(dataset, "RegistrationSequence")
    own = [e for e in entries if scan.sop_uid in uids(items(e, "ReferencedImageSequence"))]
    own = [e for e in own if text(e, "FrameOfReferenceUID") in ("", scan.frame_uid)]
    own = own or [e for e in entries if text(e, "FrameOfReferenceUID") == scan.frame_uid]
    if not own:
        return np.eye(4) if text(dataset, "FrameOfReferenceUID") == scan.frame_uid else None
    steps = items(own[0], "MatrixRegistrationSequence", "MatrixSequence")
    matrix = np.eye(4)
    for step in steps:  # the first is applied first
        values = np.array(step.FrameOfReferenceTransformationMatrix, float).reshape(4, 4)
        if not np.abs(values).max() < 1e5:
            return None
        matrix = values @ matrix
    turn = matrix[:3, :3]
    rigid = np.allclose(turn @ turn.T, np.eye(3), atol=2e-3)
    if steps and rigid and np.linalg.det(turn) > 0 and np.allclose(matrix[3], [0, 0, 0, 1]):
        left, _, right = np.linalg.svd(turn)  # undo the rounding of its decimals
        matrix[:3, :3] = left @ right
        return matrix
    return None
