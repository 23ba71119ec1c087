"""Remove the working files that a killed process left. No received object or result is touched."""

import time
from contextlib import suppress

from sqlalchemy import select

from couchside.settings import Settings
from db.database import Database
from db.files import PART
from db.models import Result

MOTION = ".motion"
_RECENT_SECONDS = 30 * 86400


def sweep(settings: Settings, database: Database) -> None:
    moment = time.time()
    with database.read() as session:
        needed = set(session.scalars(select(Result.motion_file).where(Result.motion_file.is_not(None))))
    root = database.files.root
    for folder in [*root.glob("patient-*"), *root.glob("refused"), *root.glob("queue/*")]:
        with suppress(FileNotFoundError):  # it was deleted meanwhile
            if folder.stat().st_mtime < moment - _RECENT_SECONDS:
                continue  # an earlier sweep has seen all that is in it
            for path in folder.iterdir():
                if (
                    path.suffix.startswith((PART, MOTION, ".taken"))
                    and f"{folder.name}/{path.name}" not in needed
                    and path.stat().st_mtime < moment - settings.job_seconds - 3600  # no job still has it
                ):
                    path.unlink()
