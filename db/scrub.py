"""Clear what a database keeps of rows that were deleted."""

from contextlib import closing

from sqlalchemy import Text, select

from db.database import Database
from db.installation import BusyError
from db.models import Base


def _rewrite_sqlite(database: Database) -> None:
    """They stay in its free pages and its log."""
    with database.sole_writer(), closing(database.engine.raw_connection()) as plain:
        cursor = plain.cursor()
        cursor.execute("VACUUM")
        cursor.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        if cursor.fetchall()[0][0]:
            raise BusyError("another program is reading the database, so its log cannot be emptied")


def _vacuum_postgres(database: Database) -> None:
    """Their values stay in its statistics too, which ANALYZE leaves as they are for an empty table."""
    with database.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        connection.detach()
        connection.exec_driver_sql("SET statement_timeout = 0")
        for table in Base.metadata.sorted_tables:
            connection.exec_driver_sql(f"VACUUM (ANALYZE) {table.name}")
            texts = [f'ALTER "{c.name}" TYPE text' for c in table.columns if isinstance(c.type, Text)]
            if texts and not connection.execute(select(table.c.id).limit(1)).first():
                connection.exec_driver_sql(f"ALTER TABLE {table.name} {', '.join(texts)}")  # drops them


def scrub(database: Database) -> None:
    (_rewrite_sqlite if database.sqlite else _vacuum_postgres)(database)
