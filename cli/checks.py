"""What `doctor` checks. A check returns what it found, or raises the cause. None changes anything."""

import os
import shutil
import stat
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, Literal

import redis
from cryptography import x509
from pynetdicom import build_context
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]
from sqlalchemy import func, select

from cli.failures import explain
from couchside.errors import CouchsideError, InputError
from couchside.rulebook import load_rulebook
from couchside.settings import Address, Peer, Settings, load_settings
from db.database import Database
from db.files import has_room
from db.heartbeats import missing_services
from db.installation import require_own_folder
from db.models import AuditEvent, Instance
from workers.calling import PeerError, associate

_EXPIRY_DAYS, _SKEW_SECONDS, _LOW_SHARE, _BACKUP_HOURS = 30, 2, 0.1, 36


@dataclass(frozen=True)
class Finding:
    check: str
    result: Literal["ok", "warning", "failed", "skipped"]
    detail: str


class _Doubt(Exception):
    """It works, for now."""


def _tables(database: Database) -> str:
    database.require_tables()
    return f"{database.engine.url} has this release's tables"


def _folder(root: Path) -> str:
    TemporaryFile(dir=root).close()
    for path in root.iterdir():  # what lies deeper is behind these
        if path.name != "lost+found" and path.exists():
            facts = path.stat()
            if facts.st_uid != os.geteuid():
                raise InputError(f"{path} is another user's: run every command as the service's user")
            if facts.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
                raise InputError(f"{path} is open to other users: run chmod -R go= {root}")
    return f"{root} is writable, and what it holds is private"


def _space(root: Path) -> str:
    disk = shutil.disk_usage(root)
    free = f"{disk.free / 1e9:.1f} of {disk.total / 1e9:.1f} GB are free"
    if not has_room(root):
        raise InputError(f"{free}, so the listener refuses objects")
    if disk.free < _LOW_SHARE * disk.total:
        raise _Doubt(free)
    return free


def _pair(database: Database) -> str:
    require_own_folder(database)
    with database.read() as session:
        if newest := session.scalar(select(Instance.file).order_by(Instance.id.desc()).limit(1)):
            database.files.get(newest)
    return "the data folder is this database's" + ", and has its newest object" * bool(newest)


def _clock(database: Database) -> str:
    if database.sqlite:
        return "the database is on this machine"
    with database.read() as session:
        session.connection()
        before = datetime.now(UTC)
        theirs, after = session.scalars(select(func.clock_timestamp())).one(), datetime.now(UTC)
    if (skew := max(before - theirs, theirs - after).total_seconds()) > _SKEW_SECONDS:
        raise InputError(f"this machine's clock and the database's differ by {skew:.0f} s")
    return f"within {_SKEW_SECONDS} s of the database's"


def _services(database: Database) -> str:
    if missing := missing_services(database):
        raise _Doubt(f"not running: {', '.join(missing)}")
    return "all are running"


def _backup(database: Database) -> str:
    with database.read() as session:
        last = session.scalar(select(func.max(AuditEvent.at)).filter_by(event="backup_made"))
    if last is None:
        raise _Doubt("none has been made")
    hours = (datetime.now(UTC) - last.replace(tzinfo=UTC)) / timedelta(hours=1)
    if hours > _BACKUP_HOURS:
        raise _Doubt(f"the last is {hours / 24:.1f} days old")
    return f"the last is {hours:.0f} hours old"


def _broker(url: str | None) -> str:
    if url is None:
        return "the queue is in the data folder"
    try:
        with redis.Redis.from_url(url, socket_timeout=5, socket_connect_timeout=5, retry=None) as client:
            client.ping()
    except (redis.RedisError, ValueError) as error:
        raise InputError(f"Redis: {error}") from None
    return "Redis answers"


def _device(settings: Settings) -> str:
    import torch

    from couchside.tensors import choose_device

    if (device := choose_device(settings.device)).type == "cpu":
        if settings.device is None and shutil.which("nvidia-smi"):
            raise _Doubt("there is an NVIDIA driver, but torch finds no GPU, and will use the CPU")
        return f"the CPU (threads: {torch.get_num_threads()})"
    torch.ones(8, device=device).sum().item()
    found = f"{torch.cuda.get_device_name(device)}, {torch.cuda.mem_get_info(device)[0] / 1e9:.0f} GB free"
    if not find_spec("cupy"):
        raise _Doubt(f"{found}, but CuPy is not installed: install the extra `gpu`")
    return found


def _models(folder: Path | None) -> str:
    from couchside.bundle import load_models
    from couchside.tensors import choose_device

    if not (models := load_models(choose_device("cpu"), folder)).commissioned:
        raise _Doubt(f"{models.name} is whole, but its scores are not calibrated on this clinic's cases")
    return f"{models.name} is whole, and commissioned"


def _rules(file: Path | None) -> str:
    load_rulebook(file)
    return f"{file} is valid" if file else "the shipped ones"


def _certificates(file: Path, any_will_do: bool = False) -> str:
    """A chain ends with its first certificate. A list of authorities may hold some that are not used."""
    found, moment = x509.load_pem_x509_certificates(file.read_bytes()), datetime.now(UTC)
    valid = [each for each in found if each.not_valid_before_utc <= moment < each.not_valid_after_utc]
    first = min([each for each in found if each not in valid] or found, key=lambda c: c.not_valid_after_utc)
    span = f"from {first.not_valid_before_utc:%Y-%m-%d} to {first.not_valid_after_utc:%Y-%m-%d}"
    words = f"{first.subject.rfc4514_string()} in {file.name} is valid {span}"
    if first not in valid:
        raise (_Doubt if any_will_do and valid else InputError)(f"{words}, and not now")
    if first.not_valid_after_utc < moment + timedelta(_EXPIRY_DAYS):
        raise _Doubt(f"{words}, and expires soon")
    return words


def _echo(settings: Settings, peer: Peer, what: str) -> str:
    address, tls = Address.parse(peer.address), settings.tls_towards(peer)
    try:
        with associate(settings.ae_title, address, what, [build_context(Verification)], tls) as link:
            status = link.send_c_echo().get("Status")
    except PeerError as error:
        raise InputError(f"{peer.address}: {error}") from None
    if status != 0:
        answer = "no answer" if status is None else f"status 0x{status:04X}"
        raise InputError(f"{peer.address}: C-ECHO got {answer}")
    return f"{peer.address} answers C-ECHO"


def _no_destination() -> str:
    raise _Doubt("none is set, so results are only stored")


def _try(name: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(name, "ok", check())
    except _Doubt as doubt:
        return Finding(name, "warning", str(doubt))
    except Exception as error:
        return Finding(name, "failed", explain(error)[1])


def _storage(settings: Settings) -> list[Finding]:
    database = Database(settings)
    found = [_try("database", partial(_tables, database))]
    for name, check in {"pairing": _pair, "clock": _clock, "services": _services, "backup": _backup}.items():
        skipped = Finding(name, "skipped", "it needs the database")
        found.append(_try(name, partial(check, database)) if found[0].result == "ok" else skipped)
    database.engine.dispose()
    return found


def _surroundings(settings: Settings) -> Iterator[tuple[str, Callable[[], str]]]:
    yield "data folder", partial(_folder, settings.data)
    yield "free space", partial(_space, settings.data)
    yield "broker", partial(_broker, settings.broker_url)
    if settings.tls:
        yield "DICOM certificate", partial(_certificates, settings.tls.certificate)
        yield "trusted certificates", partial(_certificates, settings.tls.trusted, any_will_do=True)
    if settings.https:
        yield "web certificate", partial(_certificates, settings.https.certificate)
    for name, destination in settings.all_destinations.items():
        yield f"destination {name}", partial(_echo, settings, destination, "destination")
    if not settings.all_destinations:
        yield "destinations", _no_destination
    if settings.archive:
        yield "archive", partial(_echo, settings, settings.archive, "archive")


def examine(overrides: dict[str, Any]) -> list[Finding]:
    try:
        settings = load_settings(**overrides)
    except CouchsideError as error:
        return [Finding("settings", "failed", str(error)), Finding("the rest", "skipped", "it needs them")]
    with ThreadPoolExecutor(16) as pool:  # so that peers that do not answer are waited for together
        storage = pool.submit(_storage, settings)
        others = [pool.submit(_try, name, check) for name, check in _surroundings(settings)]
        computing = [
            _try("device", partial(_device, settings)),
            _try("models", partial(_models, settings.models)),
            _try("rules", partial(_rules, settings.rules)),
        ]
    return [Finding("settings", "ok", "valid"), *storage.result(), *(f.result() for f in others), *computing]
