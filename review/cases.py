"""The queue, and all that can be read of a case."""

from functools import lru_cache
from typing import Annotated

import numpy as np
from fastapi import HTTPException, Query, Response
from sqlalchemy import func, select

from couchside.dicom.own_sets import drawings
from couchside.errors import InputError
from db import queue, search, views
from db.actions import note
from db.attention import OPEN_IDS, QUIET_IDS
from db.files import FileStore
from db.heartbeats import missing_services
from db.models import Case, CaseState, Role, now
from review.access import Caller, Id, Store, found, router_for
from review.downloads import download, giving
from review.rows import case_detail, case_rows
from review.schemas import CaseDetail, Outline, Outlines, Problem, Queue, QueueQuery, Which

ROUTERS = (viewer,) = (router_for(Role.VIEWER),)
_BYTES = "application/octet-stream"


@viewer.get("/cases")
def list_cases(given: Annotated[QueueQuery, Query()], database: Store) -> Queue:
    """One page of the queue."""
    filters = search.cases_matching(given.q, given.state, given.machine, given.since, given.until)
    page = search.listed(given.list).where(*filters).offset(given.offset).limit(given.limit + 1)
    with database.read() as session:
        ids = list(session.scalars(page))
        open_, quiet = (
            session.scalars(select(func.count()).select_from(each.subquery())).one()
            for each in (OPEN_IDS, QUIET_IDS)
        )
        return Queue(
            now=now(),
            cases=case_rows(session, ids[: given.limit]),
            more=len(ids) > given.limit,
            open=open_,
            quiet=quiet,
            machines=search.machines(session),
            services_down=missing_services(database),
        )


@viewer.get("/problems")
def list_problems(database: Store) -> list[Problem]:
    """The last week's alerts and refusals, and the plans and CTs that cannot be used yet."""
    return [Problem(**problem) for problem in queue.list_problems(database, 50)]


@viewer.get("/cases/{id}")
def show_case(id: Id, database: Store) -> CaseDetail:
    """A case with its structures, exports, decisions and audit trail."""
    return case_detail(database, id)


@viewer.get("/cases/{id}/view/{part}", **giving(_BYTES))
def view_part(id: Id, part: str, database: Store) -> Response:
    """One of the case's `view_parts`, as it was stored."""
    with database.read() as session:
        result = found(session, Case, id).result
    if result is None or part not in result.parts:
        raise HTTPException(404, f"case {id} has no such part, or its view is not ready")
    return Response(database.files.get(result.parts[part]), media_type=_BYTES)


@lru_cache(maxsize=4)
def _packed(files: FileStore, file: str, names: tuple[tuple[str, str], ...]) -> bytes:
    plan_names, outlines, points, start = dict(names), [], [], 0
    for name, colour, loops, xyz in drawings(files.get(file)):
        single = len(xyz) - sum(loops)
        outlines.append(
            Outline(name=plan_names[name], colour=colour, start=start, loops=loops, points=single)
        )
        points.append(np.asarray(xyz, "<f4").tobytes())
        start += len(xyz)
    head = Outlines(structures=outlines).model_dump_json().encode()
    head += b" " * (-len(head) % 4)
    return b"".join([len(head).to_bytes(4, "little"), head, *points])


@viewer.get("/cases/{id}/outlines/{which}", **giving(_BYTES), description=Outlines.__doc__)
def outlines(id: Id, which: Which, database: Store) -> Response:
    with database.read() as session:
        case = found(session, Case, id)
        if not (file := views.set_file(case, which)) or not case.report:
            raise HTTPException(404, f"case {id} has no {which} outlines yet")
        entries = case.report["structures"].items()
    names = tuple((entry["exported_as"].strip(), name) for name, entry in entries if entry["exported_as"])
    return Response(_packed(database.files, file, names), media_type=_BYTES)


@viewer.get("/cases/{id}/rtstruct", **giving("application/dicom"))
def rtstruct(id: Id, caller: Caller, database: Store) -> Response:
    """The final structure set. That of a flagged case has REVIEW in its label."""
    with database.write() as session:
        case = found(session, Case, id)
        if not case.final_file or case.state in (CaseState.SUPERSEDED, CaseState.REJECTED):
            raise InputError(f"case {id} has no current contours: it is {case.state}")
        note(session, "rtstruct_downloaded", caller.name, id, file=case.final_file)
    data = database.files.get(case.final_file)
    return Response(data, media_type="application/dicom", headers=download(f"RS-{id}-{case.state}.dcm"))
