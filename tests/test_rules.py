import numpy as np
import pytest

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
