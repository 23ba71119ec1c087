"""Read the `COUCHSIDE_*` environment variables."""

from typing import Any

from pydantic.fields import FieldInfo
from pydantic_settings import EnvSettingsSource, SettingsError

from couchside.errors import InputError
from couchside.settings.schema import PREFIX, Settings


class _Variables(EnvSettingsSource):
    def decode_complex_value(self, field_name: str, field: FieldInfo, value: Any) -> Any:
        """Only a table is JSON. A list has commas, at which its own validator splits it."""
        is_table = value.lstrip().startswith("{")
        return super().decode_complex_value(field_name, field, value) if is_table else value


def read_variables() -> dict[str, Any]:
    style: dict[str, Any] = {"case_sensitive": False, "env_nested_delimiter": "__", "env_ignore_empty": True}
    try:
        return _Variables(Settings, env_prefix=PREFIX, **style)()  # type: ignore[arg-type]
    except SettingsError as error:
        raise InputError(f"bad setting: {error}; a table in a variable is JSON") from None
