"""The alias table and a clinic's own rules: the shipped `rules.toml`, and a file that adds to it."""

import hashlib
import re
import tomllib
from dataclasses import dataclass
from enum import StrEnum
from fnmatch import fnmatchcase
from functools import cache, cached_property
from importlib.resources import files
from pathlib import Path
from typing import Any

from couchside.errors import InputError


class Action(StrEnum):
    REFINE = "refine"
    DEFORM = "deform"
    RIGID = "rigid"
    REBUILD = "rebuild"
    LEAVE_OUT = "leave_out"


@dataclass(frozen=True)
class Organ:
    name: str
    """By TG-263, with its side."""
    threshold: float | None
    runs_past: bool
    volume_limit: float | None


def name_key(name: str) -> str:
    """Return what is left of a name without case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


def without_side(organ: str) -> str:
    return organ.removesuffix("_L").removesuffix("_R")


@dataclass(frozen=True, eq=False)
class Rulebook:
    """Three tables, in the form of the TOML file."""

    sides: dict[str, list[str]]
    organs: dict[str, dict[str, Any]]
    structures: dict[str, dict[str, Any]]

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()[:12]

    @cached_property
    def aliases(self) -> dict[str, Organ]:
        """Each organ, by the `name_key` of every spelling."""
        found: dict[str, Organ] = {}
        for base, entry in self.organs.items():
            if base != without_side(base) and self.organs.get(without_side(base), {}).get("paired"):
                continue  # one side of a pair, which is read with the pair
            for name, spellings in self._spellings(base, entry).items():
                values = entry | self.organs.get(name, {})
                organ = Organ(
                    name, values.get("threshold"), values.get("runs_past", False), values.get("volume_limit")
                )
                for spelling in (name, *spellings):
                    if (other := found.setdefault(name_key(spelling), organ).name) != name:
                        raise InputError(f"{spelling!r} would name both {other} and {name}")
        return found

    def _spellings(self, base: str, entry: dict[str, Any]) -> dict[str, list[str]]:
        aliases = [base, *entry.get("aliases", [])]
        if not entry.get("paired"):
            return {base: aliases}
        return {
            f"{base}_{side}": [
                *(form for a in aliases for word in words for form in (f"{a} {word}", f"{word} {a}")),
                *self.organs.get(f"{base}_{side}", {}).get("aliases", []),
            ]
            for side, words in self.sides.items()
        }

    def canonical(self, name: str) -> str:
        """Return a key that is the same for every spelling of a structure."""
        organ = self.aliases.get(name_key(name))
        return name_key(organ.name if organ else name)

    def own_rule(self, name: str) -> dict[str, Any]:
        """Return the entry that names a structure or its pair, or else the first whose `*` fits it."""
        organ = self.aliases.get(name_key(name))
        exact = {self.canonical(title): entry for title, entry in self.structures.items() if "*" not in title}
        pair = self._pairs.get(without_side(organ.name)) if organ else None
        fitting = (
            entry
            for title, entry in self.structures.items()
            for key in (name_key(name), self.canonical(name))
            if "*" in title and fnmatchcase(key, "*".join(map(name_key, title.split("*"))))
        )
        return exact.get(self.canonical(name)) or pair or next(fitting, {})

    @cached_property
    def _pairs(self) -> dict[str, dict[str, Any]]:
        titles = {name_key(title): entry for title, entry in self.structures.items() if "*" not in title}
        return {
            base: titles[name_key(alias)]
            for base, entry in self.organs.items()
            for alias in (base, *entry.get("aliases", []))
            if entry.get("paired") and name_key(alias) in titles
        }


@cache
def _shipped() -> Rulebook:
    return Rulebook(
        **tomllib.loads(files("couchside").joinpath("rules.toml").read_text("utf-8")), structures={}
    )


def load_rulebook(path: Path | None = None) -> Rulebook:
    """Return the shipped rules, with what a clinic's file adds. A mistake is named by its key."""
    if path is None:
        return _shipped()
    from couchside.rule_file import add_rule_file  # here, so that the compute path needs no pydantic

    return add_rule_file(_shipped(), path)
