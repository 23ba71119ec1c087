"""Pick a plan and a CBCT out of DICOM objects, and read them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from couchside.dicom.objects import Header, Kind
from couchside.dicom.read_registration import concerns
from couchside.dicom.read_structures import read_structures
from couchside.dicom.series import Objects, Series, loaded, missing_listed_slices, read_series
from couchside.errors import IncompleteSeriesError, InputError
from couchside.planes import on_planes
from couchside.structures import Structure


@dataclass(frozen=True, eq=False)
class PlanInput:
    ct: Series
    structures: list[Structure]
    header: Header
    """The structure set's."""


def belongs_to(structure_set: Header, ct_slice: Header) -> bool:
    """Whether the set was drawn on the slice's series. One that names no series needs its frame."""
    if structure_set.refers_to:
        return ct_slice.series_uid in structure_set.refers_to
    return structure_set.frame_uid == ct_slice.frame_uid


def plan_reasons(structure_set: Header, slices: Sequence[Header]) -> list[str]:
    """Check that a set and a CT make a plan, and return any reason to review its results."""
    if conflict := structure_set.identity.conflict(slices[0].identity):
        raise InputError(f"the structure set and the planning CT differ in {conflict}")
    if structure_set.frame_uid not in ("", slices[0].frame_uid):
        raise InputError("the structure set and the planning CT have different frames of reference")
    if missing := missing_listed_slices(slices, structure_set):
        listed = len(structure_set.slice_uids)
        return [f"The planning CT lacks {missing} of the {listed} slices that its structure set lists."]
    return []


def require_listed_slices(slices: Sequence[Header], structure_sets: Iterable[Header]) -> bool:
    """Return whether a slice list proves that a CBCT is whole. Raise if one shows that it is not."""
    counts = [missing_listed_slices(slices, header) for header in structure_sets]
    if missing := max(filter(None, counts), default=0):
        raise IncompleteSeriesError(f"the series lacks {missing} of the slices that its structure set lists")
    return 0 in counts


def _of_kind(objects: Objects, kind: Kind) -> list[Header]:
    return [header for _, header in objects if header.kind is kind]


def _prefer(headers: list[Header], *tests: Callable[[Header], bool]) -> list[Header]:
    """Keep those that pass each test in turn, skipping a test that none passes."""
    for test in tests:
        headers = list(filter(test, headers)) or headers
    return headers


def _one_series(objects: Objects, slices: Sequence[Header], role: str) -> Series:
    series = {header.series_uid for header in slices}
    if len(series) != 1:
        raise InputError(f"the {role} needs exactly one CT series, and there are {len(series)}")
    try:
        return read_series([(s, h) for s, h in objects if h.kind is Kind.CT and h.series_uid in series])
    except InputError as error:
        raise type(error)(f"{role}: {error}") from error


def read_cbct(objects: Objects) -> Series:
    """Read the only CT series or, beside a planning CT, the only one that shows itself a CBCT."""
    sets = _of_kind(objects, Kind.STRUCTURES)
    marked = {uid for header in sets if header.marks_isocentre for uid in header.refers_to}
    slices = _prefer(_of_kind(objects, Kind.CT), lambda h: h.suggests_cbct or h.series_uid in marked)
    series = _one_series(objects, slices, "CBCT")
    require_listed_slices(series.headers, sets)
    return series


def read_plan(objects: Objects, cbct: Header | None = None) -> PlanInput:
    """Read a structure set with its CT. Of several, it is the one that the evidence points to."""
    header = choose_set(objects, cbct)
    slices = [each for each in _of_kind(objects, Kind.CT) if belongs_to(header, each)]
    if not slices:
        raise InputError("the CT series that the structure set was drawn on is not there")
    listed = set(header.slice_uids)
    slices = _prefer(slices, lambda h: h.sop_uid in listed, lambda h: not h.suggests_cbct)
    ct = _one_series(objects, slices, "planning CT")
    dataset = loaded(next(source for source, each in objects if each is header))
    return PlanInput(ct, [on_planes(each, ct.volume.grid) for each in read_structures(dataset)], header)


def choose_set(objects: Objects, cbct: Header | None) -> Header:
    drawn = list({h.content: h for h in _of_kind(objects, Kind.STRUCTURES) if h.has_volumes}.values())
    plans = _of_kind(objects, Kind.TREATMENT_PLAN)
    treated = {uid for plan in plans if not plan.verification for uid in plan.refers_to}
    phantoms = {uid for plan in plans if plan.verification for uid in plan.refers_to} - treated
    sets = [h for h in drawn if not h.ours and h.sop_uid not in phantoms]
    if drawn and not sets:
        raise InputError("the only structure sets are Couchside's own results, or a verification phantom's")
    if cbct:
        if named := _sets_named(cbct, plans):
            sets = [h for h in sets if h.sop_uid in named]
            if not sets:
                raise InputError("the CBCT's treatment plan refers to a structure set that is not there")
        frames = _registered_frames(objects, cbct)
        sets = _prefer(
            sets,
            lambda h: cbct.series_uid not in h.refers_to,
            lambda h: h.frame_uid in frames,
            lambda h: h.frame_uid == cbct.frame_uid,
        )
    sets = _prefer(sets, lambda h: h.sop_uid in treated)
    if len(sets) != 1:
        labels = f" ({', '.join(sorted(repr(h.label) for h in sets))})" if sets else ""
        raise InputError(
            f"the plan needs exactly one structure set with volumes, and there are {len(sets)}{labels}"
        )
    return sets[0]


def _sets_named(cbct: Header, plans: Sequence[Header]) -> set[str]:
    """Return the structure sets of the CBCT's own treatment plan, if that is among the plans."""
    own = [plan for plan in plans if plan.sop_uid in cbct.refers_to]
    if cbct.refers_to and not own and (others := {repr(p.label) for p in plans if not p.verification}):
        raise InputError(
            f"the CBCT was taken for another treatment plan (RTPLAN) than {' or '.join(sorted(others))}"
        )
    return {uid for plan in own for uid in plan.refers_to}


def _registered_frames(objects: Objects, cbct: Header) -> set[str]:
    links = [h.refers_to for h in _of_kind(objects, Kind.REGISTRATION) if concerns(h, cbct)]
    return {frame for frames in links if cbct.frame_uid in frames for frame in frames} - {cbct.frame_uid}


def match_reasons(objects: Objects, cbct: Header, plan: Header) -> list[str]:
    """Return a reason for review if the registrations tie the CBCT only to other scans than the plan's."""
    frames = _registered_frames(objects, cbct)
    if frames and plan.frame_uid not in frames | {cbct.frame_uid}:
        return ["A registration ties the CBCT to another CT than this plan's."]
    return []
