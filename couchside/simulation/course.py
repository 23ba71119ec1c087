"""A simulated course of treatment as DICOM objects: one plan, and any number of CBCTs."""

import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.valuerep import DSfloat

from couchside.dicom.objects import read_object
from couchside.dicom.series import read_series
from couchside.dicom.write_structures import write_structures
from couchside.dicom.writing import encode
from couchside.geometry import AIR_HU, Volume
from couchside.registration.transform import Transform
from couchside.simulation.motion import daily_motion
from couchside.simulation.patient import Patient
from couchside.simulation.scanner import cone_beam_ct, planning_ct, scanner_grid
from couchside.structures import Structure

_TYPES = {"GTV": "GTV", "CTV": "CTV", "PTV": "PTV", "Bod": "EXTERNAL"}
_COLOURS = (
    *((0, 220, 255), (255, 160, 0), (120, 255, 120), (255, 130, 220), (255, 255, 90), (150, 150, 255)),
    *(
        (0, 255, 200),
        (200, 160, 110),
        (40, 110, 255),
        (255, 50, 50),
        (255, 120, 90),
        (210, 70, 140),
        (225, 225, 225),
    ),
)


def ct_files(
    volume: Volume, patient_id: str, study_uid: str, model: str, position: str = "HFS"
) -> list[bytes]:
    """Return a volume as a new CT series in a new frame of reference, one file per slice."""

    def decimals(values: Iterable[float]) -> list[DSfloat]:
        return [DSfloat(round(float(value), 7), auto_format=True) for value in values]

    grid, now, dataset = volume.grid, datetime.now(), Dataset()
    values = {
        "SOPClassUID": uid.CTImageStorage,
        "Modality": "CT",
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "Manufacturer": "Simulated",
        "ManufacturerModelName": model,
        "PatientName": "Phantom^Synthetic",
        "PatientID": patient_id,
        "PatientPosition": position,
        "StudyInstanceUID": study_uid,
        "StudyID": "1",
        "SeriesInstanceUID": uid.generate_uid(None),
        "FrameOfReferenceUID": uid.generate_uid(None),
        **dict.fromkeys(("StudyDate", "SeriesDate"), f"{now:%Y%m%d}"),
        **dict.fromkeys(("StudyTime", "SeriesTime"), f"{now:%H%M%S}"),
        "ImageOrientationPatient": decimals((grid.affine[:3, :2] / grid.spacing_mm[:2]).T.ravel()),
        "PixelSpacing": decimals(grid.spacing_mm[1::-1]),
        "SliceThickness": decimals(grid.spacing_mm)[2],
        "RescaleSlope": 1,
        "RescaleIntercept": AIR_HU,
    }
    for keyword, value in values.items():
        setattr(dataset, keyword, value)
    files = []
    for k, plane in enumerate(volume.array):
        dataset.set_pixel_data((plane - AIR_HU).astype(np.uint16), "MONOCHROME2", 16)
        dataset.InstanceNumber, dataset.ImagePositionPatient = k, decimals(grid.to_lps([0, 0, k]))
        files.append(encode(dataset))
    return files


def structure_file(structures: Sequence[Structure], slices: Sequence[bytes], label: str = "Plan") -> bytes:
    """Return a structure set on these slices, as a planning system would export it."""
    series = read_series([read_object(io.BytesIO(data)) for data in slices])
    dataset = pydicom.dcmread(io.BytesIO(write_structures(structures, series, label, "")))
    dataset.Manufacturer = dataset.ManufacturerModelName = "Simulated"
    return encode(dataset)


def save_files(files: Iterable[bytes], folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for number, data in enumerate(files):
        (folder / f"{number:04}.dcm").write_bytes(data)
    return folder


@dataclass(frozen=True, eq=False)
class Fraction:
    """A CBCT, and the true map from it to the patient who was scanned."""

    files: list[bytes]
    volume: Volume
    motion: Transform


class Course:
    """Plans a patient. `pixels` is the side of each slice; fewer make a quick, coarse course."""

    def __init__(self, patient: Patient, patient_id: str, pixels: int = 512, position: str = "HFS") -> None:
        self.patient, self.patient_id, self.pixels, self.position = (patient, patient_id, pixels, position)
        self.study_uid = uid.generate_uid(None)
        low, high = patient.hu.grid.bounds
        pixel_mm = min(600 / pixels, 2.5)
        size = pixels, pixels, int((high[2] - low[2]) / 3)
        grid = scanner_grid((low + high) / 2, size, (pixel_mm, pixel_mm, 3), position)
        self.ct, organs = planning_ct(patient, grid, np.random.default_rng(0))
        self.structures = [
            replace(organ, roi_type=_TYPES.get(organ.name[:3], "ORGAN"), colour=_COLOURS[i % len(_COLOURS)])
            for i, organ in enumerate(organs)
        ]
        self.ct_files = ct_files(self.ct, patient_id, self.study_uid, "CT simulator", position)
        self.plan_files = [*self.ct_files, structure_file(self.structures, self.ct_files)]

    def fraction(
        self, seed: int, patient: Patient | None = None, tilt_degrees: float = 0.0, artefacts: float = 1.0
    ) -> Fraction:
        """Scan the patient on another day, or someone else under the same ID."""
        patient, rng = patient or self.patient, np.random.default_rng(seed)
        pixel_mm = 261 / self.pixels
        slices, slice_mm = (93, 1.99) if self.pixels >= 256 else (60, 3.0)
        grid = scanner_grid(
            (0, 0, 0),
            (self.pixels, self.pixels, slices),
            (pixel_mm, pixel_mm, slice_mm),
            self.position,
            tilt_degrees,
        )
        motion = daily_motion(patient, rng, patient.isocentre, severity=0.8)
        volume = cone_beam_ct(patient, motion, grid, rng, artefacts)
        return Fraction(
            ct_files(volume, self.patient_id, self.study_uid, "Cone-beam CT", self.position), volume, motion
        )
