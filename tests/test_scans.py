"""Scans in every encoding and geometry."""

import io
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom import uid
from pydicom.encaps import encapsulate, generate_frames

from couchside.dicom.decoder import Decoder
from couchside.dicom.frames import TRANSFER_SYNTAXES
from couchside.dicom.inputs import read_cbct
from couchside.dicom.objects import Header, Kind, read_object, scan_time
from couchside.dicom.spacing import require_no_gap
from couchside.dicom.write_structures import write_structures
from couchside.dicom.writing import item
from couchside.errors import IncompleteSeriesError, InputError
from couchside.structures import Structure
from tests.dicom_files import converted, enhanced, errors_by_dciodvfy, reference, rtplan, saved
from tests.helpers import circle, dataset_of, edited, parsed, tiny_plan, tiny_series

SLICES = tiny_series()
VOLUME = read_cbct(parsed(SLICES)).volume
ENCODERS = {
    uid.ImplicitVRLittleEndian: ("dcmconv", "+ti", "-e"),
    uid.ExplicitVRLittleEndian: ("dcmconv", "+te", "+g"),
    uid.ExplicitVRBigEndian: ("dcmconv", "+tb"),
    uid.DeflatedExplicitVRLittleEndian: ("dcmconv", "+td"),
    uid.JPEGLosslessSV1: ("dcmcjpeg", "+e1"),
    uid.JPEGLossless: ("dcmcjpeg", "+el"),
    uid.JPEGLSLossless: ("dcmcjpls", "+el"),
    uid.JPEGLSNearLossless: ("dcmcjpls", "+en", "+md", "1", "+un"),
    uid.RLELossless: ("dcmcrle",),
}


def encoded(data, syntax, folder):
    if syntax in ENCODERS:
        return converted(data, folder, *ENCODERS[syntax])
    from PIL import Image  # DCMTK has no free JPEG 2000

    dataset, stream = dataset_of(data), io.BytesIO()
    Image.fromarray(dataset.pixel_array).save(stream, "JPEG2000", no_jp2=True)
    return with_frame(dataset, stream.getvalue(), syntax)


def with_frame(dataset, frame, syntax):
    dataset.PixelData = encapsulate([bytes(frame)])
    dataset["PixelData"].VR, dataset["PixelData"].is_undefined_length = "OB", True
    return saved(dataset, syntax)


def test_every_transfer_syntax_gives_the_same_volume(tmp_path):
    slices = tiny_series(slices=len(TRANSFER_SYNTAXES))
    objects = parsed(encoded(*pair, tmp_path) for pair in zip(slices, TRANSFER_SYNTAXES, strict=True))
    assert tuple(dataset.file_meta.TransferSyntaxUID for dataset, _ in objects) == TRANSFER_SYNTAXES
    errors = np.abs(read_cbct(objects).volume.array - read_cbct(parsed(slices)).volume.array).max((1, 2))
    assert errors.tolist() == [int(syntax == uid.JPEGLSNearLossless) for syntax in TRANSFER_SYNTAXES]


def test_signed_pixels_survive_compression(tmp_path):
    slices = [
        edited(data, PixelRepresentation=1, RescaleIntercept=0, PixelData=plane.tobytes())
        for data, plane in zip(SLICES, VOLUME.array, strict=True)
    ]
    for k, syntax in enumerate([uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.RLELossless]):
        slices[k] = encoded(slices[k], syntax, tmp_path)
    np.testing.assert_array_equal(read_cbct(parsed(slices)).volume.array, VOLUME.array)


DAMAGE = {
    "a precision that aborts the decoder": (uid.JPEGLosslessSV1, b"\xff\xc3", 4, b"\x40"),
    "65,000 pixels a side": (uid.JPEGLosslessSV1, b"\xff\xc3", 5, b"\xfd\xe8\xfd\xe8"),
    "an early end, which libjpeg fills in": (uid.JPEGLosslessSV1, b"\xff\xda", 60, b"\xff\xd9"),
    "a huge JPEG 2000 canvas": (uid.JPEG2000Lossless, b"\xff\x51", 6, b"\0\0\xff\0\0\0\xff\0"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_compressed_pixels_are_refused_and_never_decoded_on_arrival(damage, tmp_path, monkeypatch):
    syntax, marker, offset, patch = DAMAGE[damage]
    dataset = dataset_of(encoded(SLICES[0], syntax, tmp_path))
    frame = bytearray(next(generate_frames(dataset.PixelData)))
    at = frame.index(marker) + offset
    frame[at : at + len(patch)] = patch
    with monkeypatch.context() as patched:
        patched.delattr(Decoder, "decode")
        objects = parsed([with_frame(dataset, frame, syntax), *SLICES[1:]])
    with pytest.raises(InputError, match="compressed pixel data is damaged"):
        read_cbct(objects)


def test_a_syntax_that_we_cannot_decode_is_named():
    with pytest.raises(InputError, match="JPEG Baseline"):
        parsed([with_frame(dataset_of(SLICES[0]), b"\xff\xd8", uid.JPEGBaseline8Bit)])


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.JPEGLosslessSV1])
def test_enhanced_ct_is_the_same_volume_and_its_frames_are_referred_to(syntax, tmp_path):
    objects = parsed(encoded(enhanced(part), syntax, tmp_path) for part in (SLICES[:3:-1], SLICES[:4]))
    assert [(header.kind, header.frames) for _, header in objects] == [(Kind.CT, 6), (Kind.CT, 4)]
    scan = read_cbct(objects)
    np.testing.assert_array_equal(scan.volume.array, VOLUME.array)
    np.testing.assert_allclose(scan.volume.grid.affine, VOLUME.grid.affine)

    data = write_structures([Structure("A", [circle(5, 16)])], scan, "x", "")
    (image,) = dataset_of(data).ROIContourSequence[0].ContourSequence[0].ContourImageSequence
    assert image.ReferencedSOPClassUID == uid.EnhancedCTImageStorage
    assert (image.ReferencedSOPInstanceUID, image.ReferencedFrameNumber) == (objects[0][1].sop_uid, 2)
    assert not errors_by_dciodvfy(data, tmp_path, "RTStructureSet")


def test_a_gap_in_an_enhanced_ct_is_named():
    with pytest.raises(IncompleteSeriesError, match="1 missing"):
        read_cbct(parsed([enhanced(SLICES[:4] + SLICES[5:])]))


PROTOCOLS = {
    "even": ([2] * 12, [2] * 13),
    "overlapping": ([1] * 12, [3] * 13),
    "thickness unknown": ([2] * 12, [0] * 13),
    "thin in the middle": ([5] * 4 + [3.75] + [2.5] * 5 + [3.75] + [5] * 4, [5] * 5 + [2.5] * 6 + [5] * 5),
    "doubled step, one thickness": ([2] * 6 + [4] * 6, [2] * 13),
    "three and five": ([3] * 5 + [5] * 8, [0] * 14),
}


@pytest.mark.parametrize("name", PROTOCOLS)
def test_a_protocol_is_whole_until_any_inner_slice_goes(name):
    steps, thicknesses = PROTOCOLS[name]
    slices = np.array([np.cumsum([0, *steps]), thicknesses, np.arange(len(thicknesses))], float)
    require_no_gap(*slices)
    for gone in range(1, len(steps)):
        with pytest.raises(IncompleteSeriesError, match="gaps"):
            require_no_gap(*np.delete(slices, gone, axis=1))


@given(st.sets(st.integers(0, 24), min_size=8), st.booleans())
def test_any_slices_of_an_even_scan_are_whole_only_without_holes(kept, numbered):
    kept = np.array(sorted(kept), float)
    steps = {b - a for a, b in pairwise(kept)}
    try:
        require_no_gap(2 * kept, np.full(len(kept), 2.0), kept * numbered)
    except IncompleteSeriesError:
        assert steps != {1}
    else:
        assert len(steps) == 1  # a scan of thin slices far apart is a protocol too


def test_uneven_slices_are_placed_at_their_true_heights():
    heights = [0, 2, 4, 6, 8, 11, 16, 21, 26, 31]
    slices = [
        edited(data, ImagePositionPatient=[0, 0, z], PixelData=np.full(256, 1000 + 10 * z, "u2").tobytes())
        for data, z in zip(SLICES, heights, strict=True)
    ]
    volume = read_cbct(parsed(slices)).volume
    z = volume.grid.to_lps([[0, 0, k] for k in range(len(volume.array))])[:, 2]
    assert (z[0], z[-1]) == pytest.approx((0, 31))
    np.testing.assert_allclose(volume.array[:, 3, 3], 10 * z, atol=0.5)


def test_slices_sort_along_their_normal_whatever_their_numbers():
    slices = [edited(data, InstanceNumber=k * 7 % 10) for k, data in enumerate(SLICES)]
    np.testing.assert_array_equal(read_cbct(parsed(slices[::-1])).volume.array, VOLUME.array)


@pytest.mark.parametrize(
    ("tags", "when"),
    [
        ({"SeriesDate": "20260209", "SeriesTime": "143059.5"}, "202602091430"),
        ({"AcquisitionDateTime": "20260209143000+0100"}, "202602091430"),
        ({"AcquisitionDate": "20260209", "SeriesDate": "20260209", "SeriesTime": "1430"}, "202602091430"),
        ({"ContentDate": "20260209"}, "20260209"),
        ({}, ""),
    ],
)
def test_a_scan_is_never_dated_by_its_study(tags, when):
    assert scan_time(item(StudyDate="20260101", StudyTime="0800", **tags)) == when


@pytest.mark.parametrize(
    ("model", "cbct"),
    [
        *((model, True) for model in ("Patient Verification", "OBI Cone-beam CT", "Trilogy Cone Beam CT")),
        *((model, True) for model in ("Acuity Cone-beam CT", "Halcyon - PVA", "RDS - PVA", "Elekta XVI")),
        *((model, False) for model in ("ARIA RadOnc", "Brilliance Big Bore", "")),
    ],
)
def test_model_names_are_hints(model, cbct):
    data = edited(SLICES[0], ManufacturerModelName=model, Manufacturer="Varian Medical Systems / MIM")
    assert parsed([data])[0][1].suggests_cbct is cbct


def test_a_plan_reference_is_read_and_a_header_survives_json():
    plan = rtplan(tiny_plan()[-1], PlanIntent="VERIFICATION")
    data = edited(SLICES[0], ManufacturerModelName="", ReferencedInstanceSequence=[reference(plan)])
    (_, scan), (_, treatment) = parsed([data, plan])
    assert scan.suggests_cbct and scan.refers_to == [treatment.sop_uid] and treatment.verification
    assert Header.from_json(vars(scan) | {"identity": vars(scan.identity)}) == scan


def test_raw_data_that_calls_itself_a_registration_is_not_one():
    data = edited(SLICES[0], SOPClassUID=uid.RawDataStorage, Modality="REG", PixelData=None)
    assert read_object(io.BytesIO(data))[1].kind is Kind.OTHER


@given(
    st.binary(min_size=512, max_size=512),
    st.sampled_from([8, 12, 15, 16]),
    st.booleans(),
    st.sampled_from([1, 1, 0.5, -2]),
    st.sampled_from([0, -1000, -1024, -32768, -1000.4, 1000, -40000]),
)
def test_hu_are_pydicoms_whatever_the_unused_bits_and_the_rescale(stored, bits, signed, slope, intercept):
    values = {"BitsStored": bits, "HighBit": bits - 1, "PixelRepresentation": int(signed)}
    values |= {"PixelData": stored, "RescaleSlope": slope, "RescaleIntercept": intercept}
    files = [edited(data, **values) for data in SLICES[:8]]
    expected = dataset_of(files[0]).pixel_array * float(slope) + intercept
    assert np.abs(read_cbct(parsed(files)).volume.array[0] - expected.clip(-32768, 32767)).max() <= 0.5


@pytest.mark.parametrize("lengths", ["+e", "-e"])
@pytest.mark.parametrize("syntax", ["+ti", "+te", "+tb", "+td"])
def test_every_element_is_split_off_as_pydicom_does_it(tmp_path, syntax, lengths):
    *_, ct, structures = tiny_plan(SpecificCharacterSet="ISO_IR 100", PatientName="Müller^Jürgen")
    for data in (converted(each, tmp_path, "dcmconv", syntax, lengths) for each in (ct, structures)):
        ours, header = read_object(io.BytesIO(data))
        assert header.identity.name == "Müller^Jürgen"
        assert {e.tag: e.value for e in ours} == {e.tag: e.value for e in dataset_of(data)}
