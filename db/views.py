"""The view of a result: files for the browser, made by a job of their own after the result has left."""

from typing import NamedTuple

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from couchside.dicom.own_sets import roi_names
from db.files import FileStore
from db.models import Case, Job, JobKind, JobState, ViewState, clock

ALTERNATIVES = ("deform", "rigid")
_EXPORT_FIRST_SECONDS = 1  # on one machine, a view would take the cores from the export


class StoredView(NamedTuple):
    parts: dict[str, str]
    alternatives: dict[str, list[str]]


def queue_view(session: Session, case: Case, urgent: bool, motion_file: str | None = None) -> None:
    assert case.result
    case.result.view, case.result.motion_file = ViewState.PENDING, motion_file or case.result.motion_file
    due_at = clock(0 if urgent or case.historic else _EXPORT_FIRST_SECONDS)
    session.add(Job(kind=JobKind.VIEW, subject_id=case.id, background=not urgent, due_at=due_at))


def hurry_view(session: Session, case_id: int) -> None:
    """Someone is waiting for it."""
    due = select(Job.id).filter_by(state=JobState.DUE, kind=JobKind.VIEW, background=True, subject_id=case_id)
    unlocked = Job.id.in_(due.with_for_update(skip_locked=True))
    session.execute(update(Job).where(unlocked).values(background=False, due_at=clock()))


def store_view(files: FileStore, folder: str, parts: dict[str, bytes]) -> StoredView:
    return StoredView(
        {name: files.put(folder, data, ".view") for name, data in parts.items()},
        {way: roi_names(parts[f"{way}.dcm"]) for way in ALTERNATIVES},
    )


def finish_view(case: Case, view: StoredView) -> None:
    assert case.result
    case.result.parts, case.result.alternatives = view
    case.result.view, case.result.motion_file = ViewState.READY, None


def set_file(case: Case, which: str) -> str | None:
    """Return the `final`, `result`, `deform` or `rigid` structure set, if the case has it."""
    if which in ALTERNATIVES:
        return case.result.parts.get(f"{which}.dcm") if case.result else None
    return case.final_file if which == "final" else case.rtstruct_file


def options(case: Case, name: str) -> list[str]:
    """Return what a reviewer can keep of one of the plan's structures."""
    assert case.result
    entry = case.result.report["structures"][name]
    if entry["exported_as"] is None:
        return []
    others = [
        way
        for way, names in case.result.alternatives.items()
        if entry["exported_as"] in names and way != entry["rule"]
    ]
    return ["result", *others, "leave_out"]


def kept(case: Case, name: str) -> str:
    """Return which of its options the final set has."""
    assert case.report
    released = next((each.choices for each in reversed(case.decisions) if each.file), {})
    return released.get(name, "result") if case.report["structures"][name]["exported_as"] else "leave_out"
