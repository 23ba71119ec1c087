"""Logging in and out, and the users."""

from fastapi import HTTPException, Request, Response

from db import logins, users
from db.actions import FieldError
from db.models import CredentialKind, Role
from review.access import COOKIE, Caller, Configuration, Store, router_for
from review.errors import Denied
from review.schemas import Login, Me, NewPassword, SetUser, UserRow

ROUTERS = anyone, viewer, admin = router_for(None), router_for(Role.VIEWER), router_for(Role.ADMIN)


@anyone.post("/login")
def log_in(
    given: Login, request: Request, response: Response, database: Store, settings: Configuration
) -> Me:
    """Start a session, and set its cookie."""
    # Another site's form cannot send this type, so it cannot log a user in as someone else.
    if not request.headers.get("content-type", "").lower().startswith("application/json"):
        raise Denied("the body must be application/json", "csrf")
    address = request.state.address
    if given.token:
        user, why = logins.redeem(database, given.token), "this link has been used, or has expired"
    else:
        user = logins.check_password(database, given.name, given.password, address)
        why = "the name or the password is wrong"
    if user is None:
        raise HTTPException(401, why)
    secret = logins.start_session(database, user, settings.session_hours * 3600, address)
    response.set_cookie(COOKIE, secret, httponly=True, samesite="strict", secure=request.state.secure)
    return Me.model_validate(logins.identify(database, secret, CredentialKind.SESSION), from_attributes=True)


@viewer.get("/session")
def show_session(caller: Caller) -> Me:
    """Who is logged in."""
    return Me.model_validate(caller, from_attributes=True)


@viewer.post("/logout", status_code=204)
def log_out(caller: Caller, response: Response, database: Store) -> None:
    """End this session."""
    logins.end_session(database, caller)
    response.delete_cookie(COOKIE)


@viewer.post("/password", status_code=204)
def change_password(given: NewPassword, caller: Caller, request: Request, database: Store) -> None:
    """Change your own password, and end your other sessions."""
    if not logins.check_password(database, caller.name, given.old, request.state.address):
        raise FieldError("old", "that is not your password")
    hashed = users.hash_password(given.new, "new")
    users.change_user(database, caller.name, caller.name, password_hash=hashed, keep=caller.credential)


@admin.get("/users")
def list_users(database: Store) -> list[UserRow]:
    """Every user. None is ever deleted, so that a name in the audit trail means one person."""
    return [UserRow(**user) for user in users.list_users(database)]


@admin.post("/users")
def set_user(given: SetUser, caller: Caller, database: Store) -> UserRow:
    """Add or change a user."""
    name, role = users.name_key(given.name), given.role
    if name == caller.name and (given.disabled or role not in (None, Role.ADMIN)):
        raise FieldError("name", "you cannot take away your own access")
    if any(user.name == name for user in list_users(database)):
        hashed = None if given.password is None else users.hash_password(given.password)
        users.change_user(database, name, caller.name, role, hashed, given.disabled, caller.credential)
    elif role is None or given.password is None:
        raise FieldError("password" if role else "role", "a new user needs one")
    elif given.disabled:
        raise FieldError("disabled", "a new user cannot be")
    else:
        users.add_user(database, name, role, given.password, caller.name)
    return next(user for user in list_users(database) if user.name == name)
