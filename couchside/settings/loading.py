"""Read the settings, and name each mistake by its key."""

import difflib
import os
import tomllib
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic._internal._utils import deep_update  # as pydantic-settings merges its sources

from couchside.errors import InputError
from couchside.settings.schema import FILE_VARIABLE, PREFIX, Settings

DEFAULT_FILE = Path("couchside.toml")


def _types(annotation: Any) -> list[Any]:
    return [annotation, *(each for part in get_args(annotation) for each in _types(part))]


def table_of(annotation: Any) -> type[BaseModel] | None:
    """Return the model of a field that is a table, or several named ones."""
    classes = (each for each in _types(annotation) if get_origin(each) is None and isinstance(each, type))
    return next((each for each in classes if issubclass(each, BaseModel)), None)


def _anchored(values: dict[str, Any], model: type[BaseModel], folder: Path) -> dict[str, Any]:
    """Return a file's values with its paths joined to its folder. An empty text sets nothing."""
    found = dict(values)
    for key, field in model.model_fields.items():
        value, table = values.get(key), table_of(field.annotation)
        if isinstance(value, str) and not value.strip():
            del found[key]
            value = None
        if Path in _types(field.annotation):
            if isinstance(path := field.default if value is None else value, str | Path):
                found[key] = folder / Path(str(path).strip()).expanduser()
        elif table and isinstance(value, dict) and get_origin(field.annotation) is dict:
            found[key] = {name.lower(): each for name, each in value.items()}  # as a variable's name gives it
            if len(found[key]) < len(value):
                raise InputError(f"bad setting: {key}: two names differ only in case")
        elif table and isinstance(value, dict):
            found[key] = _anchored(value, table, folder)
    return found


def _read_file(path: Path) -> dict[str, Any]:
    try:
        return _anchored(tomllib.loads(path.read_text("utf-8-sig")), Settings, path.absolute().parent)
    except OSError as error:
        raise InputError(f"cannot read the settings file {path}: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"the settings file {path} must be saved as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"the settings file {path} is not valid TOML: {error}") from None


def _nearest(key: str) -> str | None:
    tables = filter(None, (table_of(field.annotation) for field in Settings.model_fields.values()))
    known = {name for model in tables for name in model.model_fields} | set(Settings.model_fields)
    return next(iter(difflib.get_close_matches(key.lower(), known, 1, 0.8)), None)


def _describe(mistake: Any) -> str:
    keys, cause = [key for key in mistake["loc"] if isinstance(key, str)], mistake["msg"]
    if mistake["type"] == "extra_forbidden":
        near, cause = _nearest(keys[-1]), "there is no such setting"
        if near == keys[-1]:
            cause += " here (a key belongs to the last [table] above it)"
        elif near:
            cause += f" (did you mean {near}?)"
    return ": ".join(filter(None, [".".join(keys), cause.removeprefix("Value error, ")]))


def _variable_keys() -> dict[str, str]:
    ours = (name for name in os.environ if name.upper().startswith(PREFIX))
    return {name: name[len(PREFIX) :].lower().split("__")[0] for name in ours}


def _misspelt_variables() -> list[str]:
    """Only near misses count, since container platforms make up variables from a service's name."""
    return [
        f"{name}: there is no such setting (did you mean {near[0]}?)"
        for name, key in _variable_keys().items()
        if key not in Settings.model_fields
        and (near := difflib.get_close_matches(key, Settings.model_fields, 1, 0.8))
    ]


def _from_variables() -> dict[str, Any]:
    if Settings.model_fields.keys().isdisjoint(_variable_keys().values()):
        return {}  # pydantic-settings is slow to import
    from couchside.settings.variables import read_variables

    return read_variables()


def load_settings(config: Path | None = None, **overrides: Any) -> Settings:
    """Read the file, the environment and the overrides that are not None. A mistake is named by its key.

    The file is `config`, or else the one that COUCHSIDE_CONFIG names, or else ./couchside.toml if it exists.
    """
    path = config or os.environ.get(FILE_VARIABLE) or (DEFAULT_FILE if DEFAULT_FILE.exists() else None)
    given = {key: value for key, value in overrides.items() if value is not None}
    values = deep_update(_read_file(Path(path)) if path else {}, _from_variables(), given)
    mistakes = _misspelt_variables()
    try:
        settings = Settings.model_validate(values)
    except ValidationError as error:
        mistakes += map(_describe, error.errors())
    if mistakes:
        raise InputError(f"bad setting: {'; '.join(mistakes)}")
    return settings
