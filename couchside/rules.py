"""Decide, from names and ROI types, what happens to each structure of a plan."""

import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cache
from importlib.resources import files

from couchside.structures import Structure


class Role(StrEnum):
    ORGAN = "organ"
    TARGET = "target"
    BODY = "body"
    EQUIPMENT = "equipment"
    OTHER = "other"


@dataclass(frozen=True)
class Rule:
    role: Role
    organ: str | None = None
    """The TG-263 name of an organ in the alias table."""
    threshold: float | None = None
    runs_past: bool = False
    parent: str | None = None
    """The structure that this one is a margin around."""
    gross_tumour: bool = False
    high_dose: bool = False


_SIDES = {"L": ("l", "lt", "left"), "R": ("r", "rt", "right")}
_BODY_NAMES = {"body", "external", "skinsurface", "outercontour", "patient", "patientoutline", "bodyoutline"}
_EQUIPMENT_TYPES = {
    "SUPPORT",
    "BOLUS",
    "FIXATION",
    "ISOCENTER",
    "ACQ_ISOCENTER",
    "INITLASERISO",
    "INITMATCHISO",
}
_EQUIPMENT = re.compile(r"couch|bolus|fixation|head ?rest|^(table|mask)( |$)")
_SET_UP_POINT = re.compile(r"(^| )iso|set ?up|laser|origin|tattoo|(^| )bb|locali[sz]ation")
_TARGET = re.compile(r"(?<![a-z])(?:i?[gc]tv|[pi]tv)")
_HELPER = re.compile(r"^z|(?<![a-z])(ring|shell|avoid|minus|sub|outside)(?![a-z])")
_PRV = re.compile(r"prv\d*(mm|cm)?")


def _key(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


@cache
def _organs() -> dict[str, Rule]:
    rules = {}
    for name, entry in tomllib.loads(files("couchside").joinpath("organs.toml").read_text("utf-8")).items():
        rule = Rule(Role.ORGAN, name, entry.get("threshold"), entry.get("runs_past", False))
        for alias in map(_key, [name, *entry.get("aliases", [])]):
            if not entry.get("paired"):
                rules[alias] = rule
                continue
            for side, spellings in _SIDES.items():
                for spelling in spellings:
                    rules[alias + spelling] = rules[spelling + alias] = replace(rule, organ=f"{name}_{side}")
    return rules


def _is_target_name(name: str) -> bool:
    """Tell `PTV70` and `Boost CTV` from optimisation helpers like `zPTV` and `Parotid_L-PTV`."""
    found = _TARGET.search(name)
    before = _key(name[: found.start()]) if found else ""
    return bool(found) and not _HELPER.search(name) and before not in _organs() and before not in _BODY_NAMES


def _own_rule(structure: Structure) -> Rule:
    name, kind = (re.sub(r"[\W_]+", " ", structure.name.casefold()).strip(), structure.roi_type.upper())
    if structure.points and not structure.loops:
        set_up = kind in _EQUIPMENT_TYPES or _SET_UP_POINT.search(name)
        return Rule(Role.EQUIPMENT if set_up else Role.OTHER)
    if kind in ("GTV", "CTV", "PTV", "ITV") or _is_target_name(name):
        return Rule(Role.TARGET, gross_tumour=kind == "GTV" or "gtv" in name)
    if kind in _EQUIPMENT_TYPES or (_EQUIPMENT.search(name) and kind != "EXTERNAL"):
        return Rule(Role.EQUIPMENT)
    if kind == "EXTERNAL" or _key(name) in _BODY_NAMES:
        return Rule(Role.BODY, runs_past=True)
    return _organs().get(_key(name), Rule(Role.OTHER))


def _dose_gy(name: str) -> float | None:
    """Read a dose in Gy or cGy from a target's name. Small numbers are counters or margins."""
    numbers = [float(n) for n in re.findall(r"\d+(?:\.\d+)?", name)]
    return max((n / 100 if n >= 1000 else n for n in numbers if n >= 20), default=None)


def assign_rules(structures: Sequence[Structure]) -> dict[str, Rule]:
    """Return each structure's rule, by name."""
    rules = {structure.name: _own_rule(structure) for structure in structures}
    by_key = {_key(rule.organ or name): name for name, rule in rules.items()}
    doses = {name: _dose_gy(name) for name, rule in rules.items() if rule.role is Role.TARGET}
    highest = max(filter(None, doses.values()), default=None)
    for name, rule in rules.items():
        key = _key(name)
        if rule.role is Role.TARGET:
            # A target is high-dose unless its name shows that it is not.
            lower = doses[name] not in (None, highest) or re.search(r"low|mid|inter|elec", key)
            inner = (key.replace("ptv", kind) for kind in ("ctv", "itv", "gtv") if "ptv" in key)
            parent = next((by_key[k] for k in inner if k in by_key), None)
            rules[name] = replace(rule, high_dose=not lower, parent=parent)
        elif rule.role is Role.OTHER and _PRV.search(key):
            key = _PRV.sub("", key)
            organ = _organs().get(key, rule)
            rules[name] = replace(
                rule, parent=by_key.get(_key(organ.organ or key)), runs_past=organ.runs_past
            )
    return rules
