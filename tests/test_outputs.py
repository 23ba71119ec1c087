"""Keyholes, registration objects and NIfTI files, read back by other tools."""

import base64
import json
import subprocess
import sys
from datetime import datetime

import numpy as np
import pytest
import SimpleITK as sitk
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.path import Path as Polygon
from scipy.ndimage import gaussian_filter

import couchside
from benchmarks.vendors import plastimatch_mask
from cli.adapt import adapt
from couchside import pipeline
from couchside.contours.trace import trace
from couchside.dicom.inputs import read_cbct
from couchside.dicom.keyholes import keyholed, with_keyholes
from couchside.dicom.read_registration import couch_match
from couchside.dicom.read_structures import read_structures
from couchside.dicom.write_registration import RegistrationWriter
from couchside.dicom.write_structures import write_structures
from couchside.geometry import Grid, apply_affine
from couchside.registration.transform import rigid_matrix
from couchside.simulation.course import save_files, structure_file
from couchside.structures import Structure
from tests.dicom_files import errors_by_dciodvfy, registration
from tests.helpers import circle, dataset_of, edited, parsed, program, tiny_series

CBCT, CT = tiny_series(), tiny_series("CT simulator", StudyInstanceUID="1.2.4")
SCAN, PLAN = read_cbct(parsed(CBCT)), read_cbct(parsed(CT))
TODAY, PLANNED = SCAN.headers[0], PLAN.headers[0]
MOVE = rigid_matrix(np.radians([3, -5, 8]), np.array([7.0, -13, 22]), np.array([15.0, 4, -9]))
WRITER = RegistrationWriter(SCAN, PLAN.headers, "0209 1430 AUTO", "1.2.3", datetime(2026, 2, 9))
RINGS = [circle(r, z, (15, 15)) for r in (13, 9, 5, 2) for z in (4, 6)]


def plastimatch(*arguments, cwd):
    subprocess.run([program("plastimatch"), *arguments], cwd=cwd, check=True, capture_output=True)


def filled(loops, points):
    return sum(Polygon(loop[:, :2]).contains_points(points).astype(int) for loop in loops)


@given(st.integers(0, 10_000))
def test_keyholes_fill_the_same_pixels_with_no_loop_over_another(seed):
    rng, grid = np.random.default_rng(seed), Grid.spanning((0, 0, 0), (39, 39, 0), 1)
    loops = [loop.round(3) for loop in trace(gaussian_filter(rng.normal(-0.1, 1, grid.shape), 1), grid)]
    points, joined = rng.uniform(0, 39, (3000, 2)), keyholed(loops)
    np.testing.assert_array_equal(filled(joined, points), filled(loops, points) % 2)


def test_plastimatch_reads_both_kinds_of_hole_as_they_were_drawn(tmp_path):
    program("plastimatch")
    structures = [Structure("Rings", RINGS), Structure("Clip", points=[np.ones(3), np.ones(3) + [3, 0, 0]])]
    nested = write_structures(structures, SCAN, "x", "Ünïcode")
    keyhole = with_keyholes(nested)
    grid = Grid.spanning((0.03, 0.02, 0), (30, 30, 10), (0.25, 0.25, 2))
    radius = np.hypot(*(grid.to_lps(np.indices(grid.shape)[::-1].T).T[:2] - 15))
    truth = (np.digitize(radius, [2, 5, 9, 13]) % 2 == 1) & np.isin(range(6), [2, 3])[:, None, None]
    for data, xor in ((nested, True), (keyhole, False)):
        assert not errors_by_dciodvfy(data, tmp_path, "RTStructureSet")
        assert (plastimatch_mask(tmp_path / "checked", 0, grid, xor) != truth).sum() < 0.005 * truth.sum()
    rings, clip = read_structures(dataset_of(keyhole))
    assert (len(rings.loops), len(clip.points)) == (4, 2)
    assert dataset_of(keyhole).StructureSetDescription == "Ünïcode"


def test_a_changed_set_gets_a_new_uid_and_a_resend_keeps_it():
    nested, solid = (write_structures([Structure("A", s)], SCAN, "x", "") for s in (RINGS, RINGS[:2]))
    keyhole = with_keyholes(nested)
    assert keyhole == with_keyholes(nested) and with_keyholes(solid) == solid
    changed = dataset_of(keyhole)
    assert changed.file_meta.MediaStorageSOPInstanceUID == changed.SOPInstanceUID
    assert changed.SOPInstanceUID != dataset_of(nested).SOPInstanceUID


def test_keyholes_need_no_torch():
    code = "import sys, couchside.dicom.keyholes; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def match(*files, cbct=TODAY):
    return couch_match(map(dataset_of, files), cbct, PLANNED)


def test_the_couch_match_is_read_in_either_direction_and_in_steps():
    shift = rigid_matrix(np.zeros(3), np.array([40.0, 0, -3]), np.zeros(3))
    forms = [
        registration(CT[0], CBCT[0], MOVE),
        registration(CBCT[0], CT[0], np.linalg.inv(MOVE)),
        registration(CT[0], CBCT[0], shift, MOVE @ np.linalg.inv(shift)),
    ]
    for data in forms:
        np.testing.assert_allclose(match(data), MOVE, atol=1e-6)
    early, late = (registration(CT[0], CBCT[0], m, ContentTime=t) for m, t in ((shift, "09"), (MOVE, "10")))
    np.testing.assert_allclose([match(early, late), match(late, early)], [MOVE] * 2, atol=1e-6)
    header = parsed(forms)[0][1]
    assert set(header.series_uids) == {TODAY.series_uid, PLANNED.series_uid}
    assert set(header.refers_to) == {TODAY.frame_uid, PLANNED.frame_uid}
    assert parsed([forms[0].replace(b"1.000000000", b"1.000000001", 1)])[0][1].content != header.content


def test_a_registration_that_does_not_apply_gives_no_start():
    moved_already = parsed([edited(CBCT[0], FrameOfReferenceUID=PLANNED.frame_uid)])[0][1]
    another_day = edited(CBCT[0], SeriesInstanceUID="1.2.9")
    assert match(registration(CT[0], CBCT[0], MOVE), cbct=moved_already) is None
    assert match(registration(CT[0], another_day, MOVE)) is None
    assert match(registration(CT[0], CBCT[0], MOVE @ np.diag([-1, 1, 1, 1]))) is None
    assert match(WRITER.rigid(MOVE)) is None


def test_the_rigid_reg_is_the_one_that_plastimatch_writes_for_the_same_motion(tmp_path):
    """Plastimatch writes REGs, but cannot read them."""
    motion = sitk.AffineTransform(MOVE[:3, :3].ravel().tolist(), MOVE[:3, 3].tolist())
    sitk.WriteTransform(motion, str(tmp_path / "motion.tfm"))
    scans = "--fixed-rcs", save_files(CBCT, tmp_path / "a"), "--moving-rcs", save_files(CT, tmp_path / "b")
    plastimatch("xf-convert", "--input", "motion.tfm", "--output-dicom", "reg", *scans, cwd=tmp_path)
    (theirs,) = (path.read_bytes() for path in (tmp_path / "reg").rglob("*.dcm"))
    ours = WRITER.rigid(MOVE)
    assert not errors_by_dciodvfy(ours, tmp_path, "SpatialRegistration")
    assert dataset_of(ours).FrameOfReferenceUID == dataset_of(theirs).FrameOfReferenceUID
    for data in (theirs, edited(ours, ManufacturerModelName="")):
        np.testing.assert_allclose(match(data), MOVE, atol=1e-3)


def field_by_dcmtk(path):
    """Return a deformable REG's field as an ITK image, by the words of PS3.3 C.20.3."""
    tree = json.loads(subprocess.run([program("dcm2json"), path], capture_output=True, check=True).stdout)
    (source,) = (entry for entry in tree["00640002"]["Value"] if "00640005" in entry)
    for tag in ("0064000F", "00640010"):
        assert source[tag]["Value"][0]["300600C6"]["Value"] == np.eye(4).ravel().tolist()
    grid = source["00640005"]["Value"][0]
    vectors = np.frombuffer(base64.b64decode(grid["00640009"]["InlineBinary"]), "<f4")
    image = sitk.GetImageFromArray(vectors.reshape(*grid["00640007"]["Value"][::-1], 3).astype(float))
    row, column = np.reshape(grid["00200037"]["Value"], (2, 3)).astype(float)
    image.SetDirection(np.c_[row, column, np.cross(row, column)].ravel().tolist())
    image.SetOrigin(grid["00200032"]["Value"])
    image.SetSpacing(grid["00640008"]["Value"])
    return image, tree["00200052"]["Value"][0], source["00640003"]["Value"][0]


def moved_by(field, points):
    transform = sitk.DisplacementFieldTransform(sitk.Cast(field, sitk.sitkVectorFloat64))
    return np.array([transform.TransformPoint(point) for point in points.tolist()])


def test_a_deformable_reg_maps_the_cbct_to_the_plan_on_any_axes(tmp_path):
    grid = Grid((9, 8, 7), MOVE @ np.diag([3, 4, 5, 1]))
    nodes = grid.to_lps(np.indices(grid.shape)[::-1].transpose(1, 2, 3, 0))
    data = WRITER.deformable(grid, apply_affine(MOVE, nodes) - nodes)
    assert not errors_by_dciodvfy(data, tmp_path, "DeformableSpatialRegistration")
    field, registered, source = field_by_dcmtk(tmp_path / "checked")
    assert (registered, source) == (TODAY.frame_uid, PLANNED.frame_uid)
    points = grid.to_lps(np.random.default_rng(0).uniform(0, 6, (20, 3)))
    np.testing.assert_allclose(moved_by(field, points), apply_affine(MOVE, points), atol=1e-3)


NAMES = ["GTV", "../../up/and away", "gtv"]


@pytest.fixture(scope="module")
def case(course, fraction, tmp_path_factory):
    """Run the command once with every output, and keep what the pipeline was given and gave."""
    folder = tmp_path_factory.mktemp("case")
    kept = [s for s in course.structures if s.name in ("GTV", "Parotid_L", "Body")]
    tumour = next(s for s in kept if s.name == "GTV")
    kept += [Structure(name, tumour.loops, roi_type="CONTROL", colour=(1, 2, 3)) for name in NAMES[1:]]
    save_files([*course.ct_files, structure_file(kept, course.ct_files)], folder / "plan")
    couch = registration(course.ct_files[0], fraction.files[0], fraction.motion.matrix)
    save_files([*fraction.files, couch], folder / "cbct")
    seen, run = {}, pipeline.run

    def spy(*arguments):
        seen.update(start=arguments[-1], outcome=run(*arguments))
        return seen["outcome"]

    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(pipeline, "run", spy)
        options = ["--no-refine", "--device=cpu", "--holes=keyhole", "--reg", "--masks", "--field"]
        paths = [str(folder / "plan"), str(folder / "cbct"), f"--out={folder / 'out'}"]
        assert CliRunner().invoke(adapt, paths + options, catch_exceptions=False).exit_code == 0
    return folder, seen["start"], seen["outcome"]


def test_adapt_starts_from_the_couch_match(case, fraction):
    np.testing.assert_allclose(case[1], fraction.motion.matrix, atol=1e-5)


def test_every_form_of_the_motion_agrees(case, fraction):
    folder, _, outcome = case
    transform = outcome.registration.transform
    grid = fraction.volume.grid
    points = grid.to_lps(np.random.default_rng(0).uniform(0.25, 0.75, (200, 3)) * grid.size)
    expected = transform(transform.field.data.new_tensor(points)).numpy()
    out = folder / "out"
    for field in (sitk.ReadImage(out / "field.nii.gz"), field_by_dcmtk(out / "REG_deformable.dcm")[0]):
        assert np.abs(moved_by(field, points) - expected).max() < 0.2
    rigid = dataset_of((out / "REG_rigid.dcm").read_bytes())
    today, planned = rigid.RegistrationSequence
    matrix = planned.MatrixRegistrationSequence[0].MatrixSequence[0].FrameOfReferenceTransformationMatrix
    np.testing.assert_allclose(np.reshape(matrix, (4, 4)) @ transform.matrix, np.eye(4), atol=1e-6)
    assert max(len(number.original_string) for number in matrix) <= 16
    assert len(today.ReferencedImageSequence) == len(fraction.files)
    assert len(planned.ReferencedImageSequence) == len(list((folder / "plan").iterdir())) - 1


def test_plastimatch_carries_the_plans_contour_onto_our_mask_by_the_deformable_reg(case, course):
    out, work = case[0] / "out", case[0] / "work"
    work.mkdir()
    sitk.WriteImage(
        sitk.Cast(field_by_dcmtk(out / "REG_deformable.dcm")[0], sitk.sitkVectorFloat32), work / "vf.mha"
    )
    (structure_set,) = sorted((case[0] / "plan").iterdir())[-1:]
    structures = read_structures(dataset_of(structure_set.read_bytes()))
    number = [structure.name for structure in structures].index("Parotid_L")
    points = np.concatenate(structures[number].loops)
    grid = Grid.spanning(points.min(0) - 6, points.max(0) + 6, (0.5, 0.5, 3))
    planned = sitk.GetImageFromArray(100 * plastimatch_mask(structure_set, number, grid).astype(np.float32))
    planned.SetOrigin(grid.affine[:3, 3].tolist())
    planned.SetSpacing(grid.spacing_mm.tolist())
    sitk.WriteImage(planned, work / "planned.mha")
    ours = out / "masks" / "Parotid_L.nii.gz"
    warp = "warp", "--input", "planned.mha", "--xf", "vf.mha", "--fixed", ours, "--output-img", "today.mha"
    plastimatch(*warp, cwd=work)
    a, b = (sitk.GetArrayFromImage(sitk.ReadImage(path)) for path in (work / "today.mha", ours))
    assert 2 * ((a > 50) & (b > 0)).sum() / ((a > 50).sum() + b.sum()) > 0.97


def test_names_stay_text_and_the_set_keeps_the_plans_colours_and_types(case):
    folder, _, outcome = case
    names = json.loads((folder / "out" / "masks" / "names.json").read_text())
    assert names.keys() == {path.name for path in (folder / "out" / "masks").glob("*.gz")}
    assert [names[f"{stem}.nii.gz"] for stem in ("GTV", "up_and_away", "gtv_2")] == NAMES
    mask = sitk.ReadImage(folder / "out" / "masks" / "GTV.nii.gz")
    volume_cc = sitk.GetArrayFromImage(mask).sum() * np.prod(mask.GetSpacing()) / 1000
    assert volume_cc == pytest.approx(outcome.report.structures["GTV"].volume_cc, rel=0.03)
    dataset = dataset_of((folder / "out" / "RS.dcm").read_bytes())
    found = {structure.name: structure for structure in read_structures(dataset)}
    assert (found["gtv"].colour, found["gtv"].roi_type) == ((1, 2, 3), "CONTROL")
    assert "Dice estimate" in found["GTV"].description and len(dataset.StructureSetLabel) <= 16
    assert {roi.ROIGenerationAlgorithm for roi in dataset.StructureSetROISequence} == {"AUTOMATIC"}


def test_an_uneven_cbct_gets_contours_on_its_own_planes_and_replaces_an_earlier_result(case, fraction):
    folder, _, outcome = case
    kept = fraction.files[:30] + fraction.files[31::2]
    save_files([edited(data, InstanceNumber=k) for k, data in enumerate(kept)], folder / "uneven")
    result = couchside.adapt(folder / "plan", folder / "uneven", registration="rigid", refine=False)
    heights = {header.sop_uid: header.slices[0][2] for _, header in parsed(kept)}
    tumours = []
    for drawing in dataset_of(result.rtstruct).ROIContourSequence:
        for contour in drawing.ContourSequence:
            (image,) = contour.ContourImageSequence
            z = heights[image.ReferencedSOPInstanceUID]
            assert abs(contour.ContourData[2] - z) < 0.002 and contour.NumberOfContourPoints >= 3
            tumours += [z] * (drawing.ROIDisplayColor == [1, 2, 3])
    even = outcome.contours["GTV"].shown.interior[:, 2]
    assert (min(tumours), max(tumours)) == pytest.approx((float(even.min()), float(even.max())), abs=6)

    result.save(out := folder / "again", reg=True, masks=True, field=True)
    assert result.deformable_reg() is None and (out / "REG_rigid.dcm").read_bytes() == result.rigid_reg()
    (out / "masks" / "mine.nii.gz").touch()
    result.save(out)
    assert {path.name for path in out.rglob("*.*")} == {"RS.dcm", "report.json", "mine.nii.gz"}
