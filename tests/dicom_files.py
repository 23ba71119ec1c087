"""DICOM files as other systems write them, made with pydicom and DCMTK rather than our own writers."""

import io
import subprocess

import numpy as np
from pydicom import FileMetaDataset, uid

from couchside.dicom.writing import item
from tests.helpers import dataset_of, program


def saved(dataset, syntax=uid.ImplicitVRLittleEndian):
    dataset.file_meta, buffer = FileMetaDataset(), io.BytesIO()
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()


def converted(data, folder, name, *options):
    """Return a file as one of DCMTK's converters rewrites it."""
    (folder / "in").write_bytes(data)
    subprocess.run([program(name), *options, folder / "in", folder / "out"], check=True)
    return (folder / "out").read_bytes()


def errors_by_dciodvfy(data, folder, expected_class):
    (folder / "checked").write_bytes(data)
    run = subprocess.run([program("dciodvfy"), folder / "checked"], capture_output=True, text=True)
    assert expected_class in run.stderr.splitlines(), run.stderr
    return [line for line in run.stderr.splitlines() if "Error" in line]


def beside(ct_slice, sop_class, **values):
    """Return a new object of the slice's patient and study."""
    ct = dataset_of(ct_slice)
    return item(
        SOPClassUID=sop_class,
        SOPInstanceUID=uid.generate_uid(),
        SeriesInstanceUID=uid.generate_uid(),
        **{k: ct.get(k) for k in ("PatientID", "PatientName", "StudyInstanceUID")} | values,
    )


def reference(data):
    dataset = dataset_of(data)
    return item(ReferencedSOPClassUID=dataset.SOPClassUID, ReferencedSOPInstanceUID=dataset.SOPInstanceUID)


def rtplan(structure_set, label="Plan", **values):
    values |= {"RTPlanLabel": label, "ReferencedStructureSetSequence": [reference(structure_set)]}
    return saved(beside(structure_set, uid.RTPlanStorage, **values))


def registration(registered, source, *matrices, **values):
    """Return a REG whose matrices, in turn, take one slice's frame to the other's."""
    entries = [
        item(
            FrameOfReferenceUID=dataset_of(data).FrameOfReferenceUID,
            ReferencedImageSequence=[reference(data)],
            MatrixRegistrationSequence=[
                item(
                    MatrixSequence=[
                        item(FrameOfReferenceTransformationMatrix=[f"{v:.9f}" for v in step.ravel()])
                        for step in steps
                    ]
                )
            ],
        )
        for data, steps in ((registered, [np.eye(4)]), (source, matrices))
    ]
    series = [item(SeriesInstanceUID=dataset_of(data).SeriesInstanceUID) for data in (registered, source)]
    values |= {"RegistrationSequence": entries, "ReferencedSeriesSequence": series}
    frame = dataset_of(registered).FrameOfReferenceUID
    return saved(beside(registered, uid.SpatialRegistrationStorage, FrameOfReferenceUID=frame, **values))


def enhanced(slices):
    """Return slices as one Enhanced CT object, with each frame's own intercept."""
    frames, dataset = [dataset_of(data) for data in slices], dataset_of(slices[0])
    dataset.SOPClassUID, dataset.NumberOfFrames = uid.EnhancedCTImageStorage, len(frames)
    dataset.SOPInstanceUID = uid.generate_uid()
    dataset.PixelData = b"".join((f.pixel_array + k).tobytes() for k, f in enumerate(frames))
    dataset.SharedFunctionalGroupsSequence = [
        item(
            PlaneOrientationSequence=[item(ImageOrientationPatient=dataset.ImageOrientationPatient)],
            PixelMeasuresSequence=[
                item(PixelSpacing=dataset.PixelSpacing, SliceThickness=dataset.SliceThickness)
            ],
        )
    ]
    dataset.PerFrameFunctionalGroupsSequence = [
        item(
            PlanePositionSequence=[item(ImagePositionPatient=frame.ImagePositionPatient)],
            PixelValueTransformationSequence=[
                item(RescaleSlope=1, RescaleIntercept=frame.RescaleIntercept - k)
            ],
        )
        for k, frame in enumerate(frames)
    ]
    del dataset.ImagePositionPatient, dataset.ImageOrientationPatient, dataset.PixelSpacing
    del dataset.SliceThickness, dataset.RescaleSlope, dataset.RescaleIntercept
    return saved(dataset)


def drawn_set(slices, rois, geometry="CLOSED_PLANAR", **values):
    """Return a dataset of named lists of loops. Its contours refer to no image."""
    ct = dataset_of(slices[0])
    series = item(SeriesInstanceUID=ct.SeriesInstanceUID)
    study = item(RTReferencedSeriesSequence=[series])
    frame = item(FrameOfReferenceUID=ct.FrameOfReferenceUID, RTReferencedStudySequence=[study])
    dataset = beside(slices[0], uid.RTStructureSetStorage, **values)
    dataset.ReferencedFrameOfReferenceSequence = [frame]
    dataset.StructureSetROISequence = [
        item(ROINumber=number, ROIName=name, ReferencedFrameOfReferenceUID=ct.FrameOfReferenceUID)
        for number, name in enumerate(rois)
    ]
    dataset.ROIContourSequence = [
        item(
            ReferencedROINumber=number,
            ContourSequence=[
                item(ContourGeometricType=geometry, ContourData=np.round(loop, 5).ravel().tolist())
                for loop in loops
            ],
        )
        for number, loops in enumerate(rois.values())
    ]
    return dataset
