"""Logging that holds no patient data, as text or as a JSON object on each line."""

import json
import logging
import os
import sys
import threading
import traceback
import warnings
from datetime import UTC, datetime
from typing import Any

from couchside.errors import CouchsideError

_handler = logging.StreamHandler()


def _describe(error: BaseException) -> str:
    """A library's message can quote any value, so only our own and the system's are shown."""
    name = f"{type(error).__module__}.{type(error).__qualname__}".removeprefix("builtins.")
    if isinstance(error, CouchsideError | ImportError):
        return f"{name}: {error}"
    if isinstance(error, OSError) and isinstance(error.errno, int):
        return f"{name}: {os.strerror(error.errno)}"
    return " ".join(filter(None, [name, getattr(error, "sqlite_errorname", None)]))


def _trace(error: BaseException | None) -> str:
    """Return a traceback with its causes, the first of them first."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return "\n".join(
        "".join(["Traceback:\n", *traceback.format_tb(each.__traceback__), _describe(each)])
        for each in reversed(chain)
    )


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    """These alone are shown: a library's extra fields can hold anything."""
    fields = {
        "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
        "level": record.levelname,
        "logger": record.name,
        "message": record.getMessage(),
    }
    if (case := getattr(record, "case", None)) is not None:
        fields["case"] = case
    if record.exc_info and (error := record.exc_info[1]):
        fields["message"] = fields["message"].replace(repr(error), _describe(error))  # Celery quotes it
        fields["traceback"] = _trace(error)
    return fields


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = _fields(record)
        case = f" case={fields['case']}" if "case" in fields else ""
        line = f"{self.formatTime(record)} {record.levelname} {record.name}{case}: {fields['message']}"
        return "\n".join(filter(None, [line, fields.get("traceback")]))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return json.dumps(_fields(record))


def _log_uncaught(error: BaseException | None) -> None:
    if not isinstance(error, SystemExit):
        logging.getLogger("couchside").critical("an error was not handled", exc_info=error)


def configure_logging(log_format: str = "text") -> None:
    """Log to standard error. Call it again once the settings are read, with their `log_format`."""
    _handler.setFormatter(_Json() if log_format == "json" else _Text())
    logging.basicConfig(level=logging.WARNING, handlers=[_handler])
    for package in ("cli", "couchside", "db", "dicom_listener", "review", "workers"):
        logging.getLogger(package).setLevel(logging.INFO)
    # These quote the values that they dislike, names and IDs among them.
    for library in ("pydicom", "pynetdicom"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", module="pydicom")
    logging.captureWarnings(True)
    sys.excepthook = lambda _kind, error, _frames: _log_uncaught(error)
    threading.excepthook = lambda ended: _log_uncaught(ended.exc_value)
