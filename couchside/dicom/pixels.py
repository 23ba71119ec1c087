"""Turn a CT object's stored pixels into whole HU."""

from collections.abc import Iterator
from typing import cast

import numpy as np
from pydicom import Dataset
from pydicom.dataelem import RawDataElement
from pydicom.encaps import generate_frames
from pydicom.pixels import as_pixel_options, iter_pixels

from couchside.dicom.decoder import Decoder
from couchside.dicom.elements import pixel_data, required, syntax_of, text
from couchside.dicom.frames import PLAIN_SYNTAXES
from couchside.dicom.framing import PIXEL_DATA, tag_of
from couchside.errors import InputError
from couchside.geometry import Array

_BLOCK_BYTES = 32 << 20
_LOWEST, _HIGHEST = -32768, 32767


class PixelPool:
    """Keeps pixels in large blocks. NumPy asks for huge pages, which fill four times as fast."""

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)

    def move_pixels_of(self, dataset: Dataset) -> None:
        """The dataset then no longer holds on to its file's bytes."""
        element = dataset.get_item(tag_of(PIXEL_DATA), keep_deferred=True)
        if isinstance(element, RawDataElement) and 0 < (size := element.length) < _BLOCK_BYTES // 4:
            if size > len(self._free):
                self._free = np.empty(_BLOCK_BYTES, np.uint8)
            place, self._free = self._free[:size].data, self._free[size:]
            place[:] = pixel_data(dataset)
            dataset[element.tag] = element._replace(value=cast(bytes, place))


def stored_frames(dataset: Dataset, decoder: Decoder) -> Iterator[Array]:
    syntax = syntax_of(dataset)
    if syntax in PLAIN_SYNTAXES and text(dataset, "BitsAllocated") == "16":
        yield from _plain_frames(dataset)
    elif not syntax.is_compressed:
        yield from iter_pixels(dataset, raw=True)
    else:
        options = as_pixel_options(dataset)
        frames = generate_frames(
            bytes(pixel_data(dataset)),
            number_of_frames=options["number_of_frames"],
            extended_offsets=options.pop("extended_offsets", None),
        )
        for frame in frames:
            yield decoder.decode(syntax, options | {"number_of_frames": 1}, frame)


def _plain_frames(dataset: Dataset) -> Iterator[Array]:
    """Nearly every CT is like this, and pydicom's checks and copies would take longer than all the rest."""
    data, rows, columns = pixel_data(dataset), int(text(dataset, "Rows")), int(text(dataset, "Columns"))
    dtype = {"0": "<u2", "1": "<i2"}[required(dataset, "PixelRepresentation")]
    if not 0 <= (unused := 16 - int(required(dataset, "BitsStored"))) < 16:
        raise InputError("a slice has an impossible number of stored bits")
    for start in range(0, len(data), 2 * rows * columns):
        frame = np.frombuffer(data, dtype, rows * columns, start).reshape(rows, columns)
        yield frame << unused >> unused if unused else frame  # they may hold anything (PS3.5 8.1.1)


def to_hu(pixels: Array, slope: float, intercept: float, out: Array) -> None:
    """Rescale into an int16 plane, whose range clips the values."""
    if slope == 1 and intercept.is_integer() and _LOWEST <= intercept <= 0 and pixels.dtype in ("u2", "i2"):
        # This is the usual case, in which only one end of the range can overflow.
        extreme = pixels.max() if pixels.dtype.kind == "u" else pixels.min()
        if _LOWEST <= int(extreme) + intercept <= _HIGHEST:
            np.add(pixels.view(np.int16), np.int16(intercept), out)
            return
    hu = pixels * np.float32(slope)
    hu += np.float32(intercept)
    out[:] = np.rint(hu, out=hu).clip(_LOWEST, _HIGHEST, out=hu)
