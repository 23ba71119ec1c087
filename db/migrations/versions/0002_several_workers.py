"""Jobs that workers pick by urgency, and that can start before their scan is sealed."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.drop_index("ix_jobs_state", "jobs")
    op.drop_column("jobs", "published_at")
    op.add_column("jobs", sa.Column("failures", sa.Integer(), nullable=False, server_default="0"))
    op.add_column("jobs", sa.Column("plan_id", sa.Integer()))
    op.add_column(
        "jobs", sa.Column("queued_at", sa.DateTime(), nullable=False, server_default="2000-01-01 00:00:00")
    )
    op.add_column("jobs", sa.Column("ended_at", sa.DateTime()))
    op.add_column("jobs", sa.Column("work_seconds", sa.Double()))
    op.execute("UPDATE jobs SET queued_at = due_at")
    op.create_index("ix_jobs_line", "jobs", ["state", "kind", "background", "due_at"])
    op.add_column("series", sa.Column("singly", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("heartbeats", sa.Column("lacks", sa.Text()))
