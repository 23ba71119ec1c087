"""What an adaptation hands back, and the files that can be made of it."""

from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Literal, TypedDict

import numpy as np
import torch

from couchside import nifti
from couchside.contours.trace import trace
from couchside.dicom.keyholes import with_keyholes
from couchside.dicom.write_registration import RegistrationWriter
from couchside.errors import InputError
from couchside.geometry import Array, Grid
from couchside.pipeline import Outcome
from couchside.registration.transform import Transform
from couchside.report import Report
from couchside.structure_files import clear_folder, make_folder
from couchside.tensors import grid_points

_FIELD_MM = 3.0
_RIGID, _DEFORMABLE, _FIELD = "REG_rigid.dcm", "REG_deformable.dcm", "field.nii.gz"
_RTSTRUCT, _REPORT, _MASKS, _DOUBTS = "RS.dcm", "report.json", "masks", "doubts"


class Outputs(TypedDict, total=False):
    """The keywords of `Adaptation.save`."""

    holes: Literal["nested", "keyhole"]
    reg: bool
    masks: bool
    field: bool
    explain: bool


def clear_result(folder: Path) -> None:
    """Remove what `Adaptation.save` wrote here, and nothing else."""
    for name in (_REPORT, _RTSTRUCT, _RIGID, _DEFORMABLE, _FIELD):
        (folder / name).unlink(missing_ok=True)
    for name in (_MASKS, _DOUBTS):
        clear_folder(folder / name)
        with suppress(OSError):  # it is absent, or holds files of the user's
            (folder / name).rmdir()


@dataclass(frozen=True, eq=False)
class Adaptation:
    """The report and the structure set. Everything else is computed when it is asked for."""

    report: Report
    rtstruct: bytes
    """A whole DICOM file, with holes as nested loops."""
    outcome: Outcome
    """The contours and the registration behind them."""
    _writer: RegistrationWriter

    @property
    def _transform(self) -> Transform:
        return self.outcome.registration.transform

    def rigid_reg(self) -> bytes:
        """Return the rigid part of the motion as a Spatial Registration file."""
        return self._writer.rigid(self._transform.matrix)

    def deformable_reg(self) -> bytes | None:
        """Return the whole motion as a Deformable Spatial Registration file, unless it is rigid."""
        return None if self._transform.field is None else self._writer.deformable(*self._offsets())

    def save(
        self,
        folder: str | PathLike[str],
        *,
        holes: Literal["nested", "keyhole"] = "nested",
        reg: bool = False,
        masks: bool = False,
        field: bool = False,
        explain: bool = False,
    ) -> None:
        """Write `RS.dcm`, `report.json` and what else is asked for, in place of an earlier result."""
        if holes not in ("nested", "keyhole"):
            raise InputError(f"holes must be nested or keyhole, not {holes!r}")
        out = Path(folder)
        out.mkdir(parents=True, exist_ok=True)
        clear_result(out)  # another day's masks or motion beside today's report would be believed
        (out / _RTSTRUCT).write_bytes(with_keyholes(self.rtstruct) if holes == "keyhole" else self.rtstruct)
        (out / _REPORT).write_text(self.report.to_json(), "utf-8")
        if reg:
            (out / _RIGID).write_bytes(self.rigid_reg())
            if deformable := self.deformable_reg():
                (out / _DEFORMABLE).write_bytes(deformable)
        if masks:
            self._save_masks(out / _MASKS)
        if explain:
            self._save_doubts(out / _DOUBTS)
        if field:
            grid, offsets = self._offsets()
            nifti.write_image(out / _FIELD, offsets, grid)

    @torch.inference_mode()
    def _offsets(self) -> tuple[Grid, Array]:
        """Return how far each node of a grid around the CBCT lies from its place in the plan."""
        low, high = self._writer.cbct.volume.grid.bounds
        grid, field = Grid.spanning(low - _FIELD_MM, high + _FIELD_MM, _FIELD_MM), self._transform.field
        points = grid_points(grid, torch.device("cpu") if field is None else field.device)
        return grid, (self._transform(points) - points).contiguous().cpu().numpy()

    def _save_masks(self, folder: Path) -> None:
        grid, entries = nifti.upright(self._writer.cbct.volume.grid), self.report.structures
        shapes = {str(entries[name].exported_as): each.shown for name, each in self.outcome.contours.items()}
        for name, path in make_folder(folder, shapes, ".nii.gz").items():
            mask, distance = np.zeros(grid.shape, np.uint8), shapes[name].distance
            if box := Transform(np.eye(4)).reach(distance.grid, grid, 0):
                for z in range(box[0].start, box[0].stop, 8):  # a body at once would take a gigabyte
                    slab = (slice(z, min(z + 8, box[0].stop)), *box[1:])
                    mask[slab] = distance.on(grid.crop(slab)).numpy() < 0
            nifti.write_image(path, mask, grid)

    def _save_doubts(self, folder: Path) -> None:
        from couchside.picture import draw_doubts  # Matplotlib is slow to load

        flagged = {
            name: each
            for name, each in self.report.structures.items()
            if each.flagged and each.doubtful_slices
        }
        for name, path in make_folder(folder, flagged, ".png").items():
            distance = self.outcome.contours[name].shown.distance
            loops = trace(distance.numpy(), distance.grid)
            draw_doubts(name, flagged[name], self._writer.cbct.volume, loops, self.outcome.doubts[name], path)
