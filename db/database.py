"""Connections and transactions, the same on SQLite and PostgreSQL."""

import fcntl
import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, create_engine, event, exc, make_url, text
from sqlalchemy.orm import Session

from couchside.errors import InputError, UnavailableError, one_line
from couchside.settings import Settings
from db import installation, schema
from db.files import FileStore

OUTAGES = (OSError, exc.OperationalError, exc.InterfaceError, exc.InternalError, exc.TimeoutError)
"""Errors of the disk or the database, which say nothing against what was being done."""

# Each side gives up on a silent connection in about 10 s, so that a host that is cut off neither hangs
# nor keeps its locks.
_CONNECTION = {
    "connect_timeout": 10,
    "keepalives_idle": 4,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 10_000,
}
_SESSION = (
    "SET tcp_keepalives_idle = 4; SET tcp_keepalives_interval = 2; SET tcp_keepalives_count = 3;"
    "SET statement_timeout = '60s'; SET lock_timeout = '20s'"
)
_PROMPT = "SET LOCAL idle_in_transaction_session_timeout = '10s'"
_SLOW = "SET LOCAL statement_timeout = 0; SET LOCAL lock_timeout = 0"


def outage_cause(error: BaseException) -> str:
    """Describe one of `OUTAGES`, without its path or its statement."""
    if isinstance(error, OSError):
        return f"the data folder cannot be used ({error.strerror or type(error).__name__})"
    return f"the database cannot be used ({one_line(getattr(error, 'orig', None) or error)})"


def _configure_postgres(connection: Any, _record: object) -> None:
    connection.execute(_SESSION)
    connection.commit()


def _configure_sqlite(connection: sqlite3.Connection, _record: object) -> None:
    connection.isolation_level = None  # we begin transactions ourselves
    for pragma in ("busy_timeout=30000", "journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
        connection.execute(f"PRAGMA {pragma}")


def _begin_sqlite(connection: Connection) -> None:
    connection.exec_driver_sql(
        "BEGIN IMMEDIATE" if connection.get_execution_options().get("writes") else "BEGIN"
    )


class Database:
    """The tables and the file store that belong together."""

    def __init__(self, settings: Settings) -> None:
        os.umask(0o077)  # files are private, whichever command makes them
        self.files = FileStore(settings.data)
        url = URL.create("sqlite", database=str(settings.data / "couchside.db"))
        if settings.database_url:
            url = make_url(settings.database_url)
        self.sqlite = url.get_backend_name() == "sqlite"
        if self.sqlite:
            self.engine = create_engine(url, hide_parameters=True, max_overflow=-1)
            event.listen(self.engine, "connect", _configure_sqlite)
            event.listen(self.engine, "begin", _begin_sqlite)
        else:
            self.engine = create_engine(
                url.set(drivername="postgresql+psycopg"),
                hide_parameters=True,
                pool_pre_ping=True,
                connect_args=_CONNECTION,
            )
            event.listen(self.engine, "connect", _configure_postgres)
        self._writer = self.engine.execution_options(writes=True)

    def read(self) -> Session:
        """Return a session to use in a `with` block."""
        return Session(self.engine)

    @contextmanager
    def sole_writer(self) -> Iterator[None]:
        """Keep other writers from SQLite.

        Waiters wake at once, and no write can race a checkpoint, which can corrupt the log before 3.51.3.
        """
        if not self.sqlite:
            yield
            return
        with Path(f"{self.engine.url.database}.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    @contextmanager
    def write(self, slow: bool = False) -> Iterator[Session]:
        """Commit the block, or none of it. What it loaded can still be read afterwards.

        PostgreSQL ends a block that stalls, unless it is known to be `slow`.
        """
        with self.sole_writer(), Session(self._writer, expire_on_commit=False) as session, session.begin():
            if not self.sqlite:
                session.execute(text(_SLOW if slow else _PROMPT))
            yield session

    def _connect(self) -> Connection:
        try:
            return self.engine.connect()
        except exc.OperationalError as error:
            raise UnavailableError(
                f"cannot open the database {self.engine.url}: {one_line(error.orig or error)}"
            ) from None

    def require_tables(self, current: bool = True) -> None:
        """Fail with the cause unless this database has been set up, and for this release if `current`."""
        if not self.sqlite or Path(str(self.engine.url.database)).exists():
            with self._connect() as connection:
                if schema.revision_of(connection):
                    return schema.require_current(connection) if current else None
        raise InputError(
            f"there is no Couchside database at {self.engine.url}: give the settings that `serve` has"
        )

    def migrate(self, revision: str = "head") -> None:
        """Create the data folder, and bring the tables up to date."""
        self.files.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._connect().close()
        with self.write(slow=True) as session:
            if not self.sqlite:  # several hosts may start at once
                session.execute(text("SELECT pg_advisory_xact_lock(hashtext('couchside migrations'))"))
            schema.upgrade(session.connection(), revision)
            installation.pair(session, self.files)
