"""The real listener on a loopback socket, with intake stepped by hand so that tests need no sleeps."""

from contextlib import contextmanager

import numpy as np
from click.testing import CliRunner
from pydicom import Dataset, uid
from pynetdicom import AE
from sqlalchemy import select, update

from cli.main import commands
from couchside.errors import InputError
from couchside.report import RegistrationReport, Report
from couchside.settings import Settings
from couchside.simulation.course import structure_file
from couchside.structures import Structure
from db import jobs, queue, schedule
from db.heartbeats import Service
from db.models import Case, Job, Patient, now
from db.transitions import finish_case
from dicom_listener.intake import look_at_due_patients
from dicom_listener.server import Listener
from dicom_listener.transfer import Transfer
from tests.helpers import dataset_of, edited, tiny_plan, wait_for
from workers.calling import HANDLERS
from workers.tasks import perform

CLASSES = [
    uid.CTImageStorage,
    uid.RTStructureSetStorage,
    uid.RTPlanStorage,
    uid.SpatialRegistrationStorage,
    uid.RTDoseStorage,
]


def made_up_report(reasons=()):
    return Report(RegistrationReport("rigid", [], 0, 1, 1, 1), {}, list(reasons), {}, "", "cpu")


class Clinic:
    def __init__(self, settings, database):
        self.settings, self.database = settings, database
        self.server = Listener(settings, database)

    def __enter__(self):
        self.server.__enter__()
        return self

    def __exit__(self, *_):
        self.server.__exit__()

    @contextmanager
    def association(self, sender="SCANNER", abort=False):
        entity = AE(sender)
        for sop_class in [*CLASSES, "1.2.840.10008.1.1"]:
            entity.add_requested_context(sop_class, uid.ImplicitVRLittleEndian)
        link = entity.associate("127.0.0.1", self.settings.dicom_port, evt_handlers=HANDLERS)
        try:
            yield link
        finally:
            link.abort() if abort else link.release()
            wait_for(lambda: not self.server.connections.total())

    def send(self, files, settle=True, **options):
        with self.association(**options) as link:
            statuses = [link.send_c_store(dataset_of(data)).Status for data in files]
        if settle:
            self.settle()
        return statuses

    def bring(self, files, settle=True, sender="SCANNER", abort=False, wait=0):
        """Like `send`, without the socket. `wait` is the settle time."""
        transfer = Transfer(self.server.inbox, sender)
        statuses = [transfer.store([data]).status for data in files]
        transfer.end(not abort, wait)
        self.server.inbox.file_away()
        if settle:
            self.settle()
        return statuses

    def due_jobs(self, kind):
        with self.database.read() as session:
            return list(session.scalars(select(Job.id).filter_by(kind=kind, state="due").order_by(Job.id)))

    def next_job(self, service=Service.COMPUTE):
        """(kind, subject) of what a free worker would take."""
        if job_id := schedule.next_job(self.database, service):
            with self.database.read() as session:
                return tuple(session.execute(select(Job.kind, Job.subject_id).filter_by(id=job_id)).one())
        return None

    def let_time_pass(self):
        """End every pause and every lease."""
        with self.database.write() as session:
            session.execute(update(Job).where(Job.due_at > now(-1)).values(due_at=now(-1)))

    def work(self, kind):
        with self.database.write() as session:
            session.execute(update(Job).filter_by(kind="view", state="due").values(due_at=Job.queued_at))
        for job_id in self.due_jobs(kind):
            perform(self.settings, self.database, job_id)

    def finish(self, rtstruct=None, reasons=(), lease=None):
        """Give the newest queued case a made-up result, and return whether that was wanted."""
        with self.database.write() as session:
            if case := jobs.finish(session, lease or jobs.claim(session, self.due_jobs("adapt")[-1], 60)):
                case.rtstruct_file = self.database.files.put("results", rtstruct or tiny_plan()[-1])
                finish_case(session, case, made_up_report(reasons), self.settings)
            return case is not None

    def configure(self, **changes):
        """Change the settings that intake and the jobs see."""
        self.settings = Settings(**self.settings.model_dump() | changes)

    def age_cases(self):
        """Make it tomorrow."""
        with self.database.write() as session:
            session.execute(update(Case).values(matched_at=now(-86400)))

    def look(self):
        self.server.inbox.file_away()
        look_at_due_patients(self.database, self.settings)

    def settle(self):
        def quiet():
            self.look()
            with self.database.read() as session:
                return not session.scalar(select(Patient.id).where(Patient.due_at.is_not(None)))

        wait_for(quiet, 20)

    @property
    def cases(self):
        """(state, reasons) in order of arrival."""
        found = sorted(queue.list_cases(self.database, 99), key=lambda case: case["id"])
        return [(case["state"], " ".join(case["reasons"])) for case in found]

    @property
    def states(self):
        return [state for state, _ in self.cases]

    @property
    def problems(self):
        return " | ".join(f"{p['kind']}: {p['reason']}" for p in queue.list_problems(self.database, 99))

    def chosen_plan(self):
        with self.database.read() as session:
            return (
                session.scalars(select(Case).order_by(Case.id.desc()))
                .first()
                .plan.structure_set.header["label"]
            )


def item(**values):
    dataset = Dataset()
    dataset.update(values)
    return dataset


def treatment_plan(structure_set, **changes):
    reference = item(ReferencedSOPInstanceUID=dataset_of(structure_set).SOPInstanceUID)
    return edited(
        structure_set,
        SOPClassUID=uid.RTPlanStorage,
        SOPInstanceUID=uid.generate_uid(),
        ReferencedStructureSetSequence=[reference],
        **changes,
    )


def refers_to(plan):
    """The attribute by which a CBCT names its treatment plan."""
    reference = item(
        ReferencedSOPClassUID=uid.RTPlanStorage, ReferencedSOPInstanceUID=dataset_of(plan).SOPInstanceUID
    )
    return {"ReferencedInstanceSequence": [reference]}


def registration(*slices, named=False, **changes):
    frames = [item(FrameOfReferenceUID=dataset_of(data).FrameOfReferenceUID) for data in slices]
    return edited(
        slices[0],
        SOPClassUID=uid.SpatialRegistrationStorage,
        SOPInstanceUID=uid.generate_uid(),
        RegistrationSequence=frames,
        ReferencedSeriesSequence=[
            item(SeriesInstanceUID=dataset_of(data).SeriesInstanceUID) for data in slices
        ]
        * named,
        **changes,
    )


def isocentre_set(slices):
    return structure_file([Structure("AcqIsocenter", points=[np.zeros(3)], roi_type="ACQ_ISOCENTER")], slices)


def run(clinic, *arguments):
    """Run a command in this process. A failure is an `InputError` with all that it printed."""
    result = CliRunner().invoke(commands, list(map(str, arguments)), env=clinic.settings.to_environment())
    if result.exception:
        if not isinstance(result.exception, InputError):
            raise result.exception
        raise InputError(f"{result.output}{result.exception}")
    return result.output


def exports(clinic, case_id=1):
    """Send what is due, and return each destination's state."""
    clinic.work("export")
    return queue.show_case(clinic.database, case_id)["exports"]
