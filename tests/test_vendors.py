"""Real vendors' files. `python -m benchmarks.vendors` compares every structure; these take a few."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.vendors import TOLERANCE, compare
from couchside.dicom.folders import read_folder
from couchside.dicom.inputs import read_cbct, read_plan, require_listed_slices
from couchside.dicom.objects import read_object
from couchside.dicom.read_registration import couch_match
from couchside.dicom.read_structures import read_structures
from couchside.errors import IncompleteSeriesError, InputError
from couchside.rules import Role, assign_rules
from tests.helpers import program


@pytest.mark.parametrize(
    ("pattern", "names"),
    [("dicompyler-breast/rtss.dcm", ("Scar", "Lt Lung")), ("mim-phantom/invalid*", ("ROI-1", "ROI-2"))],
)
def test_volumes_agree_with_plastimatch(real_data, pattern, names):
    program("plastimatch")
    (path,) = real_data("vendor-objects").glob(pattern)
    differences = [abs(row.difference) for row in compare(path, 200, names)]
    assert len(differences) == len(names) and max(differences) < TOLERANCE


def test_varians_couch_match(real_data):
    folder = real_data("vendor-objects") / "varian-reg"
    dataset, header = read_object(folder / "REG_distinct09.dcm")
    ct = read_object(folder / "CT_distinct04.dcm")[1]
    plan, cbct = (
        replace(ct, frame_uid=entry.FrameOfReferenceUID, series_uid=series)
        for entry, series in zip(dataset.RegistrationSequence, header.series_uids, strict=True)
    )
    np.testing.assert_allclose(couch_match([dataset], cbct, plan)[:3, 3], [-14.78, 140.92, 44.47], atol=0.01)
    assert ct.suggests_cbct and len(ct.refers_to) == 1


def test_varians_isocentre_set_proves_a_scan_whole_and_is_never_a_plan(real_data):
    objects = read_folder(real_data("varian-obi") / "pypi-hq-head")
    (isocentres,) = (header for _, header in objects if header.marks_isocentre)
    slices = read_cbct(objects).headers
    assert require_listed_slices(slices, [isocentres])
    with pytest.raises(IncompleteSeriesError, match="lacks 2"):
        require_listed_slices(slices[:-2], [isocentres])
    with pytest.raises(InputError, match="with volumes"):
        read_plan(objects)


def test_a_tumour_typed_as_an_organ_is_not_refined_as_one(real_data):
    structures = read_structures(read_object(real_data("pinnacle-lung") / "RS.dcm")[0])
    assert structures[0].roi_type == "ORGAN"
    assert assign_rules(structures)["Tumor_c40"].role is not Role.ORGAN
