"""Find a course's scans in the folders that a user names, and put them in the order of their time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from couchside.dicom.folders import read_folder
from couchside.dicom.inputs import belongs_to
from couchside.dicom.objects import Header, Identity, Kind, scan_time
from couchside.dicom.series import Objects, Source, loaded
from couchside.errors import InputError


@dataclass(frozen=True, eq=False)
class Folder:
    """A folder or a zip, as far as it could be read."""

    path: Path
    objects: Objects
    damage: Sequence[Exception]

    @classmethod
    def read(cls, path: Path, keep: bool) -> "Folder":
        damage: list[InputError] = []
        try:
            return cls(path, read_folder(path, keep=keep, damaged=damage.append), damage)
        except (InputError, OSError) as error:
            return cls(path, [], [error])


@dataclass(frozen=True, eq=False)
class Scan:
    """A CT series that is not the plan's."""

    source: Path
    slices: Objects
    beside: Objects
    """The plans, registrations and structure sets that came with it."""
    is_cbct: bool
    time: str
    """As much of YYYYMMDDHHMM as it tells."""

    @property
    def header(self) -> Header:
        return self.slices[0][1]


def _drawn(objects: Objects) -> list[Header]:
    return [h for _, h in objects if h.kind is Kind.STRUCTURES and h.has_volumes and not h.ours]


def patient_of(plan: Objects) -> Identity:
    """Return whose course it is. With two patients' plans, each one's scans would pass."""
    if not (sets := _drawn(plan)):
        raise InputError("the plan's folder holds no structure set with volumes")
    named = {header.identity.patient_id: header.identity for header in sets if header.identity.patient_id}
    if len(named) > 1:
        raise InputError(f"the plan's folder holds structure sets under {len(named)} patient IDs")
    return next(iter(named.values()), sets[0].identity)


def find_scans(folders: Sequence[Folder], plan: Objects) -> list[Scan]:
    """Return the scans by their time, and then those that tell none. One that is given twice counts once."""
    sets = _drawn(plan)
    first_slices = {header.series_uid: header for _, header in plan if header.kind is Kind.CT}
    planning = {uid for uid, first in first_slices.items() if any(belongs_to(each, first) for each in sets)}
    found: dict[str, Scan] = {}
    for scan in (scan for folder in folders for scan in _scans_in(folder, planning)):
        if known := found.get(uid := scan.header.series_uid):
            scan = replace(known, slices=[*known.slices, *scan.slices], beside=[*known.beside, *scan.beside])
        found[uid] = scan
    return sorted(found.values(), key=lambda scan: (not scan.time, scan.time))


def _scans_in(folder: Folder, planning: set[str]) -> Iterator[Scan]:
    """Where some series show themselves to be CBCTs, the others are taken for other CTs."""
    series: dict[str, list[tuple[Source, Header]]] = {}
    for source, header in folder.objects:
        if header.kind is Kind.CT:
            series.setdefault(header.series_uid, []).append((source, header))
    others = [(source, h) for source, h in folder.objects if h.kind is not Kind.CT and not h.ours]
    marked = {uid for _, header in others if header.marks_isocentre for uid in header.refers_to}
    marked |= {uid for uid, slices in series.items() if slices[0][1].suggests_cbct}
    for uid, slices in series.items():
        if uid in marked or uid not in planning:
            source, first = slices[0]
            beside = [
                pair for pair in others if pair[1].identity.patient_id in ("", first.identity.patient_id)
            ]
            is_cbct = uid in marked or marked.isdisjoint(series)
            yield Scan(folder.path, slices, beside, is_cbct, scan_time(loaded(source)))
