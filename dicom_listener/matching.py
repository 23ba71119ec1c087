"""Choose the plan for a CBCT, or say why none can be chosen. The newest is never assumed."""

from collections.abc import Sequence
from dataclasses import dataclass

from couchside.dicom.objects import Header, Kind
from couchside.errors import InputError
from db.choices import ACTIVE
from db.models import Choice

Numbered = dict[int, Header]
"""Objects by their instance's number, which grows with each arrival."""


@dataclass(frozen=True)
class Known:
    """What there is under one patient ID."""

    candidates: Numbered
    """The planning structure sets."""
    objects: Numbered
    """All structure sets, treatment plans and registrations."""
    cbcts: Sequence[Header]
    unclaimed: Sequence[Header]
    """CTs that are not yet known to be either kind."""
    choices: dict[str, Choice]


@dataclass(frozen=True)
class _Link:
    """What a registration ties a CBCT to."""

    number: int
    series: set[str]
    frames: set[str]

    def reaches(self, plan: Header) -> bool:
        """Two CTs can share a frame of reference, so series count where both sides name them."""
        if self.series and plan.refers_to:
            return not self.series.isdisjoint(plan.refers_to)
        return plan.frame_uid in self.frames


def choose_plan(cbct: Header, known: Known) -> int:
    """Return the number of the planning structure set.

    The evidence, in order: a person's choice, the scan's plan reference, a registration, a shared
    frame of reference, and there being only one plan or an active one.
    """
    left = possible_plans(cbct, known)
    if (
        cbct.series_uid in known.choices
    ):  # the person saw any difference in identity, and the result is flagged
        return next(iter(left))
    linked = any(link.reaches(plan) for link in _links(cbct, known) for plan in left.values())
    if not linked and not _choice(cbct, known):
        left = _by_frame(cbct, left, known)
    active = known.choices[ACTIVE].structure_set_id if ACTIVE in known.choices else None
    if active is not None and active in left:
        left = {active: left[active]}
    elif not (cbct.refers_to or linked or any(plan.frame_uid == cbct.frame_uid for plan in left.values())):
        _require_every_plan(known)
    if len(left) > 1:
        labels = ", ".join(sorted(repr(header.label) for header in left.values()))
        raise InputError(
            f"The patient has {len(left)} plans ({labels}), and nothing says which this CBCT is for."
        )
    ((number, plan),) = left.items()
    if conflict := cbct.identity.conflict(plan.identity):
        raise InputError(f"The CBCT and the plan have the same patient ID, but differ in {conflict}.")
    return number


def possible_plans(cbct: Header, known: Known) -> Numbered:
    """Return the plans that no choice, plan reference or registration rules out. Raise if there is none."""
    if not cbct.identity.patient_id:
        raise InputError("The CBCT has no patient ID, so no plan can be matched to it.")
    left = _same_issuer(cbct, known.candidates)
    if (choice := _choice(cbct, known)) and choice.structure_set_id in left:
        return _by_choice(cbct, choice, known)
    if cbct.refers_to:
        left = _by_reference(cbct, left, known)
    if not left:
        why = "No plan has been received for this patient: send the planning CT and its structure set."
        if any(header.verification for header in known.objects.values()):
            why += " One that only a verification plan uses does not count."
        raise InputError(why)
    if not (links := _links(cbct, known)):
        return left
    reached = [any(map(link.reaches, left.values())) for link in links]
    if not (any(reached) if cbct.refers_to else all(reached)):
        which = "not the one of its treatment plan" if cbct.refers_to else "not that of any plan received"
        raise InputError(f"A registration ties the CBCT to a planning CT that is {which}.")
    return {number: plan for number, plan in left.items() if any(link.reaches(plan) for link in links)}


def _same_issuer(cbct: Header, objects: Numbered) -> Numbered:
    issuer = cbct.identity.issuer
    return {
        number: each for number, each in objects.items() if not issuer or each.identity.issuer in ("", issuer)
    }


def _treatment_plans(cbct: Header, known: Known) -> Numbered:
    return {
        n: h
        for n, h in known.objects.items()
        if h.kind is Kind.TREATMENT_PLAN and h.sop_uid in cbct.refers_to
    }


def _by_reference(cbct: Header, left: Numbered, known: Known) -> Numbered:
    plans = _treatment_plans(cbct, known).values()
    if len({plan.sop_uid for plan in plans}) < len(cbct.refers_to):
        raise InputError("The CBCT refers to a treatment plan (RTPLAN) that has not been received.")
    if any(plan.verification for plan in plans):
        raise InputError("The CBCT refers to a verification plan, so it may be of a phantom.")
    wanted = {uid for plan in plans for uid in plan.refers_to}
    left = {number: header for number, header in left.items() if header.sop_uid in wanted}
    missing = wanted - {header.sop_uid for header in left.values()}
    if missing or not wanted:
        held = wanted and missing <= {header.sop_uid for header in known.objects.values()}
        which = "is not one of this patient's planning CT" if held else "has not been received"
        raise InputError(f"The CBCT's treatment plan refers to a structure set that {which}.")
    return left


def _links(cbct: Header, known: Known) -> list[_Link]:
    """Our own registrations would only confirm what we chose, and one between two CBCTs tells nothing."""
    planning_frames = {plan.frame_uid for plan in known.candidates.values()}
    own_frames = {scan.frame_uid for scan in known.cbcts} - planning_frames
    own_series = {scan.series_uid for scan in known.cbcts}
    links = []
    for number, header in known.objects.items():
        if header.kind is not Kind.REGISTRATION or header.ours:
            continue
        # In a planning CT's frame, a registration that names other series is about that CT.
        by_frame = cbct.frame_uid in header.refers_to and not (
            header.series_uids and cbct.frame_uid in planning_frames
        )
        series, frames = set(header.series_uids) - own_series, set(header.refers_to) - own_frames
        if (by_frame or cbct.series_uid in header.series_uids) and (series or frames - {cbct.frame_uid}):
            links.append(_Link(number, series, frames))
    return links


def _by_frame(cbct: Header, left: Numbered, known: Known) -> Numbered:
    if sharing := {number: plan for number, plan in left.items() if plan.frame_uid == cbct.frame_uid}:
        return sharing
    if any(plan.frame_uid == cbct.frame_uid for plan in _same_issuer(cbct, known.candidates).values()):
        raise InputError("The CBCT refers to one plan, but lies in the frame of reference of another.")
    if not cbct.refers_to and any(ct.frame_uid == cbct.frame_uid for ct in known.unclaimed):
        raise InputError(
            "The CBCT lies in the frame of reference of a CT whose structure set has not been received."
        )
    return left


def _require_every_plan(known: Known) -> None:
    """A plan is not the only one while a treatment plan tells of another."""
    wanted = (
        h.refers_to for h in known.objects.values() if h.kind is Kind.TREATMENT_PLAN and not h.verification
    )
    if set().union(*wanted) - {header.sop_uid for header in known.objects.values()}:
        raise InputError(
            "A treatment plan of the patient refers to a structure set that has not been received, "
            "and nothing says which plan this CBCT is for."
        )


def _choice(cbct: Header, known: Known) -> Choice | None:
    """Return the choice for this scan, or else the one that all its treatment plans share."""
    if own := known.choices.get(cbct.series_uid):
        return own
    made = [known.choices.get(uid) for uid in cbct.refers_to]
    return made[0] if len({choice and choice.structure_set_id for choice in made}) == 1 else None


def _by_choice(cbct: Header, choice: Choice, known: Known) -> Numbered:
    """A choice stands until evidence that the person could not have seen contradicts it."""
    assert choice.structure_set_id is not None
    chosen, plans = known.candidates[choice.structure_set_id], _treatment_plans(cbct, known)
    wanted = {uid for plan in plans.values() for uid in plan.refers_to}
    arrivals = [*plans, *(number for number, plan in known.candidates.items() if plan.sop_uid in wanted)]
    if wanted and chosen.sop_uid not in wanted and max(arrivals) > choice.seen:
        raise InputError(
            "A person chose a plan, but the CBCT's treatment plan has since shown that it uses another."
        )
    if choice.subject == cbct.series_uid:
        links = [link for link in _links(cbct, known) if link.number > choice.seen]
    else:  # each day's scan will be registered to the CT that the person knew we lack
        links = [link for link in _links(cbct, known) if any(map(link.reaches, known.candidates.values()))]
    if links and not any(link.reaches(chosen) for link in links):
        raise InputError("A person chose a plan, but a registration ties the CBCT to another planning CT.")
    return {choice.structure_set_id: chosen}
