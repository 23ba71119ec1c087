"""The types of single settings: addresses, titles, ports, paths."""

import ipaddress
import re
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BeforeValidator, DirectoryPath, Field, FilePath

_AE_TITLE = r"[ -\[\]-~]{1,16}"


class Address(NamedTuple):
    ae_title: str
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        found = re.fullmatch(rf"({_AE_TITLE}?) *@ *\[?([\w.:-]+)\]?: *(\d{{1,5}})", text)
        if not found or not 0 < int(found[3]) < 65536:
            raise ValueError(f"{text!r} is not AET@HOST:PORT, with an AE title of at most 16 characters")
        return cls(found[1], found[2], int(found[3]))


def _address(text: str) -> str:
    Address.parse(text)
    return text


def check_ae_title(text: str) -> str:
    if not re.fullmatch(_AE_TITLE, text):
        raise ValueError(f"{text!r} is not an AE title of at most 16 ASCII characters")
    return text


def title_alone(text: str) -> str:
    if "@" in text:
        raise ValueError(f"{text!r} must be an AE title alone, without an address")
    return check_ae_title(text)


def check_sender(text: str) -> str:
    if not (found := re.fullmatch(rf"({_AE_TITLE}?) *@ *\[?([^@\]]+)\]?", text)):
        raise ValueError(f"{text!r} is not AET@ADDRESS")
    return f"{found[1]}@{ipaddress.ip_address(found[2])}"


def split_commas(value: Any) -> Any:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


def no_truth(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("this takes a number")
    return value


Absolute = BeforeValidator(
    lambda path: Path(path).expanduser().resolve() if isinstance(path, str | Path) else path
)
Port = Annotated[int, Field(gt=0, lt=65536), BeforeValidator(no_truth)]
Seconds = Annotated[float, Field(gt=0, le=3600), BeforeValidator(no_truth)]
File = Annotated[FilePath, Absolute]
Folder = Annotated[DirectoryPath, Absolute]
AddressText = Annotated[str, AfterValidator(_address)]
Host = Annotated[str, AfterValidator(lambda host: str(ipaddress.ip_address(host)))]
Network = Annotated[str, AfterValidator(lambda network: str(ipaddress.ip_network(network)))]
Url = Annotated[str, Field(pattern=r"^https?://[!-~]+$")]
Titles = Annotated[list[Annotated[str, AfterValidator(title_alone)]], BeforeValidator(split_commas)]
