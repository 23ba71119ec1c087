"""Read a plan or a CBCT from files."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydicom import Dataset
from pydicom.misc import is_dicom

from couchside.dicom.objects import Header, Kind, read_object
from couchside.dicom.read_structures import read_structures
from couchside.dicom.series import Series, missing_listed_slices, read_series
from couchside.errors import IncompleteSeriesError, InputError
from couchside.structures import Structure

Objects = Sequence[tuple[Dataset, Header]]


@dataclass(frozen=True, eq=False)
class PlanInput:
    ct: Series
    structures: list[Structure]
    header: Header
    """The structure set's."""


def read_folder(folder: Path) -> Objects:
    """Read every DICOM object under a folder. Other files are passed over; a damaged one is not."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    objects = []
    for path in sorted(folder.rglob("*")):
        if path.is_file() and path.name.upper() != "DICOMDIR" and not path.name.startswith("._"):
            try:
                objects.append(read_object(path))
            except InputError as error:
                if is_dicom(path) or path.suffix.lower() == ".dcm":
                    raise InputError(f"{path}: {error}") from error
    return objects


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


def _one_series(objects: Objects, role: str) -> Series:
    slices = [pair for pair in objects if pair[1].kind is Kind.CT]
    if (count := len({header.series_uid for _, header in slices})) != 1:
        raise InputError(f"the {role} needs exactly one CT series, and there are {count}")
    try:
        return read_series(slices)
    except InputError as error:
        raise type(error)(f"{role}: {error}") from error


def read_cbct(objects: Objects) -> Series:
    series = _one_series(objects, "CBCT")
    require_listed_slices(series.headers, (h for _, h in objects if h.kind is Kind.STRUCTURES))
    return series


def read_plan(objects: Objects) -> PlanInput:
    sets = {h.content: (dataset, h) for dataset, h in objects if h.kind is Kind.STRUCTURES and h.has_volumes}
    if len(sets) != 1:
        raise InputError(f"the plan needs exactly one structure set with volumes, and there are {len(sets)}")
    ((dataset, header),) = sets.values()
    slices = [pair for pair in objects if pair[1].kind is Kind.CT and belongs_to(header, pair[1])]
    if not slices:
        raise InputError("the CT series that the structure set was drawn on is not there")
    return PlanInput(_one_series(slices, "planning CT"), read_structures(dataset), header)
