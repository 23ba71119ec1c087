"""A clinic's cases: a `plan` folder, and beside it one for each CBCT with its corrected contours."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from couchside import nifti
from couchside.contours.trace import trace
from couchside.dicom.folders import read_folder
from couchside.dicom.inputs import belongs_to, plan_reasons, read_cbct, read_plan
from couchside.dicom.objects import Header, Kind
from couchside.dicom.read_structures import read_structures
from couchside.dicom.series import loaded
from couchside.errors import InputError
from couchside.geometry import Volume, bounding_box
from couchside.plan import prepare_plan
from couchside.planes import on_planes
from couchside.rulebook import Action, Rulebook
from couchside.rules import Role, assign_rules
from couchside.structures import Structure
from couchside.training.datasets import Case, Dataset, Finding, digest
from couchside.training.samples import CPU, Sample

_IMAGE_NAMES = ("image", "ct", "cbct")


@dataclass(frozen=True, eq=False)
class _Contoured:
    volume: Volume
    structures: list[Structure]
    header: Header | None = None
    """Of a slice, if it came as DICOM."""


def _read_nifti(files: dict[str, Path]) -> _Contoured:
    images = [name for name in files if name.lower() in _IMAGE_NAMES]
    if len(images) != 1:
        raise InputError(f"it needs one scan, named image.nii.gz, and has {len(images)}")
    hu, grid = nifti.read_image(files.pop(images[0]))
    structures = []
    for name, path in files.items():
        mask, own = nifti.read_image(path)
        if own.shape != grid.shape or not np.allclose(own.corners, grid.corners, atol=0.1):
            raise InputError(
                f"{path.name} does not lie on the scan's grid: it has another frame of reference"
            )
        if not mask.any():
            continue
        inside = mask[box := bounding_box(mask != 0, 1)]
        if len(np.unique(inside)) > 2:
            raise InputError(f"{path.name} holds several values: each structure needs a mask of its own")
        structures.append(Structure(name, trace(0.5 - (inside != 0), grid.crop(box))))
    return _Contoured(
        Volume(np.rint(np.nan_to_num(hu, nan=-1000)).clip(-32768, 32767).astype(np.int16), grid), structures
    )


def _read_plan(folder: Path) -> _Contoured:
    if files := nifti.find_images(folder):
        return _read_nifti(files)
    source = read_plan(read_folder(folder))
    plan_reasons(source.header, source.ct.headers)
    return _Contoured(source.ct.volume, source.structures, source.ct.headers[0])


def _read_fraction(folder: Path) -> _Contoured:
    if files := nifti.find_images(folder):
        return _read_nifti(files)
    objects = read_folder(folder)
    cbct = read_cbct(objects)
    sets = [
        (source, h) for source, h in objects if h.kind is Kind.STRUCTURES and h.has_volumes and not h.ours
    ]
    if len(sets) != 1:
        raise InputError(
            f"it needs one corrected structure set, not counting Couchside's own, and has {len(sets)}"
        )
    (source, header), first = sets[0], cbct.headers[0]
    if header.frame_uid not in ("", first.frame_uid):
        raise InputError("its structure set and its CBCT have different frames of reference")
    if not belongs_to(header, first):
        raise InputError("its structure set was drawn on another series than its CBCT")
    structures = [on_planes(structure, cbct.volume.grid) for structure in read_structures(loaded(source))]
    return _Contoured(cbct.volume, structures, first)


def _match(plan: _Contoured, today: _Contoured, rulebook: Rulebook) -> tuple[list[Structure], list[str]]:
    """Return today's organs and targets under the plan's names, and a remark on each other name.

    Nobody corrects a ring or a helper structure, so those would teach the networks their own errors.
    """
    if plan.header and today.header and (conflict := today.header.identity.conflict(plan.header.identity)):
        raise InputError(f"its CBCT and the plan differ in {conflict}")
    planned = {
        rulebook.canonical(structure.name): structure.name for structure in plan.structures if structure.loops
    }
    rules, own_rules = (assign_rules(each.structures, rulebook) for each in (plan, today))
    found: dict[str, Structure] = {}
    remarks = []
    for structure in (structure for structure in today.structures if structure.loops):
        name = planned.get(rulebook.canonical(structure.name))
        rule = rules[name] if name else own_rules[structure.name]
        if rule.action is Action.LEAVE_OUT or rule.role is Role.BODY:
            continue
        if rule.role is Role.OTHER and rule.action is not Action.REFINE:
            remarks.append(f"{structure.name!r} is an unknown name, and is not used")
        elif name is None:
            remarks.append(f"{structure.name!r} is not in the plan, and is not used")
        elif name in found:
            raise InputError(f"two of its structures stand for {name!r}")
        else:
            found[name] = replace(structure, name=name)
    if not found:
        raise InputError("; ".join(["it shares no organ or target with the plan", *remarks]))
    return list(found.values()), remarks


def _sample(plan_folder: Path, folder: Path, rulebook: Rulebook) -> Sample:
    planned, today = _read_plan(plan_folder), _read_fraction(folder)
    corrected, _ = _match(planned, today, rulebook)
    plan = prepare_plan(planned.volume, planned.structures, CPU, {}, rulebook)
    truth = prepare_plan(today.volume, corrected, CPU, {}, rulebook)
    return Sample.of(plan, replace(truth, shapes={n: s for n, s in truth.shapes.items() if n in plan.shapes}))


def _pseudonym(plan: _Contoured) -> str:
    """Return a name for the patient that a bundle can hold. It is slow to make, and so to guess."""
    if plan.header and plan.header.identity.patient_id:
        return hashlib.scrypt(
            plan.header.identity.patient_id.encode(), salt=b"couchside", n=2**14, r=8, p=1, dklen=8
        ).hex()
    return hashlib.sha256(plan.volume.array.tobytes()).hexdigest()[:16]


def _stamp(*folders: Path) -> list[object]:
    files = (path for folder in folders for path in sorted(folder.rglob("*")) if path.is_file())
    return [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in files]


def _subfolders(folder: Path) -> list[Path]:
    return sorted(
        path for path in folder.iterdir() if path.is_dir() and not path.name.startswith((".", "__"))
    )


def _courses(folder: Path) -> list[Path]:
    """Return the folders that hold a `plan`, at or under this one."""
    inner = _subfolders(folder)
    if any(path.name.lower() == "plan" for path in inner):
        return [folder]
    return [course for path in inner for course in _courses(path)]


def survey(data: Path, rulebook: Rulebook, track: Callable[[list[Path]], Iterable[Path]] = iter) -> Dataset:
    """Read every case, and find what is wrong with each.

    Courses are one patient's if they share a patient ID, or lie in one folder of `data`. `track` can show
    the progress through those folders.
    """
    cases: list[Case] = []
    findings: list[Finding] = []
    for top in track([data] if _courses(data) == [data] else _subfolders(data)):
        own: list[Case] = []
        if not (courses := _courses(top)):
            findings.append(Finding(top.name, "it has no folder named plan", fatal=True))
        for course in courses:
            own += _survey_course(data, course, rulebook, findings)
        names = {case.patient for case in own}
        cases = [
            replace(case, patient=min(names)) if case.patient in names else case for case in (*cases, *own)
        ]
    patients = sorted({case.patient for case in cases})

    def cases_of(chosen: Sequence[str]) -> list[Case]:
        return [case for case in cases if case.patient in chosen]

    description = f"{len(cases)} CBCTs with corrected contours, from {len(patients)} of a clinic's patients."
    return Dataset(patients, cases_of, description, simulated=False, findings=findings)


def _survey_course(data: Path, course: Path, rulebook: Rulebook, findings: list[Finding]) -> list[Case]:
    folders = _subfolders(course)
    plan_folder = next(path for path in folders if path.name.lower() == "plan")
    try:
        if len(folders) == 1:
            raise InputError("there is no folder with a CBCT beside it")
        plan = _read_plan(plan_folder)
    except InputError as error:
        findings.append(Finding(str(plan_folder.relative_to(data)), str(error), fatal=True))
        return []
    cases, patient = [], _pseudonym(plan)
    for folder in (path for path in folders if path != plan_folder):
        title = str(folder.relative_to(data))
        try:
            _, remarks = _match(plan, _read_fraction(folder), rulebook)
        except InputError as error:
            findings.append(Finding(title, str(error), fatal=True))
            continue
        findings += [Finding(title, remark, fatal=False) for remark in remarks]
        key = digest(_stamp(plan_folder, folder), rulebook.digest)
        cases.append(Case(title, patient, key, partial(_sample, plan_folder, folder, rulebook)))
    return cases
