"""Scans, masks and the displacement field as NIfTI files."""

import re
from pathlib import Path

import numpy as np

from couchside.errors import InputError
from couchside.geometry import Array, Grid, make_affine


def find_images(folder: Path) -> dict[str, Path]:
    """Return the NIfTI files under a folder, by their names without the ending."""
    found: dict[str, Path] = {}
    for path in sorted(folder.rglob("[!.]*")):
        if (name := re.fullmatch(r"(.+)\.nii(\.gz)?", path.name, re.IGNORECASE)) and found.setdefault(
            name[1], path
        ) != path:
            raise InputError(f"it has two files for {name[1]}")
    return found


def read_image(path: Path) -> tuple[Array, Grid]:
    """Return a volume as axial slices, however its file orders the axes."""
    import SimpleITK as sitk  # slow to load

    try:
        image = sitk.DICOMOrient(sitk.ReadImage(str(path), sitk.sitkFloat32), "LPS")
    except RuntimeError:
        raise InputError(f"{path.name} cannot be read as a 3D NIfTI image") from None
    axes = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    return sitk.GetArrayFromImage(image), Grid(image.GetSize()[::-1], make_affine(axes, image.GetOrigin()))


def write_image(path: Path, array: Array, grid: Grid) -> None:
    """Write an array of shape (z, y, x) or, for vectors in LPS as ITK has them, (z, y, x, 3)."""
    import SimpleITK as sitk  # slow to load

    image = sitk.GetImageFromArray(array, isVector=array.ndim == 4)
    image.SetOrigin(grid.affine[:3, 3].tolist())
    image.SetSpacing(grid.spacing_mm.tolist())
    image.SetDirection((grid.affine[:3, :3] / grid.spacing_mm).ravel().tolist())
    path.write_bytes(b"")  # a failure is then a plain OSError
    sitk.WriteImage(image, str(path), useCompression=True, compressionLevel=1)


def upright(grid: Grid) -> Grid:
    """Return the grid or, if a gantry tilt shears it, the nearest that NIfTI can describe."""
    affine = grid.affine.copy()
    normal = np.cross(affine[:3, 0], affine[:3, 1])
    affine[:3, 2] = normal * (normal @ affine[:3, 2]) / (normal @ normal)
    affine[:3, 3] += (grid.affine[:3, 2] - affine[:3, 2]) * (grid.shape[0] - 1) / 2
    return Grid(grid.shape, affine)
