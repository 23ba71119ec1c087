"""List every structure of a plan with what was done to it."""

from collections.abc import Mapping
from itertools import count

from couchside.contours.carry import Carried, plain_action, registration_for
from couchside.contours.distance import Shape
from couchside.geometry import Array
from couchside.plan import Plan
from couchside.registration.align import Registration
from couchside.report import StructureReport
from couchside.rulebook import Action

WHOLE = 0.995  # a share in view above which a structure is not partial
_SLIVER = 0.1  # and one below which its size means little
_MAX_NAME = 64


def describe(
    plan: Plan, registration: Registration, carried: Mapping[str, Carried], points: Mapping[str, list[Array]]
) -> dict[str, StructureReport]:
    entries, taken = {}, set(plan.rules)
    for structure in plan.structures:
        name, rule = structure.name, plan.rules[structure.name]
        entry = entries[name] = StructureReport(
            rule.role.value, Action.LEAVE_OUT.value, notes=list(structure.notes)
        )
        if rule.action is Action.LEAVE_OUT:
            continue
        if name in carried:
            _measure(entry, plan.shapes[name], carried[name])
        elif structure.points:
            entry.seen = round(len(points.get(name, [])) / len(structure.points), 3)
        entry.partial = entry.seen is not None and entry.seen < WHOLE
        if entry.volume_cc is not None or name in points:
            done = (
                carried[name].action
                if name in carried
                else plain_action(registration_for(rule.action, registration))
            )
            entry.rule = done.value
            entry.exported_as = _mark_partial(name, taken) if entry.partial and not rule.runs_past else name
            taken.add(entry.exported_as)
        elif entry.seen is not None:
            entry.notes.append(
                "too thin to show on the CBCT's planes"
                if entry.seen > _SLIVER
                else "outside the field of view"
            )
        elif not entry.notes:
            entry.notes.append("empty in the plan")
    return entries


def _measure(entry: StructureReport, planned: Shape, carried: Carried) -> None:
    entry.plan_volume_cc, entry.seen = round(planned.volume_cc, 3), round(carried.seen, 3)
    if carried.contour is None:
        return
    today, transform = carried.contour.shown, carried.registration.transform
    entry.volume_cc = round(today.volume_cc, 3)
    # A cut structure is compared with the same part of the plan's.
    same_part = planned.interior
    if carried.seen < WHOLE:
        same_part = same_part[
            carried.registration.cbct.field_of_view.depth_mm(transform.inverse(same_part)) > 0
        ]
    if carried.seen > _SLIVER and len(today.interior):
        entry.volume_change = round(today.volume_cc / (carried.seen * planned.volume_cc) - 1, 3)
        shift = today.interior.mean(0) - transform.rigid.inverse(same_part).mean(0)
        entry.shift_mm = [round(mm, 1) for mm in shift.tolist()]


def _mark_partial(name: str, taken: set[str]) -> str:
    """Add TG-263's tilde, which stands before the side: `Parotid~_L`, or `Parotid~2_L` if that is taken."""
    if "~" in name:
        return name
    root, side = (name[:-2], name[-2:]) if name.endswith(("_L", "_R")) else (name, "")
    ends = (f"~{number if number > 1 else ''}{side}" for number in count(1))
    return next(marked for end in ends if (marked := root[: _MAX_NAME - len(end)] + end) not in taken)
