"""Damaged and oversized input."""

import io
import struct
import subprocess
import sys
import zipfile
import zlib
from contextlib import suppress

import numpy as np
import pytest
from pydicom import uid

from couchside.contours.distance import signed_distance
from couchside.dicom import folders
from couchside.dicom.folders import read_folder
from couchside.dicom.framing import MAX_ELEMENTS, MAX_ITEMS, MAX_OBJECT_BYTES, MAX_POINTS
from couchside.dicom.inputs import read_cbct, read_plan
from couchside.dicom.objects import read_object, scan_time
from couchside.dicom.read_registration import couch_match
from couchside.dicom.read_structures import MAX_CONTOUR_POINTS, MAX_STRUCTURES, read_structures
from couchside.dicom.write_structures import write_structures
from couchside.errors import InputError
from couchside.geometry import Grid
from dicom_listener.transfer import salvage_uids
from tests.dicom_files import drawn_set, enhanced, registration, rtplan, saved
from tests.helpers import CPU, circle, dataset_of, edited, parsed, tiny_series

_UIDS = {}


def steady(data):
    """Return the file with counted UIDs and a fixed time, so that a seed always hits the same bytes."""
    dataset = dataset_of(data)
    for each in dataset.iterall():
        if each.VR == "UI" and len(each.value) > 35:
            each.value = _UIDS.setdefault(each.value, f"1.2.3.{len(_UIDS)}")
        elif each.VR in ("DA", "TM"):
            each.value = "20260209" if each.VR == "DA" else "143000"
    return saved(dataset)


CT, OTHER = (list(map(steady, tiny_series(model))) for model in ("CT simulator", "Cone-beam CT"))
SET = steady(saved(drawn_set(CT, {"A": [circle(5, z, (15, 15), 5) for z in (4, 6)], "B": []})))
OPEN = 0xFFFFFFFF


def element(tag, value=b"", length=None):
    return struct.pack("<HHI", tag >> 16, tag & 0xFFFF, len(value) if length is None else length) + value


def nest(tag, value):
    return element(tag, element(0xFFFEE000, value))


def with_contour(points):
    numbers = element(0x30060050, b"1\\2\\3\\" * points)
    return SET + nest(0x30060039, nest(0x30060040, numbers))


FLOODS = {
    "sequence items": lambda: SET + element(0x30060080, element(0xFFFEE000) * (MAX_ITEMS + 1)),
    "elements": lambda: SET + element(0x40010010) * (MAX_ELEMENTS + 1),
    "nested sequences": lambda: (
        SET + (element(0x30060080, length=OPEN) + element(0xFFFEE000, length=OPEN)) * 99
    ),
    "damaged sequence": lambda: SET + element(0x30060080, bytes(1 << 20)),
    "far longer": lambda: CT[0] + element(0x00200032, b"0\\" * (4 << 20)),
    "5,000,000 points": lambda: with_contour(MAX_POINTS + 1),
    "500,000 points": lambda: with_contour(MAX_CONTOUR_POINTS + 1),
    "1001 ROIs": lambda: saved(drawn_set(CT, {str(n): [] for n in range(MAX_STRUCTURES + 1)})),
}


@pytest.mark.parametrize("cause", FLOODS)
def test_a_flood_is_refused_by_name(cause):
    with pytest.raises(InputError, match=cause):
        read_structures(read_object(io.BytesIO(FLOODS[cause]()))[0])


def test_too_many_slices_or_voxels_are_refused_before_any_is_decoded():
    ((_, header),) = parsed(CT[:1])
    for count, size in ((2001, [16, 16]), (129, [2048, 2048])):
        changes = ({"sop_uid": str(n), "content": str(n), "size": size} for n in range(count))
        with pytest.raises(InputError, match="over the limit of 2000 slices"):
            read_cbct([(None, type(header)(**vars(header) | change)) for change in changes])


def test_an_endless_outline_is_refused():
    scribble = np.c_[np.random.default_rng(0).uniform(-200, 200, (200_000, 2)), np.zeros(200_000)]
    with pytest.raises(InputError, match="far longer than any anatomy"):
        signed_distance([scribble], Grid.spanning((-200, -200, -9), (200, 200, 9), 3), CPU)


REFUSE = """
import sys
from pathlib import Path
from couchside.dicom.folders import read_folder
from couchside.errors import InputError
for path in sys.argv[1:]:
    try:
        read_folder(Path(path))
    except InputError as error:
        print(error)
print(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""


def test_bombs_are_refused_within_a_gigabyte(tmp_path):
    deflated = saved(dataset_of(CT[0]), uid.DeflatedExplicitVRLittleEndian)
    meta = deflated[: 144 + int.from_bytes(deflated[140:144], "little")]
    packer = zlib.compressobj(wbits=-15)
    megabyte = packer.compress(bytes(1 << 20)) + packer.flush(zlib.Z_FULL_FLUSH)
    (tmp_path / "deflated").write_bytes(meta + megabyte * 4000 + packer.flush())
    with (tmp_path / "sparse").open("wb") as file:
        file.write(CT[0])
        file.truncate(4 << 30)
    archive = zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1)
    with archive, archive.open("slice", "w") as member:
        member.writelines([CT[0], *[bytes(MAX_OBJECT_BYTES // 64)] * 64])
    run = subprocess.run([sys.executable, "-c", REFUSE, *tmp_path.iterdir()], capture_output=True, text=True)
    *refusals, peak_kb = run.stdout.splitlines()
    assert ["over the limit of 256 MiB" in line for line in refusals] == [True] * 3, run.stderr
    assert int(peak_kb) < 1e6
    with (tmp_path / "deflated").open("rb") as file:
        assert salvage_uids(file.read(1 << 16)) == ("", "", "")


def test_a_zip_that_unpacks_to_too_much_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "MAX_ZIP_BYTES", 1000)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("zeros", bytes(1001))
    with pytest.raises(InputError, match="unpacks to over"):
        read_folder(tmp_path)


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian])
def test_the_series_of_a_cut_slice_is_salvaged(syntax):
    dataset = dataset_of(CT[0])
    assert salvage_uids(saved(dataset, syntax)[:-100])[1] == dataset.SeriesInstanceUID


def mutants(data, count):
    """Yield the file with bytes changed, numbers made extreme, and pieces cut out or repeated."""
    rng = np.random.default_rng(0)
    words = [b"nan", b"1e999", b"-0", b"\\\\", b"\xff" * 4, bytes(4), b"SQ", b"UN", b"\xfe\xff\x00\xe0"]
    end = data.find(b"\xe0\x7f\x10\x00") % len(data)
    for _ in range(count):
        mutant = bytearray(data)
        for at in rng.integers(132, end, rng.integers(1, 4)):
            word, how = words[rng.integers(len(words))], rng.integers(8)
            if how < 3:
                mutant[at : at + 1] = rng.bytes(1)
            elif how < 7:
                mutant[at : at + len(word)] = word
            else:
                mutant[at : at + 8] = mutant[at : at + rng.integers(24)]
        yield bytes(mutant)


def use_plan(objects):
    plan = read_plan(objects)
    for structure in plan.structures:
        signed_distance(structure.loops, plan.ct.volume.grid, CPU)
    parsed([write_structures(plan.structures, plan.ct, "x", "")])


def use_scan(objects):
    scan = read_cbct(objects)
    parsed([write_structures([], scan, scan_time(scan.tags), "")])


def use_registration(objects):
    matrix = couch_match([objects[0][0]], objects[1][1], objects[2][1])
    assert matrix is None or np.linalg.det(matrix) == pytest.approx(1)


FUZZED = {
    "slice": (edited(CT[0], SpecificCharacterSet="ISO_IR 100"), CT[1:], use_scan),
    "explicit slice": (saved(dataset_of(CT[0]), uid.ExplicitVRLittleEndian), CT[1:], use_scan),
    "enhanced": (steady(enhanced(CT)), [], use_scan),
    "structures": (SET, CT, use_plan),
    "explicit structures": (saved(dataset_of(SET), uid.ExplicitVRLittleEndian), CT, use_plan),
    "plan": (steady(rtplan(SET)), [SET, *CT], read_plan),
    "registration": (steady(registration(CT[0], OTHER[0], np.eye(4))), [OTHER[0], CT[0]], use_registration),
}
MUTANTS = 80


@pytest.mark.parametrize("name", FUZZED)
def test_a_mutant_is_used_or_refused_with_no_patient_named(name):
    original, others, use = FUZZED[name]
    others, causes = parsed(others), []
    for mutant in mutants(original, MUTANTS):
        salvage_uids(mutant)
        try:
            use([*parsed([mutant]), *others])
        except InputError as error:
            causes.append(str(error))
    assert 0 < len(causes) < MUTANTS and not any("Phantom" in cause for cause in causes)


def test_a_zip_member_with_no_name_does_not_crash(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.writestr("nameless", "stray")
    path.write_bytes(path.read_bytes().replace(b"nameless", bytes(8)))
    assert not read_folder(path)


def test_a_mutant_zip_is_read_or_refused(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(zipfile.ZipInfo("a" * 150), "stray")
        archive.writestr(zipfile.ZipInfo("plan"), FUZZED["plan"][0], zipfile.ZIP_DEFLATED)
    expected, read = [header for _, header in read_folder(path)], []
    for mutant in mutants(path.read_bytes(), MUTANTS):
        path.write_bytes(mutant)
        with suppress(InputError):
            read.append([header for _, header in read_folder(path)])
    assert 0 < len(read) < MUTANTS and all(headers in (expected, []) for headers in read)
