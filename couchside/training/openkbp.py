"""OpenKBP patients.

A patient is a `pt_N` folder of CSV files, as the data set publishes it, or a `pt_N.npz` with `ct`
(HU), `spacing` (mm) and one boolean mask per structure, on axes towards superior, posterior and left.
"""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage

from couchside.contours.distance import FAR_MM, Shape
from couchside.geometry import AIR_HU, Array, Grid, bounding_box, make_affine
from couchside.simulation.patient import Patient
from couchside.tensors import Image

HELD_OUT_ORGAN = "Larynx"
"""Never trained on, so that it can show how the networks do on an organ that they have not met."""

ORGANS = ("Bone_Mandible", "Parotid_L", "Parotid_R", "Brainstem", "SpinalCord", "Larynx", "Esophagus")
TARGETS = ("PTV70", "PTV63", "PTV56")

_FILES = {name: name for name in (*ORGANS, *TARGETS)}
_FILES |= {"Bone_Mandible": "Mandible", "Parotid_L": "LeftParotid", "Parotid_R": "RightParotid"}
_SLAB_MM2 = 2000
_CT_MM = 1.5
_ORGAN_MM = 1.25


def read_published(folder: Path) -> dict[str, Array]:
    """Return a folder of CSV files as the arrays of an `.npz`."""

    def volume(name: str, valued: bool = False) -> Array:
        rows = np.loadtxt(
            folder / f"{name}.csv", delimiter=",", skiprows=1, usecols=range(1 + valued), ndmin=2
        )
        flat = np.zeros(128**3)
        flat[rows[:, 0].astype(int)] = rows[:, 1] if valued else 1
        return flat.reshape(128, 128, 128).transpose(2, 0, 1)[::-1]  # from posterior, left, inferior

    hu, spacing = volume("ct", valued=True) + AIR_HU, np.loadtxt(folder / "voxel_dimensions.csv")[[2, 0, 1]]
    masks = {name: volume(file) > 0 for name, file in _FILES.items() if (folder / f"{file}.csv").exists()}
    # Above and below a slab, many scans keep only the voxels inside contours, which gives the labels away.
    unlabelled = (hu > AIR_HU / 2) & ~np.any([np.zeros(hu.shape, bool), *masks.values()], axis=0)
    (slab,) = bounding_box(unlabelled.sum((1, 2)) * spacing[1:].prod() > _SLAB_MM2)
    box = (slab, *bounding_box(hu[slab] > AIR_HU, margin=2)[1:])
    cut = {name: mask[box] for name, mask in masks.items()}
    return {"ct": hu[box].astype(np.int16), "spacing": spacing, **cut}


def structure_names(path: Path) -> set[str]:
    if path.is_dir():
        return {name for name, file in _FILES.items() if (path / f"{file}.csv").exists()}
    return set(np.load(path).files) & _FILES.keys()


def load_patient(path: Path, names: Collection[str]) -> Patient:
    """Return the patient with those of the named structures that it has."""
    arrays = read_published(path) if path.is_dir() else np.load(path)
    hu, spacing = arrays["ct"].astype(np.float32), arrays["spacing"]
    grid = Grid(hu.shape, make_affine(np.diag(spacing[::-1]), np.zeros(3)))
    # A few scans have a blank slice within the patient.
    area = (hu > AIR_HU / 2).sum((1, 2))
    for z in np.flatnonzero(area[1:-1] < 0.5 * np.minimum(area[:-2], area[2:])) + 1:
        hu[z] = (hu[z - 1] + hu[z + 1]) / 2
    image = Image(torch.from_numpy(hu), grid).resize(grid.with_spacing(_CT_MM))
    organs = {
        name: shape
        for name in sorted(names)
        if name in arrays and (mask := arrays[name]).any() and (shape := _smooth_shape(mask, grid))
    }
    return Patient(Image(image.data.clamp_min(AIR_HU), image.grid), organs)


def _smooth_shape(mask: Array, grid: Grid) -> Shape | None:
    """Round a mask of coarse voxels into a smooth surface, and measure distances from it."""
    box = bounding_box(mask)
    padded = np.pad(mask[box], 3).astype(np.float32)
    coarse = grid.crop(box).part([-3] * 3, padded.shape[::-1])
    level = Image(torch.from_numpy(padded), coarse).resize(coarse.with_spacing(_ORGAN_MM)).smooth(1.2)
    values = 0.5 - level.numpy()
    inside = values < 0
    if inside.sum() * level.grid.voxel_cc < 0.3:
        return None
    # The level over its slope is the distance near the surface; whole voxels will do farther out.
    near = values / (np.linalg.norm(np.gradient(values, _ORGAN_MM), axis=0) + 1e-3)
    steps = np.where(
        inside, 0.5 - ndimage.distance_transform_edt(inside), ndimage.distance_transform_edt(~inside) - 0.5
    )
    far = steps * _ORGAN_MM
    distance = np.where(np.abs(steps) < 1, near.clip(-_ORGAN_MM, _ORGAN_MM), far).clip(-FAR_MM, FAR_MM)
    return Shape(Image(torch.from_numpy(distance).float(), level.grid))
