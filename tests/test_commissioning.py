"""`train`, `calibrate` and `evaluate` on a clinic's folders."""

import csv
import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from click.testing import CliRunner

import couchside
from cli.main import commands
from couchside import nifti
from couchside.bundle import load_models, save_models
from couchside.dicom.series import read_series
from couchside.dicom.write_structures import write_structures
from couchside.dicom.writing import encode
from couchside.errors import InputError
from couchside.rulebook import load_rulebook
from couchside.simulation.course import ct_files, save_files, structure_file
from couchside.simulation.motion import daily_motion
from couchside.simulation.scanner import cone_beam_ct, planning_ct, scanner_grid
from couchside.structures import Structure
from couchside.training.clinic import survey
from tests.helpers import CPU, circle, dataset_of, edited, parsed, tiny_plan, tiny_series

ORGANS = ["Parotid_L", "Parotid_R", "Glnd_Submand_L", "Glnd_Submand_R", "Musc_Masseter_L", "Musc_Masseter_R"]
ODD_NAME = "=1+1 <b>"


def command(*words):
    return CliRunner().invoke(commands, list(map(str, words)), catch_exceptions=False).output


def save_nifti(folder, volume, masks):
    folder.mkdir(parents=True)
    for name, array in {"image": volume.array, **masks}.items():
        nifti.write_image(folder / f"{name}.nii.gz", array, volume.grid)


@pytest.fixture(scope="module")
def cases(tmp_path_factory, patient):
    """Ten small patients: the first as DICOM, with other spellings on the day, and the rest as NIfTI."""
    folder, rng = tmp_path_factory.mktemp("cases"), np.random.default_rng(0)
    few = replace(patient, organs={name: patient.organs[name] for name in ORGANS})
    motion = daily_motion(few, rng, np.zeros(3), severity=0.7)
    grid = scanner_grid((0, -5, 0), (64, 64, 40), (2.5, 2.5, 3))
    scan = cone_beam_ct(
        few, motion, scanner_grid((0, -5, 0), (80, 80, 40), (2.5, 2.5, 3)), rng, artefacts=0.5
    )
    for number in range(10):
        ct, organs = planning_ct(few, grid, rng)
        if number == 0:
            plan, today = (
                ct_files(ct, "SECRET-ID", "1.2.3", "CT"),
                ct_files(scan, "SECRET-ID", "1.2.3", "Cone-beam CT"),
            )
            corrected = [
                Structure(name.replace("Parotid_L", "LT PAROTID"), few.outline(name, scan.grid, motion))
                for name in ORGANS
            ]
            save_files([*plan, structure_file(organs, plan)], folder / "dicom" / "plan")
            save_files([*today, structure_file(corrected, today)], folder / "dicom" / "day")
            continue
        course = folder / (ODD_NAME if number == 1 else f"nifti{number}")
        save_nifti(
            course / "plan",
            ct,
            {n: (s.distance.on(grid, 6).numpy() < 0).astype(np.uint8) for n, s in few.organs.items()},
        )
        masks = {n: (motion.pull(s.distance, scan.grid) < 0).byte().numpy() for n, s in few.organs.items()}
        save_nifti(course / "day", scan, masks)
    return folder


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("work")


@pytest.fixture(scope="module")
def tuned(cases, work, tmp_path_factory):
    out = tmp_path_factory.mktemp("tuned")
    command("train", cases, "--out", out, "--work", work, "--steps", 4, "--baseline-side", 32)
    return out


def test_fine_tuning_splits_by_patient_and_goes_on_from_its_work(cases, work, tuned, models, tmp_path):
    bundle = load_models(CPU, tuned)
    own = [
        set(names) - set(models.facts["patients"][group]) for group, names in bundle.facts["patients"].items()
    ]
    assert list(map(len, own)) == [6, 2, 2] and len(set().union(*own)) == 10
    change = (bundle.refiner.surface.head.weight - models.refiner.surface.head.weight).abs().max()
    assert 0 < change < 0.01
    assert bundle.refiner.met == ["Glnd_Submand", "Musc_Masseter"]
    assert not bundle.commissioned  # two patients are too few to vouch for a bound
    assert not any(b"SECRET" in path.read_bytes() for path in tuned.iterdir())
    assert "10 of a clinic's patients" in (tuned / "MODEL_CARD.md").read_text()

    made = {path: path.stat().st_mtime_ns for path in work.rglob("*.safetensors")}
    command("train", cases, "--out", tmp_path, "--work", work, "--steps", 4, "--baseline-side", 32)
    assert load_models(CPU, tmp_path).name == bundle.name
    assert made == {path: path.stat().st_mtime_ns for path in work.rglob("*.safetensors")}


def test_patients_that_a_bundle_has_seen_neither_calibrate_nor_evaluate_it(cases, work, tuned, tmp_path):
    for name, message in (("calibrate", "at least 5 patients.*there are 2"), ("evaluate", "no patient whom")):
        with pytest.raises(InputError, match=message):
            command(name, cases, "--models", tuned, "--out", tmp_path, "--work", work)


def test_calibration_commissions_the_scores(cases, work, tmp_path):
    def sent(**options):
        result = couchside.adapt(cases / "dicom" / "plan", cases / "dicom" / "day", **options)
        structures = dataset_of(result.rtstruct)
        texts = structures.StructureSetDescription, structures.StructureSetROISequence[0].ROIDescription
        return result.report.models, ["uncommissioned" in text for text in (*texts, result.report.to_json())]

    command("calibrate", cases, "--out", tmp_path, "--work", work)
    assert sent(models=tmp_path) == (load_models(CPU, tmp_path).name, [False] * 3)
    assert sent() == (load_models(CPU).name, [True] * 3)
    figures = json.loads((tmp_path / "manifest.json").read_text())["facts"]["calibration"]["same_patient"]
    assert figures["contours"] == 60 and figures["coverage"] >= 0.9


def test_the_published_refiner_is_trained_and_served_by_the_same_commands(cases, work, tmp_path):
    options = "--network published --width 2 --coarsen 4 --epochs 1 --steps 4 --from-scratch"
    command("train", cases, "--out", tmp_path / "bundle", "--work", work, *options.split())
    refiner = load_models(CPU, tmp_path / "bundle").refiner
    assert refiner.trained.tolist() == [False] + [True] * 6  # no one has a mandible
    command(
        "adapt",
        cases / "dicom" / "plan",
        cases / "dicom" / "day",
        "--models",
        tmp_path / "bundle",
        "--out",
        tmp_path,
    )
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["models"] == load_models(CPU, tmp_path / "bundle").name
    assert all(entry["volume_cc"] > 1 for entry in report["structures"].values())


def test_evaluation_is_one_page_and_one_table(cases, tuned, models, tmp_path):
    for name in ("dicom", ODD_NAME):
        (tmp_path / "few").mkdir(exist_ok=True)
        (tmp_path / "few" / name).symlink_to(cases / name)
    save_models(tmp_path / "bundle", replace(models, baseline=load_models(CPU, tuned).baseline))
    command("evaluate", tmp_path / "few", "--models", tmp_path / "bundle", "--out", tmp_path)
    with (tmp_path / "evaluation.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert {row["case"] for row in rows} == {"dicom/day", f"'{ODD_NAME}/day"} and len(rows) == 2 * 6 * 4
    dice = {
        m: np.mean([float(row["dice"]) for row in rows if row["method"] == m])
        for m in ("Rigid", "Rig-RgDL", "Def-RgDL")
    }
    assert dice["Rigid"] < dice["Rig-RgDL"] and dice["Def-RgDL"] > 0.85
    page = (tmp_path / "evaluation.html").read_text()
    assert (
        f"<td>{dice['Def-RgDL']:.3f}</td>" in page
        and "Constant guess" in page
        and "Published, unrefined" in page
    )
    assert [source[:10] for source in re.findall(r'(?:src|href)="([^"]*)"', page)] == ["data:image"] * 4


def test_every_bad_case_is_named_before_training(tmp_path):
    def fraction(name, roi="Brainstem", scan=True, **changes):
        slices = tiny_series()
        drawn = [Structure(each, [circle(5, 4, (15, 15))]) for each in roi.split(",")]
        rtstruct = dataset_of(structure_file(drawn, slices))
        if changes:
            for item in rtstruct.StructureSetROISequence:
                item.ReferencedFrameOfReferenceUID = changes["frame"]
        save_files([*slices * scan, encode(rtstruct)], tmp_path / "A" / name)

    save_files(tiny_plan(), tmp_path / "A" / "Plan")
    fraction("good")
    fraction("no scan", scan=False)
    fraction("wrong frame", frame="1.2.99")
    fraction("odd names", "Brain stem,Hirnstamm,Larynx")
    fraction("only odd names", "Hirnstamm")
    slices = tiny_series()
    own = write_structures([Structure("Brainstem", [circle(5, 4)])], read_series(parsed(slices)), "AUTO", "")
    save_files([*slices, own], tmp_path / "A" / "uncorrected")
    save_files(
        [
            edited(data, PatientID="P2")
            for data in (*slices, structure_file([Structure("Brainstem", [circle(5, 4)])], slices))
        ],
        tmp_path / "A" / "stranger",
    )
    save_files(tiny_plan("P3"), tmp_path / "B" / "plan")
    save_files(slices, tmp_path / "C" / "cbct")

    dataset = survey(tmp_path, load_rulebook())
    expected = [
        ("A/no scan", "exactly one CT series, and there are 0", True),
        ("A/odd names", "'Hirnstamm' is an unknown name", False),
        ("A/odd names", "'Larynx' is not in the plan", False),
        ("A/only odd names", "shares no organ or target with the plan; 'Hirnstamm' is an unknown name", True),
        ("A/stranger", "differ in patient ID", True),
        ("A/uncorrected", "not counting Couchside's own", True),
        ("A/wrong frame", "different frames of reference", True),
        ("B/plan", "no folder with a CBCT", True),
        ("C", "no folder named plan", True),
    ]
    for finding, (case, words, fatal) in zip(dataset.findings, expected, strict=True):
        assert (finding.case, words in finding.text, finding.fatal) == (case, True, fatal), finding
    assert [case.title for case in dataset.cases_of(dataset.patients)] == ["A/good", "A/odd names"]
    with pytest.raises(InputError, match="7 of the cases cannot be used"):
        command("train", tmp_path, "--out", tmp_path / "out")
    assert "A/wrong frame" in command("train", tmp_path, "--check", "--skip-bad-cases")
    assert not list(tmp_path.glob("out*"))


def test_two_folders_of_one_patient_stay_together(cases, tmp_path):
    for name in ("first", "second"):
        shutil.copytree(cases / "dicom", tmp_path / name)
    dataset = survey(tmp_path, load_rulebook())
    assert (len(dataset.patients), len(dataset.cases_of(dataset.patients))) == (1, 2)


@pytest.mark.parametrize(
    ("fault", "words"),
    [(None, ""), ("moved", "frame of reference"), ("labels", "several values"), ("cut", "cannot be read")],
)
def test_nifti_in_any_axis_order_is_read_and_a_bad_mask_is_named(cases, tmp_path, fault, words):
    path = shutil.copytree(cases / "nifti2", tmp_path / "one") / "day" / "Parotid_L.nii.gz"
    mask = sitk.DICOMOrient(sitk.ReadImage(path), "SRA")
    if fault == "moved":
        mask.SetOrigin(np.add(mask.GetOrigin(), 3).tolist())
    if fault == "labels":
        mask = mask + sitk.BinaryErode(mask)
    sitk.WriteImage(mask, path)
    if fault == "cut":
        path.write_bytes(path.read_bytes()[:30])
    findings = survey(tmp_path, load_rulebook()).findings
    assert [words in finding.text and "Parotid_L" in finding.text for finding in findings] == [True] * bool(
        fault
    )
    if not fault:
        assert torch.equal(
            *(torch.tensor(nifti.read_image(p)[0]) for p in (path, cases / "nifti2" / "day" / path.name))
        )
