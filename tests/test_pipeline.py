"""Refinement, scores and flags, on volumes in memory."""

import copy
import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from couchside import pipeline
from couchside.contours.propagate import cut_to_view
from couchside.contours.surface import find_surface
from couchside.errors import InputError, RegistrationError
from couchside.geometry import Grid, Volume
from couchside.plan import prepare_plan
from couchside.plan_file import dump_plan, load_plan
from couchside.quality.structure_checks import check_pieces
from couchside.registration.align import assess
from couchside.registration.transform import Transform
from couchside.report import Options, StructureReport
from couchside.rulebook import load_rulebook
from couchside.simulation.scanner import cone_beam_ct, scanner_grid
from couchside.structures import Structure
from couchside.tensors import Image, grid_points
from tests.helpers import CPU, circle, true_dice

ORGANS = ["Bone_Mandible", "Parotid_L", "Parotid_R", "Glnd_Submand_L", "Musc_Masseter_R", "Brainstem"]


def adapt(plan, volume, models, **options):
    return pipeline.run(plan, volume, models, Options(**options), {})


def with_structures(course, *extra):
    names = {structure.name for structure in extra}
    return prepare_plan(course.ct, [*(s for s in course.structures if s.name not in names), *extra], CPU, {})


def dices(outcome, patient, fraction):
    return np.array(
        [true_dice(outcome.contours[name], patient.organs[name], fraction.motion) for name in ORGANS]
    )


def says(outcome, words):
    return any(words in reason for reason in outcome.report.reasons)


@pytest.fixture(scope="module")
def outcome(plan, fraction, models):
    return adapt(plan, fraction.volume, models)


def test_a_good_day_passes_with_honest_scores(outcome, patient, fraction):
    assert (outcome.report.status, outcome.report.reasons) == ("passed", [])
    actual, entries = (
        dices(outcome, patient, fraction),
        [outcome.report.structures[name] for name in ORGANS],
    )
    assert actual.mean() > 0.93
    assert np.abs(actual - [entry.predicted_dice for entry in entries]).mean() < 0.03
    assert all(entry.rule == "refine" and entry.dice_lower_bound < entry.predicted_dice for entry in entries)


def test_refinement_improves_a_rigid_guide_and_the_score_sees_it(plan, fraction, models, patient):
    plain, refined = (
        adapt(plan, fraction.volume, models, registration="rigid", refine=r) for r in (False, True)
    )
    assert dices(refined, patient, fraction).mean() > dices(plain, patient, fraction).mean() + 0.03
    before, after = (
        np.mean([o.report.structures[name].predicted_dice for name in ORGANS]) for o in (plain, refined)
    )
    assert after > before + 0.02
    assert plain.report.structures["Brainstem"].rule == "rigid"


def test_each_structure_gets_its_rule(course, fraction, models, patient):
    clip = patient.centroids["GTV"]
    column = [circle(12, z, (0, 20)) for z in course.ct.grid.to_lps([[0, 0, k] for k in range(2, 50)])[:, 2]]
    plan = with_structures(
        course,
        Structure("Couch", column, roi_type="SUPPORT"),
        Structure("Isocentre", points=[clip]),
        Structure("Clip", points=[clip]),
        Structure("PTV56", column),
        Structure("Nodes_L", column),
        Structure("PTV56~", column),
        Structure("Lung", column[:3]),
        Structure("Undrawn"),
    )
    result = adapt(plan, fraction.volume, models)
    found = {name: (entry.rule, entry.exported_as) for name, entry in result.report.structures.items()}
    assert found == found | {
        "Parotid_L": ("refine", "Parotid_L"),
        "SpinalCord": ("refine", "SpinalCord"),
        "GTV": ("deform", "GTV"),
        "Body": ("deform", "Body"),
        "Couch": ("leave_out", None),
        "Isocentre": ("leave_out", None),
        "Clip": ("deform", "Clip"),
        "PTV56": ("deform", "PTV56~2"),
        "PTV56~": ("deform", "PTV56~"),
        "Nodes_L": ("deform", "Nodes~_L"),
        "Lung": ("leave_out", None),
        "Undrawn": ("leave_out", None),
    }
    assert result.report.status == "passed", result.report.reasons
    assert result.report.structures["Lung"].notes == ["outside the field of view"]
    assert 0.2 < result.report.structures["PTV56"].seen < 0.7
    assert np.linalg.norm(fraction.motion(torch.tensor(result.points["Clip"][0]).float()).numpy() - clip) < 2


def test_a_cut_gtv_flags_the_case(plan, fraction, models):
    box = slice(30, 60), slice(0, 160), slice(0, 160)
    result = adapt(plan, Volume(fraction.volume.array[box], fraction.volume.grid.crop(box)), models)
    assert result.report.structures["GTV"].exported_as == "GTV~"
    assert (
        says(result, "GTV: only")
        and says(result, "Glnd_Submand_L: only")
        and not says(result, "SpinalCord: only")
    )


def test_another_patient_is_flagged(plan, stranger, models):
    result = adapt(plan, stranger.volume, models)
    assert says(result, "matches the planning CT poorly") and says(result, "this may be another patient")


def test_a_mirrored_scan_is_flagged(plan, fraction, models):
    mirrored = Volume(fraction.volume.array[..., ::-1].copy(), fraction.volume.grid)
    assert says(adapt(plan, mirrored, models), "left and right may be swapped")


def test_another_body_part_is_flagged(plan, fraction, models):
    x, y, _ = grid_points(fraction.volume.grid, CPU).numpy().transpose(3, 0, 1, 2)
    limb = np.select([np.hypot(x - 10, y) < 14, np.hypot(x, y) < 70], [900, 40], -1000).astype(np.int16)
    assert says(adapt(plan, Volume(limb, fraction.volume.grid), models), "the patient and the site")


def test_scans_that_do_not_overlap_never_pass(course, patient, fraction, models):
    top = slice(70, len(course.ct.array)), slice(0, 160), slice(0, 160)
    plan = prepare_plan(Volume(course.ct.array[top], course.ct.grid.crop(top)), course.structures, CPU, {})
    neck = scanner_grid((0, 0, -85), (128, 128, 30), (2, 2, 3))
    try:
        result = adapt(plan, cone_beam_ct(patient, fraction.motion, neck, np.random.default_rng(0)), models)
    except RegistrationError as error:
        assert "no anatomy in common" in str(error)
    else:
        assert says(result, "matches the planning CT poorly")


def test_a_large_rotation_is_flagged(plan, fraction, models):
    turned = scanner_grid(
        (0, 0, 0), fraction.volume.grid.size, fraction.volume.grid.spacing_mm, tilt_degrees=15
    )
    assert says(
        adapt(plan, Volume(fraction.volume.array, Grid(turned.shape, turned.affine)), models), "rotated by"
    )


def test_an_outline_off_the_skin_is_flagged(plan, fraction, models):
    x = grid_points(fraction.volume.grid, CPU).numpy()[..., 0]
    hu = np.where((fraction.volume.array < -300) & (x > 0) & (x < 120), 0, fraction.volume.array)
    assert says(
        adapt(plan, Volume(hu.astype(np.int16), fraction.volume.grid), models, registration="rigid"),
        "CBCT's skin",
    )


def test_a_margin_that_loses_its_parent_is_flagged(course, fraction, models):
    parent = next(structure for structure in course.structures if structure.name == "Parotid_L")
    plan = with_structures(course, replace(parent, name="Parotid_L_PRV"))
    swelling = copy.deepcopy(models)
    swelling.refiner.surface.head.bias.data[0] -= 1
    assert says(adapt(plan, fraction.volume, swelling), "Parotid_L_PRV: it no longer holds")


def test_an_organ_with_lost_contours_is_flagged(course, fraction, models):
    plan = with_structures(course, Structure("Brainstem", [circle(10, 0)[:, [0, 2, 1]]]))
    assert says(adapt(plan, fraction.volume, models), "Brainstem: some of its contours")


@pytest.mark.parametrize("fault", ["low", "nan", "error"])
def test_a_low_invalid_or_missing_score_flags_organs_and_targets_only(plan, fraction, models, fault):
    broken = copy.deepcopy(models)
    broken.predictor.margin.fill_(5 if fault == "low" else np.nan)
    if fault == "error":
        del broken.predictor.head
    result = adapt(plan, fraction.volume, broken)
    flagged = {name for name, entry in result.report.structures.items() if entry.flagged}
    assert flagged == set(plan.shapes) - {"Body"}
    assert json.loads(result.report.to_json())["status"] == "needs_review"
    assert set(result.contours) == set(plan.shapes)


def test_a_plan_with_no_organ_of_the_head_is_flagged_and_not_refined(course, fraction, models):
    plan = prepare_plan(
        course.ct, [s for s in course.structures if s.name in ("Body", "SpinalCord")], CPU, {}
    )
    result = adapt(plan, fraction.volume, models)
    assert says(result, "does not look like a head and neck")
    assert result.report.structures["SpinalCord"].rule == "deform"


def test_a_stored_plan_gives_the_same_result(plan, fraction, models, outcome):
    again = adapt(load_plan(dump_plan(plan), CPU), fraction.volume, models).report
    assert replace(again, seconds={}) == replace(outcome.report, seconds={})


@pytest.mark.parametrize("cropped", ["cbct", "plan"])
@pytest.mark.parametrize("size", [(8, 160, 160), (30, 8, 160), (9, 12, 12), (20, 30, 30)])
def test_a_sliver_of_a_scan_is_refused_or_flagged(course, plan, fraction, models, cropped, size):
    def sliver(volume):
        box = tuple(
            slice((whole - n) // 2, (whole + n) // 2)
            for whole, n in zip(volume.grid.shape, size, strict=True)
        )
        return Volume(volume.array[box], volume.grid.crop(box))

    try:
        if cropped == "plan":
            result = adapt(
                prepare_plan(sliver(course.ct), course.structures, CPU, {}), fraction.volume, models
            )
        else:
            result = adapt(plan, sliver(fraction.volume), models)
    except RegistrationError as error:
        assert re.search("too little anatomy|blank|no anatomy in common", str(error))
    else:
        assert json.loads(result.report.to_json())["status"] == "needs_review"
        assert not says(result, "quality checks failed")


def test_every_tensor_is_made_on_the_chosen_device(course, fraction, models, outcome):
    with torch.device("meta"):  # a tensor that names no device lands here, and spoils the result
        again = adapt(prepare_plan(course.ct, course.structures, CPU, {}), fraction.volume, models)
    assert again.report.structures == outcome.report.structures


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (
            lambda hu: hu + np.random.default_rng(0).normal(0, 250, hu.shape) * (hu > -1000),
            "voxels differ by",
        ),
        (lambda hu: np.where(hu > -1000, hu + 1000, hu), "soft tissue measures"),
        (lambda hu: hu.clip(None, 20), "bone does not stand out"),
    ],
)
def test_an_unfamiliar_image_is_flagged_and_its_guides_are_left_alone(plan, fraction, models, spoil, words):
    result = adapt(plan, Volume(spoil(fraction.volume.array).astype(np.int16), fraction.volume.grid), models)
    assert says(result, words)
    assert not any(contour.correction for contour in result.contours.values())


def test_an_anatomy_far_from_the_couch_match_is_flagged(plan, fraction, models, outcome):
    start = outcome.registration.transform.matrix + np.outer([0, 0, 45, 0], [0, 0, 0, 1])
    assert says(
        pipeline.run(plan, fraction.volume, models, Options("rigid", False), {}, start), "lies 45 mm from"
    )


def pushed(outcome, plan, models, push):
    """Return the outcome with an extra displacement, a function of the CBCT's points, and no refinement."""
    good = outcome.registration
    field = good.transform.field
    spoiled = Transform(
        good.transform.matrix, Image(field.data + push(field.points()).movedim(-1, 0), field.grid)
    )
    return pipeline.run_registered(
        plan, assess(good.cbct, good.plan, spoiled, good.report.rigid_similarity), models, False, {}
    )


def bump(centre, width_mm, points):
    return torch.exp(-0.5 * ((points - centre) / width_mm).square().sum(-1, keepdim=True))


def test_a_local_error_is_scored_and_located(outcome, plan, models, fraction):
    inside = outcome.contours["Bone_Mandible"].shown.interior
    chin = inside[inside[:, 1].argmin()]
    result = pushed(outcome, plan, models, lambda x: torch.tensor([0, 7.0, 3]) * bump(chin, 18, x))
    entry, doubts = result.report.structures["Bone_Mandible"], result.doubts["Bone_Mandible"]
    near = np.linalg.norm(doubts[:, :3] - chin.numpy(), axis=1) < 22
    assert doubts[near, 3].mean() > 2 * doubts[~near, 3].mean()
    assert abs(entry.doubtful_slices[0] - fraction.volume.grid.to_index(chin.numpy())[2]) <= 4
    assert "score" in entry.failed_checks


def test_a_fold_and_a_large_change_of_volume_are_flagged(outcome, plan, models):
    gland = outcome.contours["Parotid_L"].shown.interior.mean(0)
    shrunk = pushed(outcome, plan, models, lambda x: 0.3 * (x - gland) * bump(gland, 25, x))
    assert (
        says(shrunk, "smaller than planned")
        and "volume" in shrunk.report.structures["Parotid_L"].failed_checks
    )
    assert says(
        pushed(outcome, plan, models, lambda x: torch.tensor([30.0, 0, 0]) * bump(gland, 10, x)),
        "folds tissue",
    )


def test_a_contour_that_comes_apart_is_flagged(outcome, plan):
    whole, entry = outcome.contours["Brainstem"].whole.distance, StructureReport("organ", "refine")
    check_pieces(entry, plan.shapes["Brainstem"], outcome.contours["Brainstem"])
    assert not entry.flagged
    parted = whole.data.clone()
    parted[int((parted < 0).nonzero()[:, 0].median())] = 1
    check_pieces(
        entry,
        plan.shapes["Brainstem"],
        cut_to_view(Image(parted, whole.grid), outcome.registration.cbct.field_of_view),
    )
    assert entry.reasons == ["it has come apart into 2 pieces, from 1 in the plan"]


def test_a_clinics_rules_are_followed(course, outcome, models, tmp_path):
    (tmp_path / "rules.toml").write_text("""[structures]
        Brainstem = {rule = "deform"}
        Parotid = {rule = "rigid"}
        "Musc*" = {rule = "leave_out"}
        CTV = {rule = "rebuild", parent = "GTV", margin_mm = 4}
        PTV = {rule = "rebuild", parent = "CTV", margin_mm = 6}
        Orphan = {rule = "rebuild", parent = "Nobody", margin_mm = 3}""")
    own = {
        structure.name: structure
        for structure in course.structures
        if "TV" not in structure.name or structure.name == "GTV"
    }
    structures = [
        *own.values(),
        *(replace(own["GTV"], name=name, roi_type="") for name in ("PTV", "CTV", "Orphan")),
    ]
    plan = prepare_plan(course.ct, structures, CPU, {}, load_rulebook(tmp_path / "rules.toml"))
    result = pipeline.run_registered(plan, outcome.registration, models, True, {})
    entries = result.report.structures
    names = ("Brainstem", "Parotid_L", "Musc_Masseter_L", "CTV", "PTV", "Orphan", "Bone_Mandible")
    assert [entries[name].rule for name in names] == [
        "deform",
        "rigid",
        "leave_out",
        "rebuild",
        "rebuild",
        "deform",
        "refine",
    ]
    assert entries["Orphan"].failed_checks == ["rule"]
    assert entries["Parotid_L"].shift_mm == pytest.approx([0, 0, 0], abs=0.4)
    assert entries["Parotid_L"].predicted_dice < outcome.report.structures["Parotid_L"].predicted_dice
    gtv, ptv = (find_surface(result.contours[name]).points for name in ("GTV", "PTV"))
    assert torch.cdist(ptv, gtv).amin(1).median() == pytest.approx(10, abs=1.3)


def test_a_plan_too_large_for_memory_is_refused(course):
    heights = course.ct.grid.to_lps([[0, 0, k] for k in range(90)])[:, 2]
    shell = [circle(radius, z, points=24) for z in heights for radius in (200, 202)]
    with pytest.raises(InputError, match="would need over 4 GB"):
        prepare_plan(course.ct, [Structure(f"Shell{n}", shell) for n in range(200)], CPU, {})
