"""Who is calling, and whether they may. Every route under /api hangs on a router from `router_for`."""

import hmac
from typing import Annotated, TypeVar

from fastapi import APIRouter, Depends, HTTPException, Path, Request
from fastapi.security import APIKeyCookie, HTTPAuthorizationCredentials, HTTPBearer
from sqlalchemy.orm import Session

from couchside.settings import Settings
from db import logins
from db.database import Database
from db.models import Base, CredentialKind, Role
from db.users import METRICS_ONLY
from review.errors import Denied
from review.schemas import Error

COOKIE = "couchside_session"
Row = TypeVar("Row", bound=Base)


async def _database(request: Request) -> Database:
    return request.app.state.database


async def _settings(request: Request) -> Settings:
    return request.app.state.settings


Store = Annotated[Database, Depends(_database)]
Configuration = Annotated[Settings, Depends(_settings)]
Id = Annotated[int, Path(ge=1, lt=2**31)]
_cookie = APIKeyCookie(name=COOKIE, auto_error=False, description="Needs X-CSRF-Token too, except on a GET.")
Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def identify(
    request: Request, database: Store, bearer: Bearer, cookie: Annotated[str | None, Depends(_cookie)]
) -> logins.Caller:
    secret, kind = (bearer.credentials, CredentialKind.TOKEN) if bearer else (cookie, CredentialKind.SESSION)
    if not secret or not (caller := logins.identify(database, secret, kind)):
        raise HTTPException(401, "log in first", {"WWW-Authenticate": "Bearer"})
    given = request.headers.get("x-csrf-token", "")
    if (
        caller.csrf
        and request.method != "GET"
        and not hmac.compare_digest(given.encode(), caller.csrf.encode())
    ):
        raise Denied("the X-CSRF-Token header is missing or wrong: load the page again", "csrf")
    return caller


async def _caller(caller: Annotated[logins.Caller, Depends(identify)], bearer: Bearer) -> logins.Caller:
    if bearer and bearer.credentials.startswith(METRICS_ONLY):
        raise Denied("this token reads only /metrics", "role")
    return caller


Caller = Annotated[logins.Caller, Depends(_caller)]


def router_for(role: Role | None) -> APIRouter:
    async def require_role(caller: Caller) -> None:
        if role and not caller.may(role):
            raise Denied(f"this needs the role {role}, and yours is {caller.role}", "role")

    return APIRouter(
        prefix="/api",
        tags=[role or "open"],
        dependencies=[Depends(require_role)] if role else [],
        responses={"4XX": {"model": Error}},
    )


def found(session: Session, table: type[Row], key: int) -> Row:
    if (row := session.get(table, key)) is None:
        raise HTTPException(404, f"there is no {table.__name__.lower()} {key}")
    return row
