"""Whether the tables are those of this release, and the way there."""

from pathlib import Path

from sqlalchemy import Connection, inspect, text

from couchside.errors import InputError

# Each revision's file starts with its number. Importing Alembic to ask would slow every command.
REVISIONS = sorted(path.name[:4] for path in Path(__file__).with_name("migrations").glob("versions/0*.py"))


def revision_of(connection: Connection) -> str | None:
    """Return None if there are no tables. Those of a later release are refused."""
    if not inspect(connection).has_table("alembic_version"):
        return None
    revision = connection.scalar(text("SELECT version_num FROM alembic_version"))
    if revision not in (None, *REVISIONS):
        raise InputError(
            f"the database is from a newer Couchside (revision {revision}, and this one ends at"
            f" {REVISIONS[-1]}): install that release, or restore a backup from before the upgrade"
        )
    return revision


def require_current(connection: Connection) -> None:
    if (revision := revision_of(connection)) != REVISIONS[-1]:
        raise InputError(
            f"the database is from an older Couchside (revision {revision}, and this one needs"
            f" {REVISIONS[-1]}): back it up, and then run `couchside migrate`"
        )


def upgrade(connection: Connection, revision: str = "head") -> None:
    """Migrate within the connection's transaction."""
    from alembic import command, config

    revision_of(connection)
    setup = config.Config(attributes={"connection": connection})
    setup.set_main_option("script_location", "db:migrations")
    command.upgrade(setup, revision)
