"""The jobs that need torch: prepare a plan, and adapt it to a CBCT."""

from contextlib import suppress
from functools import cache

from sqlalchemy import func, select

from couchside.adaptation import adapt_series
from couchside.bundle import Models, load_models
from couchside.dicom.inputs import read_cbct, read_plan
from couchside.dicom.objects import Header
from couchside.errors import InputError
from couchside.pipeline import warm_up
from couchside.plan import Plan as PreparedPlan
from couchside.plan import prepare_plan
from couchside.plan_file import SUFFIX, dump_plan, load_plan
from couchside.report import Options, timed
from couchside.settings import Settings
from couchside.tensors import choose_device
from db import jobs
from db.database import Database
from db.inputs import read_objects, slice_files
from db.models import Case, Plan
from db.transitions import finish_case


@cache
def warm_models(device: str | None) -> Models:
    models = load_models(choose_device(device))
    warm_up(models)
    return models


def _prepared(database: Database, plan_id: int, models: Models, seconds: dict[str, float]) -> PreparedPlan:
    """Return the plan from its cache file, or else from its DICOM objects."""
    with database.read() as session:
        plan = session.get_one(Plan, plan_id)
        cached, files = (
            plan.prepared_file,
            [plan.structure_set.file, *slice_files(session, plan.series_id, plan.slices)],
        )
    with timed(seconds, "read"):
        if cached and cached.endswith(SUFFIX):
            with suppress(InputError):
                return load_plan(database.files.get(cached), models.device)
        source = read_plan(read_objects(database, files))
    return prepare_plan(source.ct.volume, source.structures, models.device, seconds)


def _folder(file: str) -> str:
    return file.split("/")[0]


def prepare(settings: Settings, database: Database, lease: jobs.Lease) -> None:
    prepared = _prepared(database, lease.subject_id, warm_models(settings.device), {})
    with database.read() as session:
        folder = _folder(session.get_one(Plan, lease.subject_id).structure_set.file)
    file = database.files.put(folder, dump_plan(prepared), SUFFIX)
    with database.write() as session:
        if isinstance(plan := jobs.finish(session, lease), Plan):
            plan.prepared_file = file


def adapt(settings: Settings, database: Database, lease: jobs.Lease) -> None:
    with database.read() as session:
        case = session.get_one(Case, lease.subject_id)
        assert case.plan and case.plan.series
        plan_id, plan_slice = case.plan.id, Header.from_json(case.plan.series.header)
        reasons = [*case.plan.reasons, *filter(None, [case.series.reason])]
        files = slice_files(session, case.series_id, case.slices)
        sent = select(func.count()).where(Case.series_id == case.series_id, Case.exports.any())
        revision = session.scalars(sent).one() + 1
    models = warm_models(settings.device)
    seconds: dict[str, float] = {}
    plan = _prepared(database, plan_id, models, seconds)
    with timed(seconds, "read"):
        cbct = read_cbct(read_objects(database, files))
    result = adapt_series(plan, plan_slice, cbct, models, Options(), seconds, reasons, revision)
    file = database.files.put(_folder(files[0]), result.rtstruct)
    with database.write() as session:
        if isinstance(wanted := jobs.finish(session, lease), Case):
            finish_case(session, wanted, result.report, file, settings.send_to)
