"""SimpleITK's rigid registration followed by its Demons, the fastest open deformable registration.

It is given a 2 mm grid, the field of view and a start within a few mm, and only its own work is timed.
"""

import time
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from couchside.dicom.folders import read_folder
from couchside.dicom.inputs import read_cbct, read_plan
from couchside.geometry import Array, Volume

_GRID_MM = 2.0
_PLAN_HALF_WIDTH = 80  # voxels kept on each side of the CBCT's axis


def _image(array: Array, affine: Array) -> sitk.Image:
    image, spacing = sitk.GetImageFromArray(array), np.linalg.norm(affine[:3, :3], axis=0)
    image.SetOrigin(affine[:3, 3].tolist())
    image.SetSpacing(spacing.tolist())
    image.SetDirection((affine[:3, :3] / spacing).ravel().tolist())
    return image


def _reduce(image: sitk.Image, mm: float) -> sitk.Image:
    resample = sitk.ResampleImageFilter()
    resample.SetReferenceImage(image)
    resample.SetOutputSpacing([mm] * 3)
    resample.SetSize((np.multiply(image.GetSize(), image.GetSpacing()) // mm).astype(int).tolist())
    resample.SetDefaultPixelValue(-1000)
    return resample.Execute(sitk.SmoothingRecursiveGaussian(image, 0.8))


def _middle(image: sitk.Image) -> tuple[float, ...]:
    return tuple(image.TransformContinuousIndexToPhysicalPoint(np.divide(image.GetSize(), 2).tolist()))


def time_peer(case: Path) -> float:
    ct, cbct = read_plan(read_folder(case / "plan")).ct.volume, read_cbct(read_folder(case / "cbct")).volume
    truth = np.load(case / "truth.npz")
    return _time_simpleitk(ct, cbct, truth["field_of_view"], truth["isocentre"])


def _time_simpleitk(ct: Volume, cbct: Volume, seen: Array, isocentre: Array) -> float:
    """Return the seconds that it takes. `isocentre` is where the CBCT's origin lies in the plan."""
    fixed = _reduce(_image(cbct.array.astype(np.float32), cbct.grid.affine), _GRID_MM)
    mask = sitk.Resample(
        _image(seen.astype(np.uint8), cbct.grid.affine), fixed, interpolator=sitk.sitkNearestNeighbor
    )
    shapes = sitk.LabelShapeStatisticsImageFilter()
    shapes.Execute(mask)
    box = shapes.GetBoundingBox(1)
    fixed, mask = (sitk.RegionOfInterest(image, box[3:], box[:3]) for image in (fixed, mask))
    moving = _reduce(_image(ct.array.astype(np.float32), ct.grid.affine), _GRID_MM)
    moving.SetOrigin((moving.GetOrigin() - isocentre).tolist())
    x, y, _ = moving.TransformPhysicalPointToIndex(_middle(fixed))
    moving = moving[
        max(x - _PLAN_HALF_WIDTH, 0) : x + _PLAN_HALF_WIDTH,
        max(y - _PLAN_HALF_WIDTH, 0) : y + _PLAN_HALF_WIDTH,
    ]

    start = time.perf_counter()
    aligned = sitk.Resample(moving, fixed, _rigid(fixed, moving, mask), defaultPixelValue=-1000)
    _demons(fixed, sitk.Mask(aligned, mask, outsideValue=-1000))
    return time.perf_counter() - start


def _rigid(fixed: sitk.Image, moving: sitk.Image, mask: sitk.Image) -> sitk.Transform:
    rigid = sitk.ImageRegistrationMethod()
    rigid.SetInitialTransform(sitk.Euler3DTransform(_middle(fixed)))
    rigid.SetShrinkFactorsPerLevel([4, 2, 1])
    rigid.SetSmoothingSigmasPerLevel([4, 2, 0])
    rigid.SetOptimizerAsRegularStepGradientDescent(learningRate=2.0, minStep=0.01, numberOfIterations=100)
    rigid.SetOptimizerScalesFromPhysicalShift()
    rigid.SetMetricAsMattesMutualInformation(numberOfHistogramBins=48)
    rigid.SetMetricFixedMask(mask)
    rigid.SetMetricSamplingStrategy(rigid.RANDOM)
    rigid.SetMetricSamplingPercentagePerLevel([0.5, 0.15, 0.03], seed=1)
    return rigid.Execute(fixed, moving)


def _demons(fixed: sitk.Image, moving: sitk.Image) -> None:
    fixed = sitk.HistogramMatching(fixed, moving, numberOfHistogramLevels=1024, numberOfMatchPoints=7)
    demons = sitk.FastSymmetricForcesDemonsRegistrationFilter()
    demons.SetStandardDeviations(1.5)
    fields: list[sitk.Image] = []
    for mm, passes in {8.0: 50, 4.0: 50, _GRID_MM: 30}.items():
        a, b = fixed, moving
        if mm > _GRID_MM:
            a, b = (_reduce(sitk.SmoothingRecursiveGaussian(image, mm / 2), mm) for image in (a, b))
        demons.SetNumberOfIterations(passes)
        fields = [demons.Execute(a, b, *(sitk.Resample(field, a) for field in fields))]
