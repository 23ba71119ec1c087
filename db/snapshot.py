"""Every row as of one moment, in an SQLite file, whichever database they came from or go to.

Tables are read from the database itself, so that those of an older release can be copied too.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import URL, Connection, MetaData, NullPool, Table, create_engine, func, select, text

from db.database import Database

_NOT_COPIED = ("alembic_version", "installation", "heartbeats", "stored_files")
_BATCH = 2000


@contextmanager
def moment(database: Database) -> Iterator[Connection]:
    """Yield a connection that sees no later change, and holds up no writer."""
    with database.engine.connect() as connection:
        if not database.sqlite:
            connection.execution_options(isolation_level="REPEATABLE READ")
            for limit in ("statement_timeout", "idle_in_transaction_session_timeout"):
                connection.exec_driver_sql(f"SET LOCAL {limit} = 0")
        yield connection


@contextmanager
def opened(path: Path) -> Iterator[Connection]:
    with create_engine(URL.create("sqlite", database=str(path)), poolclass=NullPool).begin() as connection:
        connection.exec_driver_sql("PRAGMA journal_mode=MEMORY")  # a file that is not finished is never used
        yield connection


def tables(connection: Connection) -> list[Table]:
    """Each comes after those that it refers to."""
    found = MetaData()
    found.reflect(connection)
    return [table for table in found.sorted_tables if table.name not in _NOT_COPIED]


def has_rows(connection: Connection) -> bool:
    return any(connection.execute(select(table).limit(1)).first() for table in tables(connection))


def copy_rows(source: Connection, target: Connection) -> None:
    originals = {table.name: table for table in tables(source)}
    for table in tables(target):
        rows = source.execute(select(originals[table.name]).execution_options(yield_per=_BATCH))
        for batch in rows.mappings().partitions():
            target.execute(table.insert(), list(map(dict, batch)))


def skip_numbers(connection: Connection, count: int) -> None:
    """Have each table number its next row this far beyond its last."""
    for table in tables(connection):
        values = {"name": table.name, "last": (connection.scalar(select(func.max(table.c.id))) or 0) + count}
        if connection.dialect.name == "sqlite":
            connection.execute(text("DELETE FROM sqlite_sequence WHERE name = :name"), values)
            connection.execute(text("INSERT INTO sqlite_sequence VALUES (:name, :last)"), values)
        else:
            connection.execute(text("SELECT setval(pg_get_serial_sequence(:name, 'id'), :last)"), values)


def list_files(snapshot: Connection) -> None:
    """Add a table of the files that the rows name. Sorting them later could fill the temporary folder."""
    queries = [
        f"SELECT {column.name} FROM {table.name} WHERE {column.name} IS NOT NULL"
        for table in tables(snapshot)
        for column in table.columns
        if column.name.split("_")[-1] == "file"
    ]
    queries.append("SELECT part.value FROM results, json_each(results.parts) AS part")
    snapshot.exec_driver_sql("CREATE TABLE stored_files (name TEXT PRIMARY KEY) WITHOUT ROWID")
    for query in queries:
        snapshot.exec_driver_sql(f"INSERT OR IGNORE INTO stored_files {query}")


def file_names(snapshot: Connection) -> Iterable[str]:
    return snapshot.exec_driver_sql("SELECT name FROM stored_files ORDER BY name").scalars()
