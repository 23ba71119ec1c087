"""What a compute worker has ready before a patient arrives: the models, and each plan prepared."""

from contextlib import suppress
from functools import cache
from pathlib import Path

from couchside.bundle import Models, load_models
from couchside.dicom.inputs import read_plan
from couchside.dicom.objects import Header
from couchside.errors import InputError
from couchside.pipeline import warm_up
from couchside.plan import Plan as PreparedPlan
from couchside.plan import prepare_plan
from couchside.plan_file import SUFFIX, dump_plan, load_plan
from couchside.report import timed
from couchside.rulebook import Rulebook, load_rulebook
from couchside.settings import Settings
from couchside.tensors import choose_device
from db import jobs
from db.database import Database
from db.files import folder_of
from db.inputs import read_objects, slice_objects
from db.models import Plan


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


def prepared(
    settings: Settings, database: Database, plan_id: int, seconds: dict[str, float]
) -> tuple[PreparedPlan, list[Header]]:
    """Return the plan, from its cache file or else from its DICOM objects, and its CT's slices."""
    models, rulebook = warm(settings)
    with database.read() as session:
        plan = session.get_one(Plan, plan_id)
        assert plan.series
        slices = slice_objects(session, plan.series, plan.slices)
        structure_set = {plan.structure_set.file: Header.from_json(plan.structure_set.header)}
    with timed(seconds, "read"):
        if plan.prepared_file and plan.prepared_file.endswith(_suffix(rulebook)):
            with suppress(InputError):
                return load_plan(database.files.get(plan.prepared_file), models.device), [*slices.values()]
        source = read_plan(read_objects(database, structure_set | slices))
    made = prepare_plan(source.ct.volume, source.structures, models.device, seconds, rulebook)
    return made, [*slices.values()]


def prepare(settings: Settings, database: Database, lease: jobs.Lease) -> None:
    made, _ = prepared(settings, database, lease.subject_id, {})
    with database.read() as session:
        folder = folder_of(session.get_one(Plan, lease.subject_id).structure_set.file)
    file = database.files.put(folder, dump_plan(made), _suffix(warm(settings)[1]))
    with database.write() as session:
        if isinstance(plan := jobs.finish(session, lease), Plan):
            plan.prepared_file = file
