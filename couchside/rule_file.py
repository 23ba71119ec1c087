"""Read and check a clinic's rules."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError, model_validator

from couchside.errors import InputError
from couchside.rulebook import Action, Rulebook, name_key, without_side

MAX_MARGIN_MM = 30


def _wordy(name: str) -> str:
    if not name_key(name):
        raise ValueError("a name needs a letter or a digit")
    return name.strip()


def _action(text: Any) -> Any:
    return next((action for action in Action if name_key(action) == name_key(str(text))), text)


Name = Annotated[str, AfterValidator(_wordy)]
Share = Annotated[float, Field(gt=0, lt=1)]


class _Table(BaseModel, extra="forbid"):
    pass


class _Organ(_Table):
    aliases: list[Name] = []
    paired: bool | None = None
    threshold: Share | None = None
    volume_limit: Share | None = None
    runs_past: bool | None = None


class _Structure(_Table):
    rule: Annotated[Action, BeforeValidator(_action)] | None = None
    threshold: Share | None = None
    volume_limit: Share | None = None
    parent: Name | None = None
    margin_mm: Annotated[float, Field(gt=0, le=MAX_MARGIN_MM)] | None = None

    @model_validator(mode="after")
    def _margin_goes_with_rebuild(self) -> Self:
        if (self.rule is Action.REBUILD) != (self.margin_mm is not None):
            raise ValueError('rule = "rebuild" and margin_mm go together')
        return self


class _File(_Table):
    sides: dict[Literal["L", "R"], list[Name]] = {}
    organs: dict[Name, _Organ] = {}
    structures: dict[str, _Structure] = {}


def add_rule_file(base: Rulebook, path: Path) -> Rulebook:
    try:
        own = _File(**tomllib.loads(path.read_text("utf-8-sig"))).model_dump(mode="json", exclude_none=True)
        return _joined(base, own)
    except ValidationError as error:
        mistakes = (
            f"{'.'.join(map(str, mistake['loc']))}: {mistake['msg'].removeprefix('Value error, ')}"
            for mistake in error.errors()
        )
        raise InputError(f"{path}: {'; '.join(mistakes)}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} must be saved as UTF-8") from None
    except (OSError, tomllib.TOMLDecodeError, InputError) as error:
        raise InputError(f"{path}: {error}") from None


def _joined(base: Rulebook, own: dict[str, Any]) -> Rulebook:
    sides = {side: [*words, *own["sides"].get(side, [])] for side, words in base.sides.items()}
    known = {key: organ.name for key, organ in base.aliases.items()}
    known |= {
        name_key(alias): name
        for name, entry in base.organs.items()
        for alias in (name, *entry.get("aliases", []))
    }
    organs = dict(base.organs)
    for title, entry in own["organs"].items():
        name = known.get(name_key(title), title)
        before = organs.get(name, {})
        if name_key(title) in known and entry.get("paired", bool(before.get("paired"))) != bool(
            before.get("paired")
        ):
            raise InputError(f"organs.{title}.paired: this cannot change for {without_side(name)}")
        organs[name] = before | entry | {"aliases": [*before.get("aliases", []), *entry["aliases"]]}
    rulebook = Rulebook(sides, organs, own["structures"])
    titles: dict[str, str] = {}
    for title in rulebook.structures:
        if "*" not in title and (twin := titles.setdefault(rulebook.canonical(title), title)) != title:
            raise InputError(f"structures.{twin} and structures.{title} name the same structure")
    rulebook.aliases  # noqa: B018 - raises if two organs share a spelling
    return rulebook
