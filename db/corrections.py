"""Contours that come back from the planning system on a CBCT that we contoured."""

from collections.abc import Iterator, Mapping

from sqlalchemy import select
from sqlalchemy.orm import Session

from couchside.dicom.inputs import belongs_to
from couchside.dicom.objects import Header
from db.database import Database
from db.inputs import slice_files
from db.models import AuditEvent, Case, CaseState, Instance, Job, JobKind, StructureResult

RETURNED = (Case.returned_id.is_not(None), Case.state != CaseState.SUPERSEDED)


def notice_returned(session: Session, case: Case, sets: Mapping[int, Header]) -> None:
    """Have the newest of a patient's sets that was drawn on a case's scan compared with its result.

    A set that came before the result, or marks the isocentre, is the scanner's copy of the plan's.
    """
    if case.finished_at is None:
        return
    scan = Header.from_json(case.series.header)
    newest = max(
        (
            number
            for number, each in sets.items()
            if each.refers_to and belongs_to(each, scan) and each.frame_uid in ("", scan.frame_uid)
            if each.has_volumes and not each.marks_isocentre and not each.identity.conflict(scan.identity)
        ),
        default=case.returned_id,
    )
    if newest != case.returned_id and session.get_one(Instance, newest).received_at > case.finished_at:
        case.returned_id = newest
        for row in case.structures:
            row.true_dice, row.edited = None, False
        session.add(AuditEvent(event="contours_returned", case_id=case.id, detail={"instance": newest}))
        session.add(Job(kind=JobKind.COMPARE, subject_id=case.id, background=True))


def training_files(database: Database) -> Iterator[tuple[str, bytes]]:
    """Yield the paths and contents that `couchside train` reads, for each case in which something was edited.

    A set that came back untouched would teach the networks their own errors.
    """
    paths: dict[str, str] = {}
    edited = Case.structures.any(StructureResult.edited)
    with database.read() as session:
        for case in session.scalars(select(Case).where(*RETURNED, edited).order_by(Case.id)).all():
            assert case.plan and case.plan.series and case.returned
            course = f"patient-{case.patient_id}/course-{case.plan_id}"
            for folder, structures, series, slices in (
                ("plan", case.plan.structure_set, case.plan.series, case.plan.slices),
                (f"case-{case.id}", case.returned, case.series, case.slices),
            ):
                paths[f"{course}/{folder}/RS.dcm"] = structures.file
                for number, file in enumerate(slice_files(session, series, slices), 1):
                    paths[f"{course}/{folder}/CT{number:04}.dcm"] = file
    for path, file in paths.items():
        yield path, database.files.get(file)
