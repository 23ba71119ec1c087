"""Make today's contour of each structure of a plan, by its rule."""

from dataclasses import dataclass

from couchside.contours.margin import grow
from couchside.contours.propagate import Contour, propagate, seen_share
from couchside.plan import Plan
from couchside.refinement.correction import Guide, Refiner
from couchside.registration.align import Registration
from couchside.report import timed
from couchside.rulebook import Action


@dataclass(frozen=True, eq=False)
class Carried:
    """What became of one of the plan's shapes."""

    action: Action
    """What was done, which can be less than its rule asks for."""
    registration: Registration
    """The one that moved it."""
    contour: Contour | None
    """None if none of it shows on the CBCT."""
    seen: float
    """The share of it in the field of view."""


def registration_for(action: Action, registration: Registration) -> Registration:
    return registration.rigid if action is Action.RIGID else registration


def plain_action(registration: Registration) -> Action:
    return Action.RIGID if registration.transform.field is None else Action.DEFORM


def carry(
    plan: Plan, registration: Registration, refiner: Refiner | None, seconds: dict[str, float]
) -> dict[str, Carried]:
    """Return what became of each shape. With no refiner, organs are only moved."""
    view, carried = registration.cbct.field_of_view, {}
    with timed(seconds, "refinement"):
        guides = {
            name: Guide(shape.rounded(), plan.rules[name].organ)
            for name, shape in plan.shapes.items()
            if refiner and plan.rules[name].action is Action.REFINE
        }
        corrections = refiner.correct(guides, registration) if refiner else {}
    with timed(seconds, "contours"):
        for name, shape in plan.shapes.items():
            used, correction = registration_for(plan.rules[name].action, registration), corrections.get(name)
            contour = propagate(guides[name].shape if correction else shape, used.transform, view, correction)
            action = Action.REFINE if correction else plain_action(used)
            carried[name] = Carried(action, used, contour, seen_share(shape, used.transform, view))
        _rebuild(plan, carried)
    return carried


def _rebuild(plan: Plan, carried: dict[str, Carried]) -> None:
    """Replace margins, parents first. One with no parent, or in a circle of them, stays as moved."""
    waiting = {name: plan.rules[name] for name in carried if plan.rules[name].action is Action.REBUILD}
    while ready := [name for name, rule in waiting.items() if rule.parent not in waiting]:
        for name in ready:
            rule = waiting.pop(name)
            if (parent := carried.get(rule.parent or "")) and parent.contour and rule.margin_mm:
                contour = grow(parent.contour, rule.margin_mm, parent.registration.cbct.field_of_view)
                seen = contour.shown.volume_cc / contour.whole.volume_cc if contour else 0.0
                carried[name] = Carried(
                    Action.REBUILD, parent.registration, contour, min(seen, carried[name].seen)
                )
