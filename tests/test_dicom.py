import io
import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom import uid

from couchside.dicom.folders import read_folder
from couchside.dicom.inputs import read_cbct, read_plan
from couchside.dicom.objects import Identity, Kind, read_object
from couchside.dicom.read_structures import read_structures
from couchside.dicom.write_structures import write_structures
from couchside.dicom.writing import encode
from couchside.errors import IncompleteSeriesError, InputError
from couchside.simulation.course import save_files
from couchside.structures import Structure
from tests.helpers import circle, dataset_of, edited, parsed, program, tiny_plan, tiny_series

SLICES = tiny_series(slices=12)
PLAN = tiny_plan()


def test_a_gap_is_named():
    with pytest.raises(IncompleteSeriesError, match=r"gaps: 2 missing, with up to 6\.0 mm"):
        read_cbct(parsed(SLICES[:4] + SLICES[6:]))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"ImagePositionPatient": [3, 0, 8]}, "shifted sideways"),
        ({"ImagePositionPatient": [0, 0, 6]}, "same position"),
        ({"PixelSpacing": [1, 1]}, "differ in size"),
        ({"PatientID": "P2"}, "different patients"),
        ({"SOPInstanceUID": dataset_of(SLICES[0]).SOPInstanceUID}, "same SOP instance UID"),
        ({"SeriesInstanceUID": "1.2"}, "exactly one CT series"),
        ({"RescaleIntercept": None}, "no RescaleIntercept"),
        ({"ImageOrientationPatient": [1, 0, 0, 1, 0, 0]}, "impossible"),
        ({"Rows": 64}, "too few pixels"),
        ({"Rows": 60000}, "a side may have"),
    ],
)
def test_an_odd_slice_is_named(changes, cause):
    with pytest.raises(InputError, match=cause):
        read_cbct(parsed([*SLICES[:4], edited(SLICES[4], **changes), *SLICES[5:]]))


def test_a_scout_image_in_the_series_is_passed_over():
    scout = edited(
        SLICES[0], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"], ImageOrientationPatient=[1, 0, 0, 0, 0, -1]
    )
    assert read_cbct(parsed([scout, *SLICES])).volume.grid.shape[0] == 12


def test_a_copy_in_another_syntax_counts_once():
    copy, buffer = dataset_of(SLICES[3]), io.BytesIO()
    copy.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    copy.save_as(buffer)
    assert read_cbct(parsed([*SLICES, buffer.getvalue()])).volume.grid.shape[0] == 12


@given(st.sampled_from([SLICES[0], PLAN[-1]]), st.data())
def test_damage_is_an_input_error_or_harmless(original, data):
    damaged = bytearray(original)
    for _ in range(data.draw(st.integers(1, 8))):
        damaged[data.draw(st.integers(132, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    try:
        dataset, header = read_object(io.BytesIO(damaged))
        loops = [loop for structure in read_structures(dataset) for loop in structure.loops]
    except InputError as error:
        assert "Phantom" not in str(error)
    else:
        assert header.sop_uid and all(np.isfinite(loop).all() for loop in loops)


@pytest.mark.parametrize("original", [SLICES[0], PLAN[-1]], ids=["slice", "structure set"])
def test_a_file_cut_short_is_refused(original):
    with pytest.raises(InputError):
        read_object(io.BytesIO(original[: len(original) * 3 // 4]))


def test_folders_may_hold_stray_files_but_not_damaged_slices(tmp_path):
    save_files(PLAN, tmp_path / "nested" / "deeper")
    (tmp_path / "notes.txt").write_text("copied on Monday")
    (tmp_path / "Thumbs.db").write_bytes(bytes(range(256)))
    assert read_plan(read_folder(tmp_path)).structures[0].name == "Brainstem"
    (tmp_path / "last").write_bytes(PLAN[0][:-50])
    with pytest.raises(InputError, match=r"last: .* cut short"):
        read_folder(tmp_path)


def test_a_structure_set_of_another_series_is_refused():
    with pytest.raises(InputError, match="was drawn on is not there"):
        read_plan(parsed([*tiny_plan()[:-1], PLAN[-1]]))


@pytest.mark.parametrize(
    ("name", "birth", "conflict"),
    [
        ("DOE^JANE^^", "", None),
        ("", "19700101", None),
        ("Doe^Joan", "", "patient name"),
        ("", "19700102", "birth date"),
    ],
)
def test_identities_conflict_only_on_what_both_give(name, birth, conflict):
    assert Identity("1", "", "Doe^Jane", "19700101").conflict(Identity("1", "X", name, birth)) == conflict


def test_one_bad_contour_spares_the_rest_and_is_reported():
    good = circle(5, 4, (15, 15))
    data = write_structures(
        [Structure("A", [good, good[:2], good + 777])], read_cbct(parsed(SLICES)), "x", ""
    )
    (structure,) = read_structures(dataset_of(data.replace(b"797.000", b"797,000")))
    assert len(structure.loops) == 1 and len(structure.notes) == 2 and structure.damaged


def test_rois_are_joined_by_number_and_twins_are_told_apart():
    structures = [Structure("A", [circle(r, 4)], roi_type=t) for r, t in ((3, "GTV"), (6, "ORGAN"))]
    dataset = dataset_of(write_structures([*structures, Structure("B")], read_cbct(parsed(SLICES)), "x", ""))
    dataset.ROIContourSequence = list(dataset.ROIContourSequence)[1::-1]
    found = read_structures(dataset_of(encode(dataset)))
    assert [(s.name, s.roi_type, [loop[0, 0] for loop in s.loops]) for s in found] == [
        ("A", "GTV", [3]),
        ("A (2)", "ORGAN", [6]),
        ("B", "", []),
    ]


@pytest.mark.parametrize(
    ("scan_set", "patient", "roi", "written"),
    [
        (None, "Doe", "Cord", None),
        (None, "Doe", "Rückenmark", "ISO_IR 192"),
        ("ISO_IR 100", "Müller", "Rückenmark", "ISO_IR 100"),
        ("ISO_IR 100", "Müller", "脊髄", "ISO_IR 192"),
    ],
)
def test_character_set_is_the_scans_unless_it_cannot_spell(scan_set, patient, roi, written):
    scan = read_cbct(parsed(tiny_series(SpecificCharacterSet=scan_set or "", PatientName=patient)))
    dataset = dataset_of(write_structures([Structure(roi, [circle(5, 4)])], scan, "x", ""))
    assert (dataset.get("SpecificCharacterSet") or None) == written
    assert (dataset.PatientName, dataset.StructureSetROISequence[0].ROIName) == (patient, roi)


def test_written_set_refers_to_the_scan_and_is_valid(tmp_path):
    scan = read_cbct(parsed(SLICES))
    structures = [
        Structure("Long", [circle(1000 / 3, 6, points=9000)]),
        Structure("Point", points=[np.array([1.0, 2, 3.9])]),
    ]
    (tmp_path / "RS.dcm").write_bytes(data := write_structures(structures, scan, "label", "about"))
    dataset, header = parsed([data])[0]
    assert (header.frame_uid, header.refers_to) == (scan.headers[0].frame_uid, [scan.headers[0].series_uid])
    assert set(header.slice_uids) == {each.sop_uid for each in scan.headers}
    assert dataset.ApprovalStatus == "UNAPPROVED"
    assert dataset.file_meta.TransferSyntaxUID == uid.ImplicitVRLittleEndian
    contour = dataset.ROIContourSequence[0].ContourSequence[0]
    assert contour.ContourImageSequence[0].ReferencedSOPInstanceUID == scan.headers[3].sop_uid
    assert max(len(number.original_string) for number in contour.ContourData) <= 16
    verdict = subprocess.run(
        [program("dciodvfy"), tmp_path / "RS.dcm"], capture_output=True, text=True
    ).stderr
    assert "RTStructureSet" in verdict and "Error" not in verdict, verdict


def test_every_vendors_object_is_read(real_data):
    objects = [read_object(path) for path in real_data("vendor-objects").rglob("*.dcm")]
    assert {header.kind for _, header in objects} == set(Kind)
    for dataset, header in objects:
        if header.kind is Kind.STRUCTURES:
            assert len(read_structures(dataset)) == len(dataset.StructureSetROISequence)


def test_anonymised_scan_with_one_uid_for_all_slices_is_refused(real_data):
    with pytest.raises(InputError, match="same SOP instance UID"):
        read_cbct(read_folder(real_data("varian-obi") / "catphan-pelvis"))
