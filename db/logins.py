"""Check passwords, no faster than is safe, and keep sessions."""

from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import delete, select, text
from sqlalchemy.orm import Session, contains_eager

from couchside.errors import CouchsideError
from db.actions import note
from db.database import Database
from db.models import AuditEvent, Credential, CredentialKind, LoginAttempt, Role, User, now
from db.users import digest, issue, name_key, password_fits

WINDOW_SECONDS = 300
_MAX_OF_PAIR, _MAX_OF_NAME, _MAX_OF_ADDRESS = (
    5,
    20,
    30,
)  # so one computer cannot lock a user out of the others


class Throttled(CouchsideError):
    def __init__(self, seconds: int) -> None:
        super().__init__(f"too many wrong passwords: try again in {seconds} s")
        self.seconds = seconds


@dataclass(frozen=True)
class Caller:
    name: str
    role: Role
    credential: int
    csrf: str
    """Empty for an API token, which no browser sends by itself."""
    expires: datetime

    def may(self, role: Role) -> bool:
        return list(Role).index(self.role) >= list(Role).index(role)


def _count_attempt(database: Database, session: Session, name_digest: str, address: str) -> None:
    """An attempt counts before it is checked, or many at once would all get through."""
    if not database.sqlite:
        session.execute(text("SELECT pg_advisory_xact_lock(hashtext('couchside logins'))"))
    oldest = now(-WINDOW_SECONDS)
    session.execute(delete(LoginAttempt).where(LoginAttempt.at <= oldest))
    name, place = LoginAttempt.name_digest == name_digest, LoginAttempt.address == address
    for same, most in ((name & place, _MAX_OF_PAIR), (name, _MAX_OF_NAME), (place, _MAX_OF_ADDRESS)):
        newest_first = select(LoginAttempt.at).where(same).order_by(LoginAttempt.at.desc())
        if at := session.scalar(newest_first.offset(most - 1).limit(1)):
            raise Throttled(int((at - oldest).total_seconds()) + 1)
    session.add(LoginAttempt(name_digest=name_digest, address=address))


def check_password(database: Database, name: str, password: str, address: str) -> User | None:
    name_digest = digest(name_key(name))  # people type their password here too
    with database.write() as session:
        _count_attempt(database, session, name_digest, address)
        user = session.scalar(select(User).filter_by(name=name_key(name), disabled=False))
    fits = password_fits(user.password_hash if user else None, password)
    with database.write() as session:
        if fits:
            session.execute(delete(LoginAttempt).filter_by(name_digest=name_digest, address=address))
        else:
            session.add(
                AuditEvent(event="login_failed", detail={"user": user and user.name, "address": address})
            )
    return user if fits else None


def redeem(database: Database, token: str) -> User | None:
    """Use up a one-time login."""
    used = delete(Credential).filter_by(digest=digest(token), kind=CredentialKind.ONCE)
    with database.write() as session:
        user_id = session.scalar(used.where(Credential.expires_at > now()).returning(Credential.user_id))
        return session.get(User, user_id) if user_id else None


def start_session(database: Database, user: User, seconds: float, address: str) -> str:
    with database.write() as session:
        note(session, "login", user.name, address=address)
        return issue(session, session.get_one(User, user.id), CredentialKind.SESSION, seconds)


def end_session(database: Database, caller: Caller) -> None:
    with database.write() as session:
        session.execute(delete(Credential).filter_by(id=caller.credential, kind=CredentialKind.SESSION))
        note(session, "logout", caller.name)


def identify(database: Database, secret: str, kind: CredentialKind) -> Caller | None:
    query = select(Credential).filter_by(digest=digest(secret), kind=kind).join(User)
    query = query.where(Credential.expires_at > now(), ~User.disabled).options(
        contains_eager(Credential.user)
    )
    with database.read() as session:
        if (found := session.scalar(query)) is None:
            return None
        csrf = digest(f"csrf {secret}") if kind is CredentialKind.SESSION else ""
        return Caller(found.user.name, found.user.role, found.id, csrf, found.expires_at)
