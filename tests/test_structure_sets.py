"""Every ordinary way of drawing and saving a structure set."""

import io

import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag

from couchside.contours.distance import signed_distance
from couchside.dicom.inputs import read_plan
from couchside.dicom.writing import item
from couchside.errors import InputError
from tests.dicom_files import converted, drawn_set, saved
from tests.helpers import CPU, circle, dataset_of, edited, parsed, tiny_series

CT = tiny_series("CT simulator")
HEIGHTS = (4, 6, 8, 10, 12)
OUTER, HOLE, ISLAND = ([circle(r, z, (15, 15), 24) for z in HEIGHTS] for r in (12, 7, 3))
TUBE = OUTER + HOLE + ISLAND


def read(data, ct=CT):
    plan = read_plan(parsed([*ct, data if isinstance(data, bytes) else saved(data)]))
    return plan.structures, plan.ct.volume.grid


def shape_of(data, ct=CT):
    (structure,), grid = read(data, ct)
    return signed_distance(structure.loops, grid, CPU), structure


def tube(loops=TUBE, **values):
    return drawn_set(CT, {"Tube": loops}, **values)


def bare(dataset):
    buffer = io.BytesIO()
    pydicom.dcmwrite(buffer, dataset, implicit_vr=True, little_endian=True)
    return buffer.getvalue()


def with_raw(dataset, holder, tag, vr, value):
    holder[tag] = RawDataElement(Tag(tag), vr, len(value), value, 0, False, True)
    holder.set_original_encoding(False, True, "iso8859")
    return saved(dataset, uid.ExplicitVRLittleEndian)


def wrong_private_length():
    dataset = tube()
    dataset.add_new(0x00190010, "LO", "GEMS_ACQU_01")
    dataset.add_new(0x00191002, "UN", b"123456")  # the dictionary says that it is four bytes long
    return saved(dataset)


def long_numbers():
    dataset = tube()
    for contour, loop in zip(dataset.ROIContourSequence[0].ContourSequence, TUBE, strict=True):
        data = with_raw(
            dataset, contour, 0x30060050, "DS", b"\\".join(b"%+.17e" % v for v in loop.flat) + b" "
        )
    return data


def unresolved_images():
    dataset = tube()
    for contour in dataset.ROIContourSequence[0].ContourSequence:
        contour.ContourImageSequence = [item(ReferencedSOPInstanceUID="1.2.3.4")]
    return dataset


def no_series():
    dataset = tube()
    del dataset.ReferencedFrameOfReferenceSequence
    return dataset


WAYS = {
    "no preamble or file meta": lambda: bare(tube()),
    "a private tag of the wrong length": wrong_private_length,
    "over-long numbers": long_numbers,
    "images that do not resolve": unresolved_images,
    "no series named": no_series,
    "deflated": lambda: saved(tube(), uid.DeflatedExplicitVRLittleEndian),
    "XOR": lambda: tube(geometry="CLOSEDPLANAR_XOR"),
    "a non-standard type": lambda: tube(geometry="INTERPOLATED"),
    "open and planar": lambda: tube(geometry="OPEN_PLANAR"),
    "keyholes": lambda: tube(
        [np.r_[a, a[:1], b[:1], b[::-1]] for a, b in zip(OUTER, HOLE, strict=True)] + ISLAND
    ),
    "any order and winding": lambda: tube([loop[:: (-1) ** k] for k, loop in enumerate(TUBE[::-1])]),
    "first point repeated": lambda: tube([np.r_[loop, loop[:1]] for loop in TUBE]),
    "a loop twice, from another point": lambda: tube([*TUBE, np.roll(OUTER[2], 5, axis=0)[::-1]]),
    "slightly off the planes": lambda: tube(
        [loop + [0, 0, 0.1 * (k % 3 - 1)] for k, loop in enumerate(TUBE)]
    ),
    "every second slice": lambda: tube([loop for loop in TUBE if loop[0, 2] % 4 == 0]),
    "finer than the slices": lambda: tube(TUBE + [loop + [0, 0, 1] for loop in TUBE if loop[0, 2] < 12]),
}


@pytest.fixture(scope="module")
def plain():
    return shape_of(tube())[0]


@pytest.mark.parametrize("way", WAYS)
def test_every_way_gives_the_same_shape(way, plain):
    shape, structure = shape_of(WAYS[way]())
    expected = 12 * np.sin(np.pi / 12) * (12**2 - 7**2 + 3**2) * 10 / 1000
    assert shape.volume_cc == pytest.approx(expected, rel=0.01) and not structure.damaged
    near = plain.distance.data.abs() < 1
    assert (shape.at(plain.distance.points()[near]) - plain.distance.data[near]).abs().max() < 0.1
    said = way in ("open and planar", "every second slice", "finer than the slices")
    assert bool(structure.notes + shape.notes) == said


@pytest.mark.parametrize(
    ("loop", "note", "damaged"),
    [
        (OUTER[0][:1], "fewer than three points", False),
        (OUTER[0][:2], "fewer than three points", False),
        (circle(0.01, 16), "no area", False),
        (np.array([[0, 0, 16], [5, 5, 16], [9, 9, 16]]), "no area", False),
        (circle(6, 15, (15, 8))[:, [0, 2, 1]], "do not lie in the planes", True),
        (circle(6, 8, (9000, 0)), "metres away", True),
    ],
)
def test_one_bad_loop_is_listed_and_spares_the_rest(loop, note, damaged, plain):
    shape, structure = shape_of(tube([*TUBE, loop]))
    assert shape.volume_cc == plain.volume_cc and structure.damaged == damaged
    assert [note in each for each in structure.notes] == [True]


def test_a_loop_too_small_to_keep_is_listed():
    shape, _ = shape_of(tube([*OUTER, circle(0.2, 8, (29, 29))]))
    assert "may be lost: 1" in shape.notes[0]


def test_contours_beyond_the_scan_are_kept_and_listed(plain):
    shape, structure = shape_of(tube([loop + [0, 0, 10] for loop in TUBE]))
    assert shape.volume_cc == pytest.approx(plain.volume_cc)
    assert structure.notes == ("contours lie beyond the planning CT: 6",)


@pytest.mark.parametrize("heights", [(0, 6, 12, 18), (0, 4, 10, 14, 20), (0, 4, 8, 10)])
def test_second_and_third_slices_are_bridged(heights):
    shape, _ = shape_of(tube([circle(10, z) for z in heights]))
    assert shape.volume_cc == pytest.approx(np.pi * 100 * (heights[-1] + 2) / 1000, rel=0.01)
    assert "interpolated" in shape.notes[0]


def test_a_contour_over_64_kb_in_explicit_vr(tmp_path):
    data = converted(saved(tube([circle(12, 4, points=5000)])), tmp_path, "dcmconv", "+te")
    assert b"\x06\x30\x50\x00UN" in data
    assert read(data)[0][0].loops[0].shape == (5000, 3)


def test_odd_rois_are_all_listed():
    names = ["脊髄", "PTV 1/2", "A\\B", "", "Unlisted", "Elsewhere", "Undrawn"]
    dataset = drawn_set(CT, dict.fromkeys(names, OUTER[:1]), SpecificCharacterSet="ISO_IR 192")
    dataset.StructureSetROISequence[5].ReferencedFrameOfReferenceUID = "1.2.3"
    dataset.ROIContourSequence[0].ROIDisplayColor = [300, 0]
    dataset.ROIContourSequence[1].ROIDisplayColor = [300, 0, 7]
    dataset.ROIContourSequence[1].ReferencedROINumber = "01"
    del dataset.StructureSetROISequence[4], dataset.ROIContourSequence[6]
    structures, _ = read(dataset)
    assert {s.name: (len(s.loops), s.notes) for s in structures} == {
        **dict.fromkeys(["脊髄", "PTV 1/2", "A/B", "ROI 3", "ROI 4"], (1, ())),
        "Elsewhere": (0, ("drawn in another frame of reference",)),
        "Undrawn": (0, ()),
    }
    assert [s.colour for s in structures[:2]] == [(255, 255, 0), (255, 0, 7)]


def test_points_alone_are_never_a_planning_set():
    with pytest.raises(InputError, match="with volumes, and there are 0"):
        read(tube([OUTER[0][:3]], geometry="POINT"))


@pytest.mark.parametrize("heights", [(2, 4, 6), (16, 21), (6, 8, 11, 16, 21), (11,)])
def test_contours_on_uneven_slices_end_halfway_to_the_next(heights):
    planes = [0, 2, 4, 6, 8, 11, 16, 21, 26, 31]
    ct = [edited(data, ImagePositionPatient=[0, 0, z]) for data, z in zip(CT, planes, strict=True)]
    shape, structure = shape_of(tube([circle(10, z) for z in heights]), ct)
    low = (heights[0] + planes[planes.index(heights[0]) - 1]) / 2
    high = (heights[-1] + planes[planes.index(heights[-1]) + 1]) / 2
    probes = shape.distance.data.new_tensor(
        [[8, 0, z] for z in (low - 0.2, low + 0.2, high - 0.2, high + 0.2)]
    )
    assert (shape.at(probes) < 0).tolist() == [False, True, True, False]
    assert shape.volume_cc == pytest.approx(np.pi * 100 * (high - low) / 1000, rel=0.02)
    assert not structure.notes + shape.notes


CHANGES = {
    "a type": lambda d: setattr(d, "RTROIObservationsSequence", [item(RTROIInterpretedType="GTV")]),
    "a colour": lambda d: setattr(d.ROIContourSequence[0], "ROIDisplayColor", [1, 2, 3]),
    "an owner": lambda d: setattr(d.ROIContourSequence[0], "ReferencedROINumber", 5),
    "a geometry": lambda d: setattr(d.ROIContourSequence[0].ContourSequence[1], "ContourGeometricType", "X"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_digest_follows_what_we_use_and_not_the_encoding(change, tmp_path):
    data = saved(tube())
    CHANGES[change](changed := dataset_of(data))
    files = [data, converted(data, tmp_path, "dcmconv", "+td", "-e"), saved(changed)]
    first, resent, other = (header.content for _, header in parsed(files))
    assert first == resent != other
