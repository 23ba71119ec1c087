"""Give every failure the shape of `schemas.Error`."""

import json
import logging
from collections.abc import Mapping

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from sqlalchemy.exc import OperationalError
from starlette.exceptions import HTTPException

from couchside.errors import InputError
from db.actions import Conflict, FieldError
from db.logins import Throttled

log = logging.getLogger(__name__)


class Denied(HTTPException):
    def __init__(self, message: str, code: str) -> None:
        super().__init__(403, message)
        self.code = code


def answer(
    status: int,
    message: str,
    field: str | None = None,
    code: str | None = None,
    headers: Mapping[str, str] | None = None,
) -> Response:
    if not field:
        message = message[:1].upper() + message[1:]
    body = {"message": message.rstrip(".") + ".", "field": field, "code": code}
    return Response(json.dumps(body), status, headers, "application/json")


def _explain(_: Request, error: Exception) -> Response:
    match error:
        case RequestValidationError():  # its own form would echo the input, passwords included
            first = error.errors()[0]
            place = first["loc"][:1] if first["type"] == "json_invalid" else first["loc"][1:] or first["loc"]
            field = ".".join(map(str, place))
            return answer(422, f"{field}: {first['msg']}", field)
        case FieldError():
            return answer(422, str(error), error.field)
        case Throttled():
            return answer(429, str(error), headers={"Retry-After": str(error.seconds)})
        case InputError():
            return answer(409, str(error), code=error.code if isinstance(error, Conflict) else "refused")
        case HTTPException():
            return answer(error.status_code, error.detail, None, getattr(error, "code", None), error.headers)
        case OperationalError():
            log.error("the database failed: %s", type(error.orig).__name__)
            return answer(503, "the database cannot be reached")
    return answer(500, "an internal error; see the service's log")


def install(app: FastAPI) -> None:
    for kind in (RequestValidationError, InputError, Throttled, HTTPException, OperationalError, Exception):
        app.add_exception_handler(kind, _explain)
