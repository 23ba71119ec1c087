"""Let a patient be deleted, and tie the database to its data folder."""

import uuid

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

_TABLES = (
    *("patients", "series", "instances", "plans", "choices", "cases", "results", "structure_results"),
    *("decisions", "expected_changes", "alerts", "exports", "audit_events", "users", "credentials"),
    *("fetches", "refusals", "jobs", "login_attempts", "heartbeats"),
)
_LAST_DELETION = "(SELECT max(id) FROM audit_events WHERE event = 'patient_deleted')"


def upgrade() -> None:
    on_sqlite = op.get_bind().dialect.name == "sqlite"
    if on_sqlite:
        _never_reuse_numbers()
    for table in ("audit_events", "decisions"):
        _allow_listed_deletions(table, on_sqlite)
    installation = op.create_table(
        "installation",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("marked", sa.Boolean(), nullable=False),
        sa.Column("restored_series", sa.Integer(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_installation"),
    )
    op.bulk_insert(installation, [{"id": 1, "name": uuid.uuid4().hex, "marked": False, "restored_series": 0}])


def _never_reuse_numbers() -> None:
    """Or a page that is open on a deleted case could decide another patient's.

    SQLite cannot add AUTOINCREMENT, nor can it stop checking foreign keys within a transaction. So
    all tables are emptied, those that refer to others first, and are then made and filled again.
    """
    connection = op.get_bind()
    made = connection.exec_driver_sql(
        "SELECT type, tbl_name, sql FROM sqlite_master WHERE sql NOT NULL"
    ).all()
    for name in reversed(_TABLES):
        connection.exec_driver_sql(f"CREATE TABLE kept_{name} AS SELECT * FROM {name}")
        connection.exec_driver_sql(f"DROP TABLE {name}")
    for name in _TABLES:
        (table,) = (sql for kind, owner, sql in made if (kind, owner) == ("table", name))
        key = f"CONSTRAINT pk_{name} PRIMARY KEY"
        assert table.count(f"{key} (id)") == 1
        connection.exec_driver_sql(table.replace(f"{key} (id)", f"{key} (id AUTOINCREMENT)"))
        connection.exec_driver_sql(f"INSERT INTO {name} SELECT * FROM kept_{name}")
        connection.exec_driver_sql(f"DROP TABLE kept_{name}")
    for kind, owner, sql in made:
        if kind != "table" and owner in _TABLES:
            connection.exec_driver_sql(sql)


def _allow_listed_deletions(table: str, on_sqlite: bool) -> None:
    """A row can go only if the newest record of a deletion lists it, and such a record never can."""
    items = (
        f"json_each(detail, '$.{table}')" if on_sqlite else f"json_array_elements_text(detail -> '{table}')"
    )
    kept = (
        f"NOT EXISTS (SELECT 1 FROM audit_events, {items} AS listed"
        f" WHERE audit_events.id = {_LAST_DELETION} AND CAST(listed.value AS INTEGER) = OLD.id)"
    ) + " OR OLD.event = 'patient_deleted'" * (table == "audit_events")
    message = f"'{table} is append-only'"
    if on_sqlite:
        op.execute(f"DROP TRIGGER {table}_delete")
        op.execute(
            f"CREATE TRIGGER {table}_delete BEFORE DELETE ON {table} WHEN {kept} "
            f"BEGIN SELECT RAISE(ABORT, {message}); END"
        )
        return
    op.execute(f"DROP TRIGGER append_only ON {table}")
    op.execute(
        f"CREATE TRIGGER append_only BEFORE UPDATE OR TRUNCATE ON {table} EXECUTE FUNCTION keep_{table}()"
    )
    op.execute(
        f"CREATE FUNCTION keep_unlisted_{table}() RETURNS trigger LANGUAGE plpgsql "
        f"AS $$ BEGIN IF {kept} THEN RAISE EXCEPTION {message}; END IF; RETURN OLD; END $$"
    )
    op.execute(
        f"CREATE TRIGGER keep_unlisted BEFORE DELETE ON {table} FOR EACH ROW "
        f"EXECUTE FUNCTION keep_unlisted_{table}()"
    )
