import numpy as np
import pytest

from couchside.errors import InputError
from couchside.quality.structure_checks import check_contour
from couchside.report import StructureReport
from couchside.rulebook import load_rulebook
from couchside.rules import Role, assign_rules
from couchside.structures import Structure
from tests.helpers import circle


def rules(*names, roi_type=""):
    return assign_rules([Structure(name, [circle(5, 0)], roi_type=roi_type) for name in names])


@pytest.mark.parametrize(
    ("name", "organ"),
    [
        ("Parotid_L", "Parotid_L"),
        ("LT PAROTID", "Parotid_L"),
        (" parotid (right) ", "Parotid_R"),
        ("Parotid~_R", "Parotid_R"),
        ("Spinal Cord", "SpinalCord"),
        ("Brain-stem", "Brainstem"),
        ("Parotid", None),
        ("Parotids", None),
        ("Parotid_L-PTV", None),
        ("SpinalCord_PRV05", None),
    ],
)
def test_organs_match_only_their_aliases(name, organ):
    assert rules(name)[name].organ == organ


@pytest.mark.parametrize(
    ("name", "roi_type", "role"),
    [
        ("Larynx", "GTV", Role.TARGET),
        ("GTVp", "ORGAN", Role.TARGET),
        ("Boost PTV", "", Role.TARGET),
        ("1PTV_7000", "", Role.TARGET),
        ("PTV under bolus", "", Role.TARGET),
        ("Parotid_L-PTV", "", Role.OTHER),
        ("Body-PTV", "", Role.OTHER),
        ("zPTV_opt", "", Role.OTHER),
        ("PTV70 ring", "", Role.OTHER),
        ("BODY", "", Role.BODY),
        ("Outline", "EXTERNAL", Role.BODY),
        ("CouchSurface", "", Role.EQUIPMENT),
        ("Wax", "BOLUS", Role.EQUIPMENT),
        ("Oral cavity", "ORGAN", Role.OTHER),
    ],
)
def test_roles(name, roi_type, role):
    assert rules(name, roi_type=roi_type)[name].role is role


def test_set_up_points_are_left_out_and_anatomical_ones_are_not():
    found = assign_rules(
        [Structure(name, points=[np.zeros(3)]) for name in ("Iso", "Laser mark", "Incisor tip", "Clip")]
    )
    assert [rule.role for rule in found.values()] == [Role.EQUIPMENT, Role.EQUIPMENT, Role.OTHER, Role.OTHER]


def test_margins_find_their_parents():
    found = rules("Cord", "SpinalCord_PRV05", "PRV Brainstem", "CTV_70", "PTV70", "PTV56")
    assert {name: rule.parent for name, rule in found.items() if rule.parent} == {
        "SpinalCord_PRV05": "Cord",
        "PTV70": "CTV_70",
    }
    assert found["SpinalCord_PRV05"].runs_past


def test_high_dose_is_the_highest_named_or_any_unnamed():
    found = rules("PTV_7000", "CTV70", "PTV59.4", "PTV_Low", "PTV2")
    assert [name for name, rule in found.items() if rule.high_dose] == ["PTV_7000", "CTV70", "PTV2"]


@pytest.fixture
def clinic_rules(tmp_path):
    def assign(text, *names):
        (tmp_path / "rules.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        structures = [Structure(name, [circle(5, 0)]) for name in names]
        return assign_rules(structures, load_rulebook(tmp_path / "rules.toml"))

    return assign


def test_a_clinic_adds_aliases_sides_and_organs(clinic_rules):
    text = """
    sides = {L = ["li"], R = ["re"]}
    organs.parotis = {aliases = ["Ohrspeicheldrüse"], threshold = 0.8}
    organs.Parotid_R = {aliases = ["PG2"]}
    organs.Cochlea = {paired = true}
    """
    found = clinic_rules(text, "OHRSPEICHELDRÜSE li", "pg 2", "Cochlea re", "Lt Parotid", "Cord")
    assert [(rule.organ, rule.threshold, rule.action) for rule in found.values()] == [
        ("Parotid_L", 0.8, "refine"),
        ("Parotid_R", 0.8, "refine"),
        ("Cochlea_R", None, "refine"),
        ("Parotid_L", 0.8, "refine"),
        ("SpinalCord", 0.73, "refine"),
    ]


def test_a_name_beats_its_pair_and_a_pattern(clinic_rules):
    text = """
    [structures]
    "*" = {rule = "Leave out"}
    Parotid = {rule = "deform"}
    "Parotid right" = {rule = "rigid"}
    ptv70 = {rule = "rebuild", parent = "gtv p", margin_mm = 8}
    """
    found = clinic_rules(text, "Lt Parotid", "Parotid_R", "PTV_70", "GTVp")
    assert [rule.action for rule in found.values()] == ["deform", "rigid", "rebuild", "leave_out"]
    assert (found["PTV_70"].parent, found["PTV_70"].margin_mm) == ("GTVp", 8)


def test_rules_saved_by_notepad_mean_the_same(clinic_rules):
    text = '[organs.Larynx]\naliases = ["Kehlkopf"]\n'
    assert (
        clinic_rules(text.replace("\n", "\r\n").encode("utf-8-sig"), "Kehlkopf")["Kehlkopf"].organ == "Larynx"
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[organs.Larynx]\nalias = []", "organs.Larynx.alias"),
        ("[organs.Larynx]\nthreshold = 80", "organs.Larynx.threshold"),
        ('[organs.Larynx]\naliases = ["jaw"]', "would name both Bone_Mandible and Larynx"),
        ('[organs.Larynx]\naliases = ["-"]', "needs a letter"),
        ("[organs.Larynx]\npaired = true", "cannot change"),
        ('[sides]\nR = ["left"]', "would name both"),
        ('[structures.PTV]\nrule = "rebuild"', "margin_mm"),
        ('[structures.PTV]\nrule = "warp"', "structures.PTV.rule"),
        ('[structures]\nCord = {rule = "rigid"}\nSpinalCord = {rule = "deform"}', "the same structure"),
        ("[organs\n", "line 1"),
        ("[organs.Größe]".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_mistake_in_the_rules_is_named(clinic_rules, text, message):
    with pytest.raises(InputError, match=rf"rules\.toml.*{message}"):
        clinic_rules(text)


def test_a_gland_may_shrink_more_and_a_clinic_sets_its_own_limits(clinic_rules):
    def flagged(text):
        found = []
        for name, rule in clinic_rules(text, "Parotid_L", "Brainstem", "GTV").items():
            scores = {"predicted_dice": 0.95, "dice_lower_bound": 0.9, "threshold": 0.8}
            sizes = {"volume_cc": 13, "plan_volume_cc": 20, "seen": 1, "volume_change": -0.35}
            check_contour(rule, entry := StructureReport(rule.role, "deform", **scores, **sizes))
            found += [name] * entry.flagged
        return found

    assert flagged("") == ["Brainstem", "GTV"]
    assert flagged("organs.Parotid.volume_limit = 0.2\nstructures.GTV.volume_limit = 0.5") == [
        "Parotid_L",
        "Brainstem",
    ]
