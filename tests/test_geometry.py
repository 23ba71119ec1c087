"""Geometry, with SimpleITK as the oracle."""

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.path import Path as Polygon

import couchside
from couchside.dicom.folders import read_folder
from couchside.dicom.inputs import read_cbct
from couchside.geometry import Grid, Volume
from couchside.registration.transform import Transform, jacobian, rigid_matrix
from couchside.simulation.course import Course, ct_files, save_files
from couchside.simulation.motion import smooth_noise
from couchside.simulation.scanner import POSITIONS, scanner_grid
from couchside.tensors import Image
from tests.helpers import CPU, dataset_of

SHIFT, ANGLES = (31.0, -17.0, 8.0), np.radians([4.0, -2.5, 6.0])


def to_itk(array, grid):
    image = sitk.GetImageFromArray(np.asarray(array, np.float32))
    image.SetOrigin(grid.affine[:3, 3].tolist())
    image.SetSpacing(grid.spacing_mm.tolist())
    image.SetDirection((grid.affine[:3, :3] / grid.spacing_mm).ravel().tolist())
    return image


def read_by_itk(folder):
    return sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)), sitk.sitkFloat32)


def assert_same_scan(volume, image, tolerance_mm):
    np.testing.assert_array_equal(volume.array, sitk.GetArrayFromImage(image))
    for index in [(0, 0, 0), (5, 2, 7), tuple((volume.grid.size - 1).tolist())]:
        np.testing.assert_allclose(
            volume.grid.to_lps(index), image.TransformIndexToPhysicalPoint(index), atol=tolerance_mm
        )


@pytest.mark.parametrize("tilt", [0, 0.3, 7])
@pytest.mark.parametrize("position", POSITIONS)
def test_series_lies_where_simpleitk_puts_it(tmp_path, position, tilt):
    rng = np.random.default_rng(0)
    grid = scanner_grid((12, -40, 333), (20, 14, 9), (0.8, 1.3, 2.5), position, tilt)
    files = ct_files(
        Volume(rng.integers(-1000, 3000, grid.shape).astype(np.int16), grid), "P", "1.2", "", position
    )
    save_files([files[i] for i in rng.permutation(len(files))], tmp_path)
    assert_same_scan(read_cbct(read_folder(tmp_path)).volume, read_by_itk(tmp_path), 1e-3)


@pytest.mark.parametrize("name", ["head-2012", "pypi-hq-head"])
def test_real_tilted_varian_scan_lies_where_simpleitk_puts_it(real_data, name):
    folder = real_data("varian-obi") / name
    series = read_cbct(read_folder(folder))
    names = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder), series.headers[0].series_uid)
    assert_same_scan(series.volume, sitk.ReadImage(names, sitk.sitkFloat32), 0.02)


@pytest.mark.parametrize("position", POSITIONS)
def test_warping_agrees_with_simpleitk(position):
    rng = np.random.default_rng(1)
    source = scanner_grid((30, -15, 10), (70, 60, 50), (2, 2.5, 3), position, -3)
    target = scanner_grid((0, 0, 0), (30, 36, 20), (1.5, 1.2, 2), position, 2)
    nodes = Grid.spanning((-60, -60, -60), (60, 60, 60), 4)
    image, field = (
        Image(smooth_noise(rng, source, 25), source),
        Image(3 * smooth_noise(rng, nodes, 50, 3), nodes),
    )
    euler = sitk.Euler3DTransform((0, 0, 0), *ANGLES, SHIFT)
    matrix = np.eye(4)
    matrix[:3] = np.c_[np.reshape(euler.GetMatrix(), (3, 3)), SHIFT]
    vectors = sitk.Cast(sitk.Compose([to_itk(part, nodes) for part in field.data]), sitk.sitkVectorFloat64)
    oracle = sitk.CompositeTransform([euler, sitk.DisplacementFieldTransform(sitk.Image(vectors))])

    expected = sitk.Resample(to_itk(image.data, source), to_itk(np.zeros(target.shape), target), oracle)
    np.testing.assert_allclose(
        Transform(matrix, field).pull(image, target), sitk.GetArrayFromImage(expected), atol=0.03
    )
    expected = sitk.GetArrayFromImage(sitk.DisplacementFieldJacobianDeterminant(vectors))
    np.testing.assert_allclose(jacobian(field)[1:-1, 1:-1, 1:-1], expected[1:-1, 1:-1, 1:-1], atol=1e-4)


@given(st.integers(0, 1000))
def test_inverse_undoes_a_transform(seed):
    rng = np.random.default_rng(seed)
    nodes = Grid.spanning((-60, -60, -60), (60, 60, 60), 4)
    matrix = rigid_matrix(rng.normal(0, 0.1, 3), rng.normal(0, 200, 3), np.zeros(3))
    transform = Transform(matrix, Image(3 * smooth_noise(rng, nodes, 50, 3), nodes))
    points = torch.tensor(rng.uniform(-50, 50, (50, 3)), dtype=torch.float32)
    assert (transform.inverse(transform(points), polish=8) - points).abs().max() < 0.02


@pytest.mark.parametrize(
    ("planned", "treated"), [("HFS", "HFP"), ("HFP", "FFS"), ("FFS", "FFP"), ("FFP", "HFS")]
)
def test_contours_land_where_simpleitk_moved_the_anatomy(tmp_path, patient, planned, treated):
    course = Course(patient, "P", pixels=160, position=planned)
    save_files(course.plan_files, tmp_path / "plan")
    centre = np.array([-120.0, 64.0, 250.0])
    euler = sitk.Euler3DTransform(centre.tolist(), *ANGLES, (np.array([6, -11, 4]) - centre).tolist())
    grid = scanner_grid(centre.tolist(), (150, 150, 70), (1.5, 1.5, 2.5), treated, tilt_degrees=3)
    blank = to_itk(np.zeros(grid.shape), grid)
    moved = sitk.GetArrayFromImage(
        sitk.Resample(to_itk(patient.hu.data, patient.hu.grid), blank, euler, defaultPixelValue=-1000)
    )
    save_files(
        ct_files(Volume(moved.round().astype(np.int16), grid), "P", "1.2", "", treated), tmp_path / "cbct"
    )

    result = couchside.adapt(
        tmp_path / "plan", tmp_path / "cbct", registration="rigid", refine=False, device="cpu"
    )

    dataset, scan = dataset_of(result.rtstruct), read_by_itk(tmp_path / "cbct")
    drawings = {
        roi.ROIName: item
        for roi, item in zip(dataset.StructureSetROISequence, dataset.ROIContourSequence, strict=True)
    }
    pixels = np.indices(grid.shape[1:])[::-1].reshape(2, -1).T
    for name in ("Parotid_L", "Parotid_R", "GTV"):
        mask = np.zeros(grid.shape, bool)
        for contour in drawings[name].ContourSequence:
            points = np.array(contour.ContourData, float).reshape(-1, 3).tolist()
            index = np.array([scan.TransformPhysicalPointToContinuousIndex(point) for point in points])
            plane = round(index[0, 2])
            assert np.abs(index[:, 2] - plane).max() < 0.01
            mask[plane] ^= Polygon(index[:, :2]).contains_points(pixels).reshape(grid.shape[1:])
        shape = patient.organs[name].distance
        truth = (
            sitk.GetArrayFromImage(
                sitk.Resample(to_itk(shape.data, shape.grid), blank, euler, defaultPixelValue=9)
            )
            < 0
        )
        assert 2 * (mask & truth).sum() / (mask.sum() + truth.sum()) > 0.96, name


def test_flipped_axes_are_copied_exactly():
    grid = scanner_grid((1, 2, 3), (5, 6, 7), (2, 2, 2), "FFS")
    image, upright = Image(torch.rand(grid.shape), grid), Grid.spanning(*grid.bounds, 2)
    torch.testing.assert_close(
        image.on(upright).data, image.sample(Image(torch.zeros(upright.shape, device=CPU), upright).points())
    )
