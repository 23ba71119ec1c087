"""A plan in the form that adaptation needs, so that it can be made before the patient arrives."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from couchside.contours.distance import MAX_VOXELS, Shape, lay_out, signed_distance
from couchside.errors import InputError
from couchside.geometry import Grid, Volume
from couchside.registration.images import Scan, prepare_scan
from couchside.report import timed
from couchside.rulebook import Action, Rulebook
from couchside.rules import Rule, assign_rules
from couchside.structures import Structure

MAX_PLAN_VOXELS = 1e9


@dataclass(frozen=True, eq=False)
class Plan:
    """The planning CT's pyramid, its structures, and the shape of each one that has a volume."""

    scan: Scan
    structures: list[Structure]
    """Without their loops, which `shapes` replace."""
    rules: dict[str, Rule]
    shapes: dict[str, Shape]
    damaged: list[str]
    """The structures of which some or all contours could not be used."""


def prepare_plan(
    ct: Volume,
    structures: Sequence[Structure],
    device: torch.device,
    seconds: dict[str, float],
    rulebook: Rulebook | None = None,
) -> Plan:
    """Prepare a plan, adding to the stage times. A structure that cannot be used gets a note."""
    with timed(seconds, "registration"):
        scan = prepare_scan(ct, device, "planning CT")
    rules, kept, shapes, damaged = assign_rules(structures, rulebook), [], {}, []
    with timed(seconds, "contours"):
        _check_size([s for s in structures if rules[s.name].action is not Action.LEAVE_OUT], ct.grid)
        for structure in structures:
            notes = structure.notes
            if structure.loops and rules[structure.name].action is not Action.LEAVE_OUT:
                try:
                    shape = signed_distance(structure.loops, ct.grid, device)
                except InputError as error:
                    shape, notes = None, (*notes, str(error))
                if shape is not None:
                    shapes[structure.name], notes = shape, (*notes, *shape.notes)
            if structure.damaged or (structure.loops and structure.name not in shapes):
                damaged.append(structure.name)
            kept.append(replace(structure, loops=[], notes=notes))
    if not shapes:
        raise InputError("the structure set has no structure with a volume that can be adapted")
    return Plan(scan, kept, rules, shapes, damaged)


def _check_size(structures: Sequence[Structure], scan: Grid) -> None:
    """Refuse a plan whose shapes would fill the memory, before any is made."""
    if len(structures) * MAX_VOXELS <= MAX_PLAN_VOXELS:
        return
    total = 0
    for structure in structures:
        with suppress(InputError):  # it gets its note later
            total += int(layout.grid.size.prod()) if (layout := lay_out(structure.loops, scan)) else 0
        if total > MAX_PLAN_VOXELS:
            raise InputError(
                f"the plan's structures together would need over {4 * MAX_PLAN_VOXELS / 1e9:.0f} GB"
            )
