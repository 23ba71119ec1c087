"""Every setting. `couchside init` writes its file from the descriptions and examples here."""

import ipaddress
import json
import os
import ssl
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from couchside.settings.values import (
    Absolute,
    AddressText,
    File,
    Folder,
    Host,
    Network,
    Port,
    Seconds,
    Titles,
    Url,
    check_sender,
    no_truth,
    split_commas,
    title_alone,
)

FILE_VARIABLE = "COUCHSIDE_CONFIG"
PREFIX = "COUCHSIDE_"


class _Table(BaseModel):
    model_config = ConfigDict(
        extra="forbid", str_strip_whitespace=True, frozen=True, validate_default=True, defer_build=True
    )


def _load_pair(context: ssl.SSLContext, certificate: Path, key: Path) -> None:
    try:
        context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise ValueError(
            f"certificate and key are no PEM pair without a passphrase: {error.strerror}"
        ) from None


class Tls(_Table):
    certificate: File = Field(description="Our certificate, in PEM.", examples=["couchside.crt"])
    key: File = Field(description="Its private key, in PEM, with no passphrase.", examples=["couchside.key"])
    trusted: File = Field(
        description="The authorities, or the peers' own certificates, that we trust, in PEM.",
        examples=["clinic-ca.crt"],
    )
    incoming: bool = Field(True, description="Whether senders must use TLS and show a certificate.")

    def context(self, server: bool) -> ssl.SSLContext:
        """Each side must show a trusted certificate, and a server's must name its host."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version, context.verify_mode = ssl.TLSVersion.TLSv1_2, ssl.CERT_REQUIRED
        try:
            context.load_verify_locations(self.trusted)
        except OSError as error:
            raise ValueError(f"trusted cannot be read as PEM certificates: {error.strerror}") from None
        _load_pair(context, self.certificate, self.key)
        return context

    @model_validator(mode="after")
    def _load_once(self) -> Self:
        self.context(server=True)
        return self


class Https(_Table):
    certificate: File = Field(
        description="The review page's certificate and its chain, in PEM.", examples=["couchside.crt"]
    )
    key: File = Field(description="Its private key, in PEM, with no passphrase.", examples=["couchside.key"])

    @model_validator(mode="after")
    def _load_once(self) -> Self:
        _load_pair(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), self.certificate, self.key)
        return self


class Peer(_Table):
    address: AddressText = Field(description="AET@HOST:PORT.", examples=["PEER@peer.example:104"])
    tls: bool | None = Field(
        None, description="Whether to use TLS. Unless set, we do if there is a [tls] table.", examples=[False]
    )


class Destination(Peer):
    senders: Titles = Field([], description="Only scans from these AE titles go here. None means all.")
    holes: Literal["nested", "keyhole"] = Field(
        "nested", description='How holes are drawn: "nested" or "keyhole".'
    )
    rigid_reg: bool = Field(False, description="Also send the rigid registration.")
    deformable_reg: bool = Field(False, description="Also send the deformable registration.")
    flagged: Literal["hold", "send"] = Field(
        "hold", description='"hold" a flagged case, or "send" it with REVIEW in its label.'
    )
    shadow: bool = Field(False, description="Compute, and send nothing here.")


class Archive(Peer):
    retrieve: Literal["get", "move"] = Field(
        "get",
        description='"get" uses C-GET. With "move", the archive must know our listener by our AE title.',
    )


class Settings(_Table):
    """The defaults, and what is given here. `load_settings` adds the file and the environment."""

    data: Annotated[Path, Absolute] = Field(
        Path("couchside-data"), description="The folder for files, and for the embedded database and queue."
    )
    ae_title: Annotated[str, AfterValidator(title_alone)] = Field(
        "COUCHSIDE", description="Our AE title when we call others."
    )
    dicom_host: Host = Field(
        "127.0.0.1", description="The IP address to listen on. Beyond loopback it needs allowed_senders."
    )
    dicom_port: Port = Field(11112, description="The listener's port.")
    http_host: Host = Field(
        "127.0.0.1",
        description="The review page's IP address. Beyond loopback it needs [https] or http_proxies.",
    )
    http_port: Port = Field(8080, description="The review page's port.")
    http_proxies: Annotated[list[Network], BeforeValidator(split_commas)] = Field(
        [],
        description="The addresses or networks of the proxies that add TLS for us.",
        examples=[["192.0.2.30"]],
    )
    public_url: Url | None = Field(
        None,
        description="The review page as browsers reach it, for links.",
        examples=["https://couchside.example"],
    )
    session_hours: Annotated[float, Field(gt=0, le=168), BeforeValidator(no_truth)] = Field(
        12.0, description="How long a login lasts."
    )
    webhook_url: Url | None = Field(
        None,
        description="Gets a POST, without patient data, when a case needs a person.",
        examples=["https://chat.example/hooks/physics"],
    )
    remind_seconds: Seconds = Field(
        120.0, description="The wait before another alert for a case that no one opens."
    )
    allowed_senders: Annotated[
        list[Annotated[str, AfterValidator(check_sender)]], BeforeValidator(split_commas)
    ] = Field([], description="Who may send, each as AET@IP-ADDRESS.", examples=[["LINAC1@192.0.2.10"]])
    cbct_senders: Titles = Field([], description="AE titles whose every CT is a CBCT.", examples=[["LINAC1"]])
    send_to: AddressText | None = Field(
        None,
        description="One destination with default choices, as AET@HOST:PORT.",
        examples=["TPS@planning.example:104"],
    )
    shadow: bool = Field(
        False, description="Compute, and send nothing to any destination: for commissioning."
    )
    database_url: Annotated[str, Field(pattern=r"^(sqlite|postgresql(\+psycopg)?)://")] | None = Field(
        None,
        description="A PostgreSQL database that exists, in place of SQLite.",
        examples=["postgresql://USER:PASSWORD@db.example/couchside"],
    )
    broker_url: Annotated[str, Field(pattern="^rediss?://")] | None = Field(
        None,
        description="A Redis server, in place of the queue in files.",
        examples=["redis://redis.example:6379/0"],
    )
    device: Literal["cpu", "cuda"] | None = Field(
        None, description='"cpu" or "cuda". Unless set, a GPU if there is one.', examples=["cpu"]
    )
    models: Folder | None = Field(
        None, description="A model bundle's folder, in place of the shipped models.", examples=["models"]
    )
    rules: File | None = Field(
        None, description="The clinic's structure rules, a TOML file.", examples=["rules.toml"]
    )
    settle_seconds: Seconds = Field(1.0, description="The wait for more slices after a clean release.")
    idle_seconds: Seconds = Field(
        30.0, description="The wait for more slices on an association that stays open."
    )
    lease_seconds: Seconds = Field(20.0, description="How long a silent worker keeps its job.")
    job_seconds: Seconds = Field(600.0, description="How long a job may run before its worker is ended.")
    retention_days: Annotated[int, Field(gt=0, le=36500), BeforeValidator(no_truth)] | None = Field(
        None,
        description="Delete a patient this long after their last activity. Unless set, nothing is deleted.",
        examples=[365],
    )
    log_format: Literal["text", "json"] = Field("text", description='"text", or "json" for a log collector.')
    tls: Tls | None = Field(None, description="TLS in both directions, with client certificates.")
    https: Https | None = Field(None, description="TLS for the review page.")
    archive: Archive | None = Field(None, description="Where `couchside pull` looks.")
    destinations: dict[str, Destination] = Field(
        {}, description="Where results go. Repeat the table, under another name, for each destination."
    )

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if not ipaddress.ip_address(self.dicom_host).is_loopback and not self.allowed_senders:
            raise ValueError("a dicom_host beyond loopback needs allowed_senders")
        if not ipaddress.ip_address(self.http_host).is_loopback and not (self.https or self.http_proxies):
            raise ValueError("an http_host beyond loopback needs an [https] table, or http_proxies")
        if self.send_to and "send_to" in self.destinations:
            raise ValueError("destinations.send_to: that name is taken by the setting send_to")
        peers = {"archive": self.archive} | {f"destinations.{k}": v for k, v in self.destinations.items()}
        for key, peer in peers.items():
            if peer and peer.tls and not self.tls:
                raise ValueError(f"{key}.tls: it needs a [tls] table with our certificate")
        return self

    @property
    def all_destinations(self) -> dict[str, Destination]:
        """By name, with `send_to` among them and `shadow` applied."""
        short = {"send_to": Destination.model_validate({"address": self.send_to})} if self.send_to else {}
        return {
            name: each.model_copy(update={"shadow": each.shadow or self.shadow})
            for name, each in (short | self.destinations).items()
        }

    @property
    def page_url(self) -> str:
        address = ipaddress.ip_address(self.http_host)
        host = "localhost" if address.is_unspecified else f"[{address}]" if address.version == 6 else address
        return (self.public_url or f"http{'s' * bool(self.https)}://{host}:{self.http_port}").rstrip("/")

    def routes(self, sender: str) -> dict[str, Destination]:
        """Return the destinations of this sender's scans."""
        return {k: v for k, v in self.all_destinations.items() if not v.senders or sender in v.senders}

    def tls_towards(self, peer: Peer) -> ssl.SSLContext | None:
        return self.tls.context(server=False) if self.tls and peer.tls is not False else None

    def to_environment(self) -> dict[str, str]:
        """Return the variables that give a child process these same settings, and no file's."""
        return {FILE_VARIABLE: os.devnull} | {
            PREFIX + key.upper(): _variable(value)
            for key, value in self.model_dump(mode="json").items()
            if value is not None
        }


def _variable(value: Any) -> str:
    if isinstance(value, dict):
        return json.dumps(value)
    return ",".join(value) if isinstance(value, list) else str(value)
