"""Folders as people copy them, and choosing within them."""

import io
import subprocess
import zipfile

import pydicom
import pytest
from pydicom import uid

from couchside.dicom import folders
from couchside.dicom.folders import read_folder, walk
from couchside.dicom.inputs import match_reasons, read_cbct, read_plan
from couchside.dicom.write_structures import write_structures
from couchside.errors import InputError
from couchside.simulation.course import save_files
from couchside.structures import Structure
from tests.dicom_files import beside, reference, registration, rtplan, saved
from tests.helpers import circle, dataset_of, edited, parsed, program, tiny_plan, tiny_series

FIRST, REPLAN, CBCT = tiny_plan(label="First"), tiny_plan(label="Replan"), tiny_series()
FIRST_RP, REPLAN_RP = rtplan(FIRST[-1], "One"), rtplan(REPLAN[-1], "Two")
STRAYS = {"notes.txt": b"copied on Monday", "._IM1.dcm": bytes(300), "empty": b"", "viewer.exe": b"MZ" * 999}


def zipped(path, files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return path


def test_a_disc_with_a_dicomdir_and_no_extensions(tmp_path):
    (images := tmp_path / "DICOM" / "ST1").mkdir(parents=True)
    slices = [saved(dataset_of(edited(data, SeriesNumber=1)), uid.ExplicitVRLittleEndian) for data in CBCT]
    for number, data in enumerate(slices):
        (images / f"IM{number}").write_bytes(data)
    subprocess.run([program("dcmmkdir"), "-q", "+r", "DICOM"], cwd=tmp_path, check=True)
    (tmp_path / "DICOMDIR (1)").write_bytes((tmp_path / "DICOMDIR").read_bytes())
    (images / "loop").symlink_to(tmp_path)
    for name, data in STRAYS.items():
        (images / name).write_bytes(data)
    assert [data for _, data in walk(tmp_path)] == slices


def test_a_file_with_neither_preamble_nor_extension_is_found(tmp_path):
    dataset, buffer = pydicom.Dataset(dataset_of(FIRST[-1])), io.BytesIO()
    pydicom.dcmwrite(buffer, dataset, implicit_vr=True, little_endian=True)
    (save_files(FIRST[:-1], tmp_path) / "structures").write_bytes(buffer.getvalue())
    assert read_plan(read_folder(tmp_path)).header.label == "First"


def test_a_zip_is_read_alone_or_in_a_folder_and_nothing_is_unpacked(tmp_path):
    (inner := tmp_path / "inner").mkdir()
    files = {f"../export/{n}": data for n, data in enumerate(FIRST)} | STRAYS
    archive = zipped(inner / "Plan.ZIP", files)
    for path in (archive, inner):
        assert read_plan(read_folder(path)).header.label == "First"
    assert sorted(tmp_path.rglob("*")) == [inner, archive]


def test_a_zip_that_cannot_be_read_is_named(tmp_path):
    with pytest.raises(InputError, match="unpack it first"):
        read_folder(zipped(tmp_path / "a.zip", {"1": CBCT[0]}, zipfile.ZIP_LZMA))
    whole = zipped(tmp_path / "a.zip", {"1": CBCT[0]}).read_bytes()
    for damaged in (whole[:-40], whole[:90] + bytes(8) + whole[98:]):
        (tmp_path / "a.zip").write_bytes(damaged)
        with pytest.raises(InputError, match=r"a\.zip.* cannot be read"):
            read_folder(tmp_path)


def test_a_large_folder_is_read_again_rather_than_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "_KEPT_BYTES", 0)
    objects = read_folder(zipped(tmp_path / "a.zip", {str(n): data for n, data in enumerate(FIRST)}))
    assert not any(isinstance(source, pydicom.Dataset) for source, _ in objects)
    assert (read_plan(objects).ct.volume.array == read_plan(parsed(FIRST)).ct.volume.array).all()


def taken_for(plan):
    return edited(CBCT[0], ReferencedInstanceSequence=[reference(plan)])


def chosen(files, cbct=CBCT[0]):
    plan = read_plan(parsed(files), parsed([cbct])[0][1])
    assert plan.header.refers_to == [plan.ct.headers[0].series_uid]
    return plan.header.label


def test_the_evidence_settles_which_plan_is_meant():
    both, frame = FIRST + REPLAN, dataset_of(REPLAN[0]).FrameOfReferenceUID
    assert chosen([*both, FIRST_RP, REPLAN_RP], taken_for(FIRST_RP)) == "First"
    assert chosen([*both, FIRST_RP, REPLAN_RP, registration(REPLAN[0], CBCT[0])]) == "Replan"
    assert chosen(both, edited(CBCT[0], FrameOfReferenceUID=frame)) == "Replan"
    assert chosen([*both, FIRST_RP]) == "First"
    assert chosen([*both, rtplan(FIRST[-1], PlanIntent="VERIFICATION")]) == "Replan"
    assert chosen(FIRST, taken_for(FIRST_RP)) == "First"


@pytest.mark.parametrize(
    ("files", "cbct", "cause"),
    [
        ([*FIRST, *REPLAN, FIRST_RP, REPLAN_RP], CBCT[0], r"there are 2 \('First', 'Replan'\)"),
        ([*FIRST, FIRST_RP], taken_for(REPLAN_RP), r"another treatment plan \(RTPLAN\) than 'One'"),
        ([*FIRST, REPLAN_RP], taken_for(REPLAN_RP), "refers to a structure set that is not there"),
        ([*FIRST, rtplan(FIRST[-1], PlanIntent="VERIFICATION")], CBCT[0], "verification phantom"),
    ],
    ids=["two plans", "another plan", "its set is missing", "a phantom"],
)
def test_doubt_or_contradiction_is_refused(files, cbct, cause):
    with pytest.raises(InputError, match=cause):
        chosen(files, cbct)


def test_a_registration_to_another_ct_is_a_reason_for_review():
    (_, cbct), (_, first), (_, replan) = parsed([CBCT[0], FIRST[0], REPLAN[0]])
    objects = parsed([registration(REPLAN[0], CBCT[0])])
    assert match_reasons(objects, cbct, first) and not match_reasons(objects, cbct, replan)


def test_one_export_can_hold_both_scans_a_dose_and_our_own_result():
    ours = write_structures([Structure("A", [circle(5, 4)])], read_cbct(parsed(CBCT)), "AUTO", "")
    files = [*FIRST, *CBCT, ours, saved(beside(CBCT[0], uid.RTDoseStorage))]
    assert [header.ours for _, header in parsed([ours, FIRST[-1]])] == [True, False]
    assert read_cbct(parsed(files)).headers[0] == parsed(CBCT)[0][1]
    assert chosen(files) == "First"
    with pytest.raises(InputError, match="Couchside's own results"):
        chosen([*CBCT, ours])
