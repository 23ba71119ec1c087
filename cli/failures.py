"""How the command ends: a cause on one line, and an exit code for each kind of cause."""

import sys
from enum import IntEnum
from pathlib import Path
from traceback import extract_tb

from couchside.errors import CouchsideError, InputError, UnavailableError, one_line


class Exit(IntEnum):
    DONE = 0
    REFUSED = 1
    USAGE = 2
    PARTLY_DONE = 3
    UNAVAILABLE = 4
    BUG = 70
    INTERRUPTED = 130
    CLOSED_PIPE = 141


MEANINGS = {
    Exit.DONE: "Done, also if contours were flagged",
    Exit.REFUSED: "The input, the settings or the case do not allow it",
    Exit.USAGE: "A mistake in the arguments",
    Exit.PARTLY_DONE: "Done, but for some scans or objects, which are named",
    Exit.UNAVAILABLE: "The database, a file, the disk or the memory failed",
    Exit.BUG: "An unexpected error",
    Exit.INTERRUPTED: "Interrupted",
    Exit.CLOSED_PIPE: "The output was closed, as by `head`",
}


class PartlyDone(InputError):
    """The command went through all of its items, and some of them failed."""


def explain(error: BaseException) -> tuple[Exit, str]:
    """Return an error's exit code, and its cause for the user."""
    if isinstance(error, KeyboardInterrupt):
        return Exit.INTERRUPTED, "interrupted"
    if isinstance(error, PartlyDone):
        return Exit.PARTLY_DONE, str(error)
    if isinstance(error, CouchsideError):
        return Exit.UNAVAILABLE if isinstance(error, UnavailableError) else Exit.REFUSED, str(error)
    if isinstance(error, OSError):
        place = f"{error.filename}: " if error.filename else ""
        return Exit.UNAVAILABLE, place + (error.strerror or one_line(error))
    # A library that was never imported has raised nothing, and would be slow to import now.
    if (torch := sys.modules.get("torch")) and isinstance(error, torch.OutOfMemoryError):
        return Exit.UNAVAILABLE, "the GPU is out of memory: free it, or use --device cpu"
    if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):  # torch has no class for it
        return Exit.UNAVAILABLE, "out of memory"
    if (db := sys.modules.get("db.database")) and (isinstance(error, db.OUTAGES) or _is_unusable(error)):
        return Exit.UNAVAILABLE, db.outage_cause(error)
    # A library's own text can quote a patient's name, and a service's standard error is a log.
    where = [f" in {Path(at.filename).name}, line {at.lineno}" for at in extract_tb(error.__traceback__, -1)]
    hint = "`couchside --traceback COMMAND ...` tells more"
    return Exit.BUG, f"unexpected {type(error).__name__}{''.join(where)}: {hint}"


def _is_unusable(error: BaseException) -> bool:
    """Whether a driver says that the database is damaged, or that our login lacks a privilege."""
    code = getattr(error.__cause__, "sqlite_errorname", None) or getattr(error.__cause__, "sqlstate", None)
    return code in ("SQLITE_NOTADB", "SQLITE_CORRUPT", "42501")
