"""Connected components of torch masks: by CuPy on a GPU where it is installed, else by SciPy."""

from importlib.util import find_spec

import torch
from scipy import ndimage
from torch import Tensor


def label(mask: Tensor) -> Tensor:
    """Number the mask's face-connected pieces from 1. The background is 0."""
    if mask.is_cuda and find_spec("cupy"):
        import cupy
        from cupyx.scipy import ndimage as cupy_ndimage

        stream = cupy.cuda.Stream.from_external(torch.cuda.current_stream(mask.device))
        with cupy.cuda.Device(mask.device.index), stream:
            pieces, _ = cupy_ndimage.label(cupy.from_dlpack(mask.to(torch.uint8).contiguous()))
            return torch.from_dlpack(pieces).long()
    return torch.from_numpy(ndimage.label(mask.cpu().numpy())[0]).to(mask.device).long()
