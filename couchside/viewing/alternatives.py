"""The contours that a reviewer can take in place of the result's."""

from dataclasses import replace

from couchside.contours.carry import plain_action, registration_for
from couchside.contours.propagate import Contour, propagate, seen_share
from couchside.contours.trace import trace_on
from couchside.describe import WHOLE
from couchside.dicom.series import Series
from couchside.dicom.write_structures import write_structures
from couchside.pipeline import Outcome
from couchside.plan import Plan
from couchside.rulebook import Action


def alternative_set(plan: Plan, cbct: Series, outcome: Outcome, way: Action) -> bytes:
    """Return an RTSTRUCT of the structures as only moved, `way` being rigid or deform.

    It has the result's names, and lacks each structure that cannot be offered.
    """
    structures = []
    for planned in plan.structures:
        if contour := _moved(plan, outcome, planned.name, way):
            distance, name = contour.shown.distance, outcome.report.structures[planned.name].exported_as
            loops = trace_on(distance.numpy(), distance.grid, cbct.volume.grid)
            if name and loops:
                summary = f"Rule: {way}; chosen at review; not scored"
                structures.append(replace(planned, name=name, loops=loops, points=[], description=summary))
    return write_structures(structures, cbct, way.upper(), "Alternatives for review.")


def _moved(plan: Plan, outcome: Outcome, name: str, way: Action) -> Contour | None:
    entry, used = outcome.report.structures[name], registration_for(way, outcome.registration)
    if name not in outcome.contours or plain_action(used) is not way:
        return None
    if entry.rule == way:
        return outcome.contours[name]
    shape, view = plan.shapes[name], used.cbct.field_of_view
    may_be_cut = plan.rules[name].runs_past or "~" in (entry.exported_as or "")
    if not may_be_cut and seen_share(shape, used.transform, view) < WHOLE:
        return None  # its name would say that it is whole
    return propagate(shape, used.transform, view)
