"""Connections and transactions, the same on SQLite and PostgreSQL."""

import fcntl
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from sqlalchemy import URL, Connection, create_engine, event, inspect, make_url, text
from sqlalchemy.exc import OperationalError
from sqlalchemy.orm import Session

from couchside.errors import InputError
from couchside.settings import Settings
from db.files import FileStore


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
                connect_args={"connect_timeout": 10},
            )
        self._writer = self.engine.execution_options(writes=True)

    def read(self) -> Session:
        """Return a session to use in a `with` block."""
        return Session(self.engine)

    @contextmanager
    def write(self) -> Iterator[Session]:
        """Commit the block, or none of it. What it loaded can still be read afterwards."""
        with ExitStack() as stack:
            if self.sqlite:
                # Waiters wake at once, and no write can race a checkpoint, which can corrupt the
                # log in SQLite before 3.51.3.
                fcntl.flock(
                    stack.enter_context(Path(f"{self.engine.url.database}.lock").open("a")), fcntl.LOCK_EX
                )
            session = stack.enter_context(Session(self._writer, expire_on_commit=False))
            with session.begin():
                yield session

    def _connect(self) -> Connection:
        try:
            return self.engine.connect()
        except OperationalError as error:
            raise InputError(
                f"cannot open the database {self.engine.url}: {str(error.orig).splitlines()[0]}"
            ) from None

    def require_tables(self) -> None:
        """Fail with the cause unless a service has set this database up."""
        if not self.sqlite or Path(str(self.engine.url.database)).exists():
            with self._connect() as connection:
                if inspect(connection).has_table("cases"):
                    return
        raise InputError(
            f"there is no Couchside database at {self.engine.url}: give the settings that `serve` has"
        )

    def migrate(self, revision: str = "head") -> None:
        """Create the data folder, and bring the tables up to date."""
        from alembic import command, config

        self.files.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._connect().close()
        with self.write() as session:
            if not self.sqlite:  # several hosts may start at once
                session.execute(text("SELECT pg_advisory_xact_lock(hashtext('couchside migrations'))"))
            setup = config.Config(attributes={"connection": session.connection()})
            setup.set_main_option("script_location", "db:migrations")
            command.upgrade(setup, revision)
