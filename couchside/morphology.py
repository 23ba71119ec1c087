"""`ndimage` on torch masks: by CuPy on a GPU where it is installed, else by SciPy."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any

import torch
from scipy import ndimage
from torch import Tensor


def _through_ndimage(mask: Tensor, operation: Callable[[Any, Any], Any]) -> Tensor:
    if mask.is_cuda and find_spec("cupy"):
        import cupy
        from cupyx.scipy import ndimage as cupy_ndimage

        stream = cupy.cuda.Stream.from_external(torch.cuda.current_stream(mask.device))
        with cupy.cuda.Device(mask.device.index), stream:
            return torch.from_dlpack(
                operation(cupy_ndimage, cupy.from_dlpack(mask.to(torch.uint8).contiguous()))
            )
    return torch.from_numpy(operation(ndimage, mask.cpu().numpy())).to(mask.device)


def label(mask: Tensor) -> Tensor:
    """Number the mask's face-connected pieces from 1. The background is 0."""
    return _through_ndimage(mask, lambda library, array: library.label(array)[0]).long()


def distance_outside(mask: Tensor, spacing_mm: Sequence[float]) -> Tensor:
    """Return each voxel's distance to the nearest one of the mask. The spacing is (z, y, x)."""
    return _through_ndimage(
        ~mask, lambda library, array: library.distance_transform_edt(array, spacing_mm)
    ).float()
