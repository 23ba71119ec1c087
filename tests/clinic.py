"""The real listener on a loopback socket, with intake stepped by hand so that tests need no sleeps."""

from contextlib import contextmanager

from pydicom import Dataset, uid
from pynetdicom import AE, evt
from sqlalchemy import select

from db import queue
from db.models import Case, Patient
from dicom_listener.intake import look_at_due_patients
from dicom_listener.server import Listener
from tests.helpers import dataset_of, edited, wait_for
from workers.export import send_at_once

CLASSES = [
    uid.CTImageStorage,
    uid.RTStructureSetStorage,
    uid.RTPlanStorage,
    uid.SpatialRegistrationStorage,
    uid.RTDoseStorage,
]


class Clinic:
    def __init__(self, settings, database):
        self.settings, self.database = settings, database
        self.server = Listener(settings, database).start()

    @contextmanager
    def association(self, sender="SCANNER", abort=False):
        entity = AE(sender)
        for sop_class in [*CLASSES, "1.2.840.10008.1.1"]:
            entity.add_requested_context(sop_class, uid.ImplicitVRLittleEndian)
        link = entity.associate(
            "127.0.0.1", self.settings.dicom_port, evt_handlers=[(evt.EVT_CONN_OPEN, send_at_once)]
        )
        try:
            yield link
        finally:
            link.abort() if abort else link.release()
            wait_for(lambda: not self.server.active_associations)

    def send(self, files, settle=True, **options):
        with self.association(**options) as link:
            statuses = [link.send_c_store(dataset_of(data)).Status for data in files]
        if settle:
            self.settle()
        return statuses

    def look(self):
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


def treatment_plan(structure_set):
    reference = item(ReferencedSOPInstanceUID=dataset_of(structure_set).SOPInstanceUID)
    return edited(
        structure_set,
        SOPClassUID=uid.RTPlanStorage,
        SOPInstanceUID=uid.generate_uid(),
        ReferencedStructureSetSequence=[reference],
    )


def refers_to(plan):
    """The attribute by which a CBCT names its treatment plan."""
    reference = item(
        ReferencedSOPClassUID=uid.RTPlanStorage, ReferencedSOPInstanceUID=dataset_of(plan).SOPInstanceUID
    )
    return {"ReferencedInstanceSequence": [reference]}


def registration(*slices):
    frames = [item(FrameOfReferenceUID=dataset_of(data).FrameOfReferenceUID) for data in slices]
    return edited(
        slices[0],
        SOPClassUID=uid.SpatialRegistrationStorage,
        SOPInstanceUID=uid.generate_uid(),
        RegistrationSequence=frames,
    )
