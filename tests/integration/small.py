"""The smallest case that passes through the real registration, refiner and checks: one gland."""

import re
import secrets
from functools import cache

import numpy as np
from pydicom import uid

from couchside.simulation.course import ct_files, structure_file
from couchside.simulation.motion import daily_motion
from couchside.simulation.patient import Patient
from couchside.simulation.phantom import make_phantom
from couchside.simulation.scanner import cone_beam_ct, planning_ct, scanner_grid

ORGAN = "Glnd_Submand_L"
_LEVEL_MM = -34
TEMPLATE_ID = "SECRET-000000000"
_UID = re.compile(rb"(2\.25|1\.2\.826\.0\.1\.3680043\.8\.498)\.\d{20,}")  # ours, and pydicom's


@cache
def _templates():
    phantom, rng, study = make_phantom(0), np.random.default_rng(1), uid.generate_uid(None)
    planned = Patient(phantom.hu, {ORGAN: phantom.organs[ORGAN]})
    ct, structures = planning_ct(planned, scanner_grid((0, 0, _LEVEL_MM), (80, 80, 28), (2.5, 2.5, 3)), rng)
    motion = daily_motion(phantom, rng, phantom.isocentre, severity=0.3)
    grid = scanner_grid((0, 0, _LEVEL_MM - phantom.isocentre[2]), (80, 80, 20), (2.75, 2.75, 3))
    slices = ct_files(ct, TEMPLATE_ID, study, "CT simulator")
    # A model of its own, or it would be flagged as short beside other tests' scans.
    scan = ct_files(cone_beam_ct(phantom, motion, grid, rng, 0.5), TEMPLATE_ID, study, "Small cone-beam CT")
    return [*slices, structure_file(structures, slices)], scan


def renamed(files, patient_id):
    """Return simulated files with new UIDs, and this ID in place of `TEMPLATE_ID`. No length changes."""

    @cache
    def fresh(old):
        return old[:-18] + b"%018d" % secrets.randbelow(10**18)

    ids = TEMPLATE_ID.encode(), patient_id.encode()
    return [_UID.sub(lambda found: fresh(found[0]), data).replace(*ids) for data in files]


def new_id():
    return f"SECRET-{secrets.randbelow(10**9):09}"


class SmallPatient:
    """Has an `id` and a `plan` of its own."""

    def __init__(self):
        self.id = new_id()
        self.plan = renamed(_templates()[0], self.id)

    def scan(self):
        """Return a new CBCT's slices, in a frame of reference of its own."""
        return renamed(_templates()[1], self.id)
