"""The jobs that need torch: prepare a plan, adapt it to a CBCT, and make the view of a result."""

from contextlib import suppress
from functools import cache
from pathlib import Path

from sqlalchemy import func, select

from couchside.adaptation import adapt_series, write_outcome
from couchside.bundle import Models, load_models
from couchside.dicom.inputs import read_cbct, read_plan
from couchside.dicom.objects import Header
from couchside.dicom.read_registration import couch_match
from couchside.dicom.series import Series, loaded
from couchside.errors import InputError
from couchside.pipeline import Outcome, warm_up
from couchside.plan import Plan as PreparedPlan
from couchside.plan import prepare_plan
from couchside.plan_file import SUFFIX, dump_plan, load_plan
from couchside.report import Options, timed
from couchside.rulebook import Rulebook, load_rulebook
from couchside.settings import Settings
from couchside.tensors import choose_device
from couchside.viewing import make_view
from db import expected, jobs, views
from db.database import Database
from db.files import folder_of
from db.inputs import read_objects, registration_files, slice_files, slice_headers
from db.models import Case, Plan
from db.transitions import finish_case
from workers.motion_file import dump_motion, load_motion

_latest: dict[str, tuple[PreparedPlan, Series, Outcome]] = {}
"""The last result by its motion file, since its view is usually the next job."""


@cache
def _load(device: str | None, models: Path | None, rules: Path | None) -> tuple[Models, Rulebook]:
    networks = load_models(choose_device(device), models)
    warm_up(networks)
    return networks, load_rulebook(rules)


def warm(settings: Settings) -> tuple[Models, Rulebook]:
    """Return the models and the rules as they were when this worker started."""
    return _load(settings.device, settings.models, settings.rules)


def _suffix(rulebook: Rulebook) -> str:
    """A plan that was prepared under other rules is prepared again."""
    return f"{SUFFIX}-{rulebook.digest}"


def _prepared(
    database: Database, plan_id: int, settings: Settings, seconds: dict[str, float]
) -> PreparedPlan:
    """Return the plan from its cache file, or else from its DICOM objects."""
    models, rulebook = warm(settings)
    with database.read() as session:
        plan = session.get_one(Plan, plan_id)
        assert plan.series
        cached = plan.prepared_file
        files = [plan.structure_set.file, *slice_files(session, plan.series, plan.slices)]
    with timed(seconds, "read"):
        if cached and cached.endswith(_suffix(rulebook)):
            with suppress(InputError):
                return load_plan(database.files.get(cached), models.device)
        source = read_plan(read_objects(database, files))
    return prepare_plan(source.ct.volume, source.structures, models.device, seconds, rulebook)


def prepare(settings: Settings, database: Database, lease: jobs.Lease) -> None:
    prepared = _prepared(database, lease.subject_id, settings, {})
    with database.read() as session:
        folder = folder_of(session.get_one(Plan, lease.subject_id).structure_set.file)
    file = database.files.put(folder, dump_plan(prepared), _suffix(warm(settings)[1]))
    with database.write() as session:
        if isinstance(plan := jobs.finish(session, lease), Plan):
            plan.prepared_file = file


def adapt(settings: Settings, database: Database, lease: jobs.Lease) -> None:
    _latest.clear()
    with database.read() as session:
        case = session.get_one(Case, lease.subject_id)
        assert case.plan and case.plan.series
        plan_id, plan_slices = case.plan.id, slice_headers(session, case.plan.series)
        reasons = [*case.plan.reasons, *filter(None, [case.series.reason])]
        files = slice_files(session, case.series, case.slices)
        registrations = registration_files(session, Header.from_json(case.series.header))
        destinations = settings.routes(case.series.sender).values()
        sent = select(func.count()).where(Case.series_id == case.series_id, Case.exports.any())
        revision = session.scalars(sent).one() + 1
        accepted = expected.standing(session, case.plan.structure_set_id)
    models, _ = warm(settings)
    seconds: dict[str, float] = {}
    plan = _prepared(database, plan_id, settings, seconds)
    with timed(seconds, "read"):
        cbct = read_cbct(read_objects(database, files))
        matches = (loaded(source) for source, _ in read_objects(database, registrations))
        start = couch_match(matches, cbct.headers[0], plan_slices[0])
    result = adapt_series(plan, plan_slices, cbct, models, Options(), seconds, reasons, revision, start=start)
    if expected.excuse(result.report, accepted):  # the label and the descriptions must follow
        result = write_outcome(plan, plan_slices, cbct, result.outcome, revision)
    outputs = (
        result.rtstruct,
        result.rigid_reg() if any(each.rigid_reg for each in destinations) else None,
        result.deformable_reg() if any(each.deformable_reg for each in destinations) else None,
    )
    stored = [database.files.put(folder_of(files[0]), data) if data else None for data in outputs]
    motion = database.files.put(folder_of(files[0]), dump_motion(result.outcome), f".motion{lease.job_id}")
    with database.write() as session:
        if isinstance(wanted := jobs.finish(session, lease), Case):
            wanted.rtstruct_file, wanted.rigid_reg_file, wanted.deformable_reg_file = stored
            finish_case(session, wanted, result.report, settings)
            assert wanted.result
            wanted.result.motion_file = motion
            views.queue_view(session, wanted, urgent=wanted.flagged and not wanted.historic)
            _latest[motion] = plan, cbct, result.outcome


def view(settings: Settings, database: Database, lease: jobs.Lease) -> None:
    with database.read() as session:
        case = session.get_one(Case, lease.subject_id)
        assert case.plan_id and case.result and case.result.motion_file
        plan_id, motion, report = case.plan_id, case.result.motion_file, case.result.report
        files = slice_files(session, case.series, case.slices)
    if not (inputs := _latest.pop(motion, None)):
        plan, cbct = _prepared(database, plan_id, settings, {}), read_cbct(read_objects(database, files))
        inputs = plan, cbct, load_motion(database.files.get(motion), report, plan, cbct.volume)
    stored = views.store_view(database.files, folder_of(motion), make_view(*inputs))
    with database.write() as session:
        if not isinstance(wanted := jobs.finish(session, lease), Case):
            return
        views.finish_view(wanted, stored)
    database.files.remove(motion)
