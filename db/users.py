"""Who may use the review page and its API. Each change is audited."""

import hashlib
import re
import secrets
import threading
import unicodedata
from typing import Any

from argon2 import PasswordHasher
from argon2.exceptions import VerificationError
from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from db.actions import FieldError, note
from db.database import Database
from db.models import Credential, CredentialKind, Role, User, now

MIN_PASSWORD, MAX_PASSWORD = 12, 256
ONCE_SECONDS = 600
METRICS_ONLY = "metrics."
"""Starts a token that reads only /metrics. Its digest covers this too, so it cannot be cut off."""
hasher = PasswordHasher()
_one_at_a_time = threading.Lock()  # each hash takes 64 MB


def digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def name_key(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()


def _as_typed_anywhere(password: str) -> bytes:
    return unicodedata.normalize("NFKC", password).encode(errors="replace")


def hash_password(password: str, field: str = "password") -> str:
    if not MIN_PASSWORD <= len(password) <= MAX_PASSWORD:
        raise FieldError(field, f"it needs from {MIN_PASSWORD} to {MAX_PASSWORD} characters")
    with _one_at_a_time:
        return hasher.hash(_as_typed_anywhere(password))


def password_fits(stored: str | None, password: str) -> bool:
    """Take as long where there is no password, so that the time tells no names."""
    with _one_at_a_time:
        try:
            if stored is None:
                hasher.hash(b"")
            return stored is not None and hasher.verify(stored, _as_typed_anywhere(password))
        except VerificationError:
            return False


def find(session: Session, name: str) -> User:
    if (user := session.scalar(select(User).filter_by(name=name_key(name)))) is None:
        raise FieldError("name", f"there is no user {name!r}")
    return user


def add_user(database: Database, name: str, role: Role, password: str | None, actor: str) -> None:
    """With no password, the user has only tokens and one-time logins."""
    if not re.fullmatch(r"\w[\w.@-]{0,63}", name := name_key(name)):
        raise FieldError("name", "use up to 64 letters, digits and . _ @ -")
    hashed = None if password is None else hash_password(password)
    with database.write() as session:
        if session.scalar(select(User.id).filter_by(name=name)):
            raise FieldError("name", f"there is a user {name!r} already")
        session.add(User(name=name, role=role, password_hash=hashed))
        note(session, "user_added", actor, user=name, role=role)


def change_user(
    database: Database,
    name: str,
    actor: str,
    role: Role | None = None,
    password_hash: str | None = None,
    disabled: bool | None = None,
    keep: int | None = None,
) -> None:
    """A new password ends the user's logins, but for `keep`. Disabling ends their tokens too."""
    with database.write() as session:
        user = find(session, name)
        user.role, user.password_hash = role or user.role, password_hash or user.password_hash
        user.disabled = user.disabled if disabled is None else disabled
        others = delete(Credential).where(Credential.user_id == user.id, Credential.id != keep)
        if disabled or password_hash:
            session.execute(others if disabled else others.where(Credential.kind != CredentialKind.TOKEN))
        changes = {"role": user.role, "disabled": user.disabled, "new_password": bool(password_hash)}
        note(session, "user_changed", actor, None, user=user.name, **changes)


def list_users(database: Database) -> list[dict[str, Any]]:
    live = select(Credential).where(Credential.kind == CredentialKind.TOKEN, Credential.expires_at > now())
    with database.read() as session:
        tokens = session.scalars(live.order_by(Credential.id)).all()
        return [
            {
                "name": user.name,
                "role": str(user.role),
                "disabled": user.disabled,
                "tokens": [token.label for token in tokens if token.user_id == user.id],
            }
            for user in session.scalars(select(User).order_by(User.name))
        ]


def issue(
    session: Session, user: User, kind: CredentialKind, seconds: float, label: str = "", prefix: str = ""
) -> str:
    """Return a new secret, which cannot be had again."""
    if user.disabled:
        raise FieldError("name", f"the user {user.name!r} is disabled")
    session.execute(delete(Credential).where(Credential.expires_at < now()))
    secret = prefix + secrets.token_urlsafe(32)
    session.add(Credential(user=user, kind=kind, digest=digest(secret), label=label, expires_at=now(seconds)))
    return secret


def make_token(
    database: Database, name: str, label: str, days: int, actor: str, metrics: bool = False
) -> str:
    with database.write() as session:
        user = find(session, name)
        note(session, "token_made", actor, user=user.name, label=label, days=days, metrics=metrics)
        return issue(session, user, CredentialKind.TOKEN, days * 86400, label, METRICS_ONLY * metrics)


def revoke_tokens(database: Database, name: str, label: str, actor: str) -> None:
    with database.write() as session:
        user = find(session, name)
        named = delete(Credential).filter_by(user_id=user.id, kind=CredentialKind.TOKEN, label=label)
        if not session.scalars(named.returning(Credential.id)).all():
            raise FieldError("label", f"{user.name} has no token {label!r}")
        note(session, "token_revoked", actor, user=user.name, label=label)


def one_time_link(database: Database, page_url: str, name: str, actor: str) -> str:
    """The secret follows the #, so it reaches no proxy's log."""
    with database.write() as session:
        user = find(session, name)
        note(session, "link_made", actor, user=user.name)
        return f"{page_url}/#/login?token={issue(session, user, CredentialKind.ONCE, ONCE_SECONDS)}"
