"""What the routes that hand out a file share."""

from typing import Any

from fastapi import Response

from db.actions import note
from db.database import Database


def giving(media_type: str) -> dict[str, Any]:
    """Return the options of a route that answers with a file."""
    return {"response_class": Response, "responses": {200: {"content": {media_type: {}}}}}


def download(name: str) -> dict[str, str]:
    return {"Content-Disposition": f'attachment; filename="{name}"'}


def audit(database: Database, event: str, actor: str, case_id: int | None = None) -> None:
    with database.write() as session:
        note(session, event, actor, case_id)
