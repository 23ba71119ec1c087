"""Write masks and the displacement field as NIfTI files."""

import json
import re
from collections.abc import Iterable
from itertools import chain, count
from pathlib import Path

import numpy as np

from couchside.geometry import Array, Grid

_INDEX = "names.json"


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


def write_masks(folder: Path, masks: Iterable[tuple[str, Array]], grid: Grid) -> None:
    """Write a file for each named mask, and an index from file names to the structures' own."""
    folder.mkdir(exist_ok=True)
    names: dict[str, str] = {}
    for name, mask in masks:
        stem = re.sub(r"[^A-Za-z0-9+~-]+", "_", name).strip("_").lstrip("-~")[:64] or "structure"
        taken = {file.lower() for file in names}
        files = (f"{stem}{end}.nii.gz" for end in chain([""], (f"_{n}" for n in count(2))))
        file = next(file for file in files if file.lower() not in taken)
        write_image(folder / file, mask, grid)
        names[file] = name
    (folder / _INDEX).write_text(json.dumps(names, indent=1, ensure_ascii=False), "utf-8")


def remove_masks(folder: Path) -> None:
    """Remove the masks that `write_masks` left here, and nothing else."""
    if (index := folder / _INDEX).is_file():
        listed = index.read_text("utf-8")
        for path in folder.glob("*.nii.gz"):
            if f'"{path.name}":' in listed:
                path.unlink()
        index.unlink()
