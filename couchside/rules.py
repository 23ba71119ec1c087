"""Decide, from names and ROI types, what happens to each structure of a plan."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from couchside.rulebook import Action, Rulebook, load_rulebook, name_key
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
    volume_limit: float | None = None
    """The share by which it may shrink or grow, if not the usual one."""
    parent: str | None = None
    """The structure that this one is a margin around."""
    gross_tumour: bool = False
    high_dose: bool = False
    chosen: str | None = None
    """The action that a clinic's rule names."""
    margin_mm: float | None = None

    @property
    def action(self) -> Action:
        defaults = {Role.ORGAN: Action.REFINE, Role.EQUIPMENT: Action.LEAVE_OUT}
        return Action(self.chosen or defaults.get(self.role, Action.DEFORM))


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


def _is_target_name(name: str, book: Rulebook) -> bool:
    """Tell `PTV70` and `Boost CTV` from optimisation helpers like `zPTV` and `Parotid_L-PTV`."""
    found = _TARGET.search(name)
    before = name_key(name[: found.start()]) if found else ""
    return (
        bool(found) and not _HELPER.search(name) and before not in book.aliases and before not in _BODY_NAMES
    )


def _default_rule(structure: Structure, book: Rulebook) -> Rule:
    name, kind = (re.sub(r"[\W_]+", " ", structure.name.casefold()).strip(), structure.roi_type.upper())
    if structure.points and not structure.loops:
        set_up = kind in _EQUIPMENT_TYPES or _SET_UP_POINT.search(name)
        return Rule(Role.EQUIPMENT if set_up else Role.OTHER)
    if kind in ("GTV", "CTV", "PTV", "ITV") or _is_target_name(name, book):
        return Rule(Role.TARGET, gross_tumour=kind == "GTV" or "gtv" in name)
    if kind in _EQUIPMENT_TYPES or (_EQUIPMENT.search(name) and kind != "EXTERNAL"):
        return Rule(Role.EQUIPMENT)
    if kind == "EXTERNAL" or name_key(name) in _BODY_NAMES:
        return Rule(Role.BODY, runs_past=True)
    if organ := book.aliases.get(name_key(name)):
        return Rule(Role.ORGAN, organ.name, organ.threshold, organ.runs_past, organ.volume_limit)
    return Rule(Role.OTHER)


def _dose_gy(name: str) -> float | None:
    """Read a dose in Gy or cGy from a target's name. Small numbers are counters or margins."""
    numbers = [float(n) for n in re.findall(r"\d+(?:\.\d+)?", name)]
    return max((n / 100 if n >= 1000 else n for n in numbers if n >= 20), default=None)


def assign_rules(structures: Sequence[Structure], rulebook: Rulebook | None = None) -> dict[str, Rule]:
    """Return each structure's rule, by name."""
    book = rulebook or load_rulebook()
    rules = {structure.name: _default_rule(structure, book) for structure in structures}
    names = {book.canonical(name): name for name in rules}
    doses = {name: _dose_gy(name) for name, rule in rules.items() if rule.role is Role.TARGET}
    highest = max(filter(None, doses.values()), default=None)
    for name, rule in rules.items():
        key = name_key(name)
        if rule.role is Role.TARGET:
            # A target is high-dose unless its name shows that it is not.
            lower = doses[name] not in (None, highest) or re.search(r"low|mid|inter|elec", key)
            inner = (key.replace("ptv", kind) for kind in ("ctv", "itv", "gtv") if "ptv" in key)
            rule = replace(
                rule, high_dose=not lower, parent=next((names[k] for k in inner if k in names), None)
            )
        elif rule.role is Role.OTHER and _PRV.search(key):
            key = _PRV.sub("", key)
            runs_past = key in book.aliases and book.aliases[key].runs_past
            rule = replace(rule, parent=names.get(book.canonical(key)), runs_past=runs_past)
        own = book.own_rule(name)
        rules[name] = replace(
            rule,
            chosen=own.get("rule"),
            margin_mm=own.get("margin_mm"),
            threshold=own.get("threshold", rule.threshold),
            volume_limit=own.get("volume_limit", rule.volume_limit),
            parent=names.get(book.canonical(own["parent"])) if "parent" in own else rule.parent,
        )
    return rules
