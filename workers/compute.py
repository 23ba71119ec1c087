"""The jobs that need torch: prepare a plan, adapt it to a CBCT, and make the view of a result."""

import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from couchside.adaptation import adapt_outcome, write_outcome
from couchside.dicom.inputs import read_cbct
from couchside.dicom.objects import Header
from couchside.dicom.read_registration import couch_match
from couchside.dicom.series import Series, loaded
from couchside.errors import CouchsideError
from couchside.pipeline import Outcome
from couchside.plan import Plan
from couchside.report import Options, timed
from couchside.settings import Settings
from couchside.viewing import make_view
from db import expected, jobs, views
from db.database import Database
from db.files import folder_of
from db.inputs import read_objects, slice_objects
from db.leftovers import MOTION
from db.models import Case, JobKind
from db.transitions import finish_case
from workers import inputs
from workers.motion_file import dump_motion, load_motion
from workers.plans import prepare, prepared, warm

_POLL_SECONDS = 0.01
_SEAL_SECONDS = 5  # beyond the settle time, after which the listener must be in trouble
_beside = ThreadPoolExecutor(1, "files")
"""Reads and writes files while this thread computes."""


class _Draft(NamedTuple):
    """A result whose files are stored, and that nothing refers to yet."""

    plan: Plan
    cbct: Series
    outcome: Outcome
    files: list[str | None]
    """The structure set, and the rigid and deformable registrations."""
    motion: str


_latest: dict[str, tuple[Plan, Series, Outcome]] = {}
"""The last result by its motion file, since its view is usually the next job."""


def adapt_inputs(
    settings: Settings, database: Database, given: inputs.Inputs, seconds: dict[str, float]
) -> tuple[Plan, list[Header], Series, Outcome]:
    """Return the plan, its CT's slices, the CBCT and the outcome. Nothing is stored."""
    reading = _beside.submit(lambda: read_cbct(read_objects(database, given.slices)))
    plan, plan_slices = prepared(settings, database, given.plan_id, seconds)
    with timed(seconds, "read"):
        cbct = reading.result()
        matches = (loaded(source) for source, _ in read_objects(database, given.registrations))
        start = couch_match(matches, cbct.headers[0], plan_slices[0])
    models, _ = warm(settings)
    outcome = adapt_outcome(plan, plan_slices, cbct, models, Options(), seconds, given.reasons, start=start)
    expected.excuse(outcome.report, given.accepted)
    return plan, plan_slices, cbct, outcome


def _compute(settings: Settings, database: Database, given: inputs.Inputs) -> _Draft:
    seconds: dict[str, float] = {}
    plan, plan_slices, cbct, outcome = adapt_inputs(settings, database, given, seconds)
    folder, destinations = folder_of(next(iter(given.slices))), settings.routes(given.sender).values()
    # Two attempts can find the same motion, and each must be free to remove its own.
    suffix = f"{MOTION}-{uuid.uuid4().hex}"
    motion = _beside.submit(lambda: database.files.put(folder, dump_motion(outcome), suffix))
    with timed(seconds, "write"):
        result = write_outcome(plan, plan_slices, cbct, outcome, given.revision)
        outputs = (
            result.rtstruct,
            result.rigid_reg() if any(each.rigid_reg for each in destinations) else None,
            result.deformable_reg() if any(each.deformable_reg for each in destinations) else None,
        )
        files = [database.files.put(folder, data) if data else None for data in outputs]
        return _Draft(plan, cbct, outcome, files, motion.result())


def _wait_for_seal(settings: Settings, database: Database, lease: jobs.Lease) -> None:
    """Return once an early start has become its case's job, or has been called off."""
    deadline = time.monotonic() + settings.settle_seconds + _SEAL_SECONDS
    while lease.kind is JobKind.EARLY and time.monotonic() < deadline:
        with database.read() as session:
            if (job := jobs.held(session, lease)) is None or job.kind is JobKind.ADAPT:
                return
        time.sleep(_POLL_SECONDS)


def adapt(settings: Settings, database: Database, lease: jobs.Lease) -> None:
    """Compute until a result, or a failure, is that of the sealed case's own inputs."""
    _latest.clear()
    with database.read() as session:
        given = inputs.of_job(session, lease)
    while given:
        began, used, draft, failure = time.monotonic(), given, None, None
        try:
            draft = _compute(settings, database, used)
        except CouchsideError as error:
            failure = str(error)
        _wait_for_seal(settings, database, lease)
        seconds = time.monotonic() - began
        with database.write() as session:
            case = jobs.wanted(session, lease)
            if not isinstance(case, Case):
                given = None
                jobs.finish(session, lease)
            elif (given := inputs.of_case(session, case)) == used:
                if draft is None:
                    return jobs.fail(session, lease, str(failure), retry=False)
                jobs.finish(session, lease, seconds)
                case.rtstruct_file, case.rigid_reg_file, case.deformable_reg_file = draft.files
                finish_case(session, case, draft.outcome.report, settings)
                views.queue_view(session, case, case.flagged and not case.historic, draft.motion)
                _latest[draft.motion] = draft.plan, draft.cbct, draft.outcome
                return None
        for file in filter(None, [*draft.files, draft.motion] if draft else []):
            database.files.remove(file)


def view(settings: Settings, database: Database, lease: jobs.Lease) -> None:
    with database.read() as session:
        case = session.get_one(Case, lease.subject_id)
        assert case.plan_id and case.result and case.result.motion_file
        plan_id, motion, report = case.plan_id, case.result.motion_file, case.result.report
        slices = slice_objects(session, case.series, case.slices)
    if not (made_from := _latest.pop(motion, None)):
        plan, _ = prepared(settings, database, plan_id, {})
        cbct = read_cbct(read_objects(database, slices))
        made_from = plan, cbct, load_motion(database.files.get(motion), report, plan, cbct.volume)
    stored = views.store_view(database.files, folder_of(motion), make_view(*made_from))
    with database.write() as session:
        if not isinstance(wanted := jobs.finish(session, lease), Case):
            return
        views.finish_view(wanted, stored)
    database.files.remove(motion)


JOBS = {JobKind.PREPARE: prepare, JobKind.EARLY: adapt, JobKind.ADAPT: adapt, JobKind.VIEW: view}
