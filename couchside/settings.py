"""The services' settings, read from `COUCHSIDE_*` environment variables."""

import ipaddress
import re
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from couchside.errors import InputError

_AE_TITLE = r"[ -\[\]-~]{1,16}"


class Destination(NamedTuple):
    ae_title: str
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Destination":
        found = re.fullmatch(rf"({_AE_TITLE})@\[?([\w.:-]+)\]?:(\d{{1,5}})", text)
        if not found or not 0 < int(found[3]) < 65536:
            raise ValueError(f"{text!r} is not AET@HOST:PORT, with an AE title of at most 16 characters")
        return cls(found[1], found[2], int(found[3]))


def _destination(text: str) -> str:
    Destination.parse(text)
    return text


def _sender(text: str) -> str:
    if not (found := re.fullmatch(rf"({_AE_TITLE})@(.+)", text)):
        raise ValueError(f"{text!r} is not AET@ADDRESS")
    return f"{found[1]}@{ipaddress.ip_address(found[2])}"


def _split(value: Any) -> Any:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


Port = Annotated[int, Field(gt=0, lt=65536)]
Seconds = Annotated[float, Field(gt=0, le=3600)]


class Settings(BaseSettings):
    """docs/service.md describes each one."""

    model_config = SettingsConfigDict(
        env_prefix="COUCHSIDE_", env_ignore_empty=True, str_strip_whitespace=True, frozen=True
    )

    data: Annotated[Path, AfterValidator(lambda path: path.expanduser().resolve())] = Path("couchside-data")
    ae_title: Annotated[str, Field(pattern=f"^{_AE_TITLE}$")] = "COUCHSIDE"
    dicom_host: Annotated[str, AfterValidator(lambda host: str(ipaddress.ip_address(host)))] = "127.0.0.1"
    dicom_port: Port = 11112
    http_port: Port = 8080
    send_to: Annotated[str, AfterValidator(_destination)] | None = None
    allowed_senders: Annotated[
        list[Annotated[str, AfterValidator(_sender)]], NoDecode, BeforeValidator(_split)
    ] = []
    cbct_senders: Annotated[list[str], NoDecode, BeforeValidator(_split)] = []
    database_url: Annotated[str, Field(pattern=r"^(sqlite|postgresql(\+psycopg)?)://")] | None = None
    broker_url: Annotated[str, Field(pattern="^rediss?://")] | None = None
    device: Literal["cpu", "cuda"] | None = None
    settle_seconds: Seconds = 1.0
    idle_seconds: Seconds = 30.0
    lease_seconds: Seconds = 20.0

    @model_validator(mode="after")
    def _guard_the_port(self) -> Self:
        if not ipaddress.ip_address(self.dicom_host).is_loopback and not self.allowed_senders:
            raise ValueError("a dicom_host beyond loopback needs allowed_senders")
        return self

    @classmethod
    def isolated(cls, **values: Any) -> Self:
        """Ignore the environment, which could point a demo or a benchmark at a clinic's database."""
        return cls(**{name: field.default for name, field in cls.model_fields.items()} | values)

    def to_environment(self) -> dict[str, str]:
        """Return the variables that give a child process these same settings."""
        return {
            f"COUCHSIDE_{key.upper()}": ",".join(value) if isinstance(value, list) else str(value)
            for key, value in self
            if value is not None
        }


def load_settings(**overrides: Any) -> Settings:
    """Read the environment, with the overrides that are not None. A mistake is named by its key."""
    try:
        return Settings(**{key: value for key, value in overrides.items() if value is not None})
    except ValidationError as error:
        mistakes = (
            ": ".join([*map(str, mistake["loc"][:1]), mistake["msg"].removeprefix("Value error, ")])
            for mistake in error.errors()
        )
        raise InputError(f"bad setting: {'; '.join(mistakes)}") from None
