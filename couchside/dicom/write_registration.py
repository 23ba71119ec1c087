"""Write the motion between the scans as registration objects, in the CBCT's study and frame."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pydicom import Dataset, uid
from pydicom.valuerep import format_number_as_ds

from couchside.dicom.objects import Header
from couchside.dicom.series import Series
from couchside.dicom.writing import derived_uid, encode, item, new_object
from couchside.geometry import Array, Grid

_IDENTITY = ("125021", "Frame of Reference Identity")
_IMAGE_CONTENT = ("125024", "Image Content-based Alignment")


@dataclass(frozen=True, eq=False)
class RegistrationWriter:
    """Writes the same bytes each time. The objects' UIDs follow from `result_uid`."""

    cbct: Series
    plan: Sequence[Header]
    label: str
    result_uid: str
    made: datetime

    def rigid(self, cbct_to_plan: Array) -> bytes:
        """A rigid REG maps each source to the registered frame: here the plan to the CBCT (PS3.3 C.20.2)."""
        entries = [
            item(
                FrameOfReferenceUID=slices[0].frame_uid,
                ReferencedImageSequence=_images(slices),
                MatrixRegistrationSequence=[
                    item(MatrixSequence=[_matrix(matrix)], RegistrationTypeCodeSequence=[_code(*code)])
                ],
            )
            for slices, matrix, code in (
                (self.cbct.headers, np.eye(4), _IDENTITY),
                (self.plan, np.linalg.inv(cbct_to_plan), _IMAGE_CONTENT),
            )
        ]
        return self._object(uid.SpatialRegistrationStorage, "rigid", RegistrationSequence=entries)

    def deformable(self, grid: Grid, offsets_mm: Array) -> bytes:
        """A deformable REG maps the other way: here the CBCT to the plan (PS3.3 C.20.3).

        `offsets_mm` has shape (z, y, x, 3) on a right-handed grid. It holds the whole motion, so that
        a reader that ignores the matrices before and after it still gets the right answer.
        """
        field = item(
            ImagePositionPatient=_decimals(grid.affine[:3, 3]),
            ImageOrientationPatient=_decimals((grid.affine[:3, :2] / grid.spacing_mm[:2]).T),
            GridDimensions=grid.size.tolist(),
            GridResolution=grid.spacing_mm.tolist(),
            VectorGridData=offsets_mm.astype("<f4").tobytes(),
        )
        registered, source = (
            item(
                SourceFrameOfReferenceUID=slices[0].frame_uid,
                ReferencedImageSequence=_images(slices),
                RegistrationTypeCodeSequence=[_code(*code)],
            )
            for slices, code in ((self.cbct.headers, _IDENTITY), (self.plan, _IMAGE_CONTENT))
        )
        source.PreDeformationMatrixRegistrationSequence = [_matrix(np.eye(4))]
        source.PostDeformationMatrixRegistrationSequence = [_matrix(np.eye(4))]
        source.DeformableRegistrationGridSequence = [field]
        return self._object(
            uid.DeformableSpatialRegistrationStorage,
            "deformable",
            DeformableRegistrationSequence=[registered, source],
            DeviceSerialNumber="0",
        )

    def _object(self, sop_class: str, kind: str, **values: Any) -> bytes:
        dataset = new_object(
            self.cbct.tags,
            "",
            SOPClassUID=sop_class,
            SOPInstanceUID=derived_uid(self.result_uid, kind),
            SeriesInstanceUID=derived_uid(self.result_uid, f"{kind} series"),
            Modality="REG",
            Laterality="",
            SeriesDescription=f"{self.label} {kind}",
            ContentDate=f"{self.made:%Y%m%d}",
            ContentTime=f"{self.made:%H%M%S}",
            ContentLabel=self.label,
            ContentDescription="Unapproved. Made by Couchside, which is research software.",
            ContentCreatorName="",
            ReferencedSeriesSequence=[_series(self.cbct.headers)],
            **values,
        )
        today, planned = self.cbct.headers[0], self.plan[0]
        if planned.study_uid != today.study_uid:
            dataset.StudiesContainingOtherReferencedInstancesSequence = [
                item(StudyInstanceUID=planned.study_uid, ReferencedSeriesSequence=[_series(self.plan)])
            ]
        elif planned.series_uid != today.series_uid:
            dataset.ReferencedSeriesSequence.append(_series(self.plan))
        return encode(dataset)


def _decimals(values: ArrayLike) -> list[str]:
    return [format_number_as_ds(round(float(value), 10)) for value in np.ravel(values)]


def _matrix(matrix: Array) -> Dataset:
    return item(
        FrameOfReferenceTransformationMatrixType="RIGID",
        FrameOfReferenceTransformationMatrix=_decimals(matrix),
    )


def _code(value: str, meaning: str) -> Dataset:
    return item(CodeValue=value, CodingSchemeDesignator="DCM", CodeMeaning=meaning)


def _images(slices: Sequence[Header]) -> list[Dataset]:
    classes = {header.sop_uid: header.sop_class for header in slices}
    return [item(ReferencedSOPClassUID=c, ReferencedSOPInstanceUID=u) for u, c in classes.items()]


def _series(slices: Sequence[Header]) -> Dataset:
    return item(SeriesInstanceUID=slices[0].series_uid, ReferencedInstanceSequence=_images(slices))
