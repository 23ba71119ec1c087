"""The tables. Times are naive UTC. A change here needs a migration in `migrations/versions`."""

from datetime import UTC, datetime, timedelta
from enum import StrEnum
from typing import Any, ClassVar

from sqlalchemy import JSON, Enum, ForeignKey, Index, MetaData, Text, UniqueConstraint
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship


def now(plus_seconds: float = 0) -> datetime:
    return datetime.now(UTC).replace(tzinfo=None) + timedelta(seconds=plus_seconds)


class SeriesState(StrEnum):
    RECEIVING = "receiving"
    SEALED = "sealed"
    INCOMPLETE = "incomplete"
    UNUSABLE = "unusable"


class SeriesRole(StrEnum):
    UNKNOWN = "unknown"
    CBCT = "cbct"
    PLANNING = "planning"


class PlanState(StrEnum):
    WAITING_FOR_CT = "waiting_for_ct"
    READY = "ready"
    UNUSABLE = "unusable"
    SUPERSEDED = "superseded"


class CaseState(StrEnum):
    WAITING_FOR_SCAN = "waiting_for_scan"
    WAITING_FOR_PLAN = "waiting_for_plan"
    QUEUED = "queued"
    RUNNING = "running"
    PASSED = "passed"
    NEEDS_REVIEW = "needs_review"
    FAILED = "failed"
    SUPERSEDED = "superseded"


class ExportState(StrEnum):
    PENDING = "pending"
    SENDING = "sending"
    SENT = "sent"
    FAILED = "failed"
    CANCELLED = "cancelled"


class JobKind(StrEnum):
    PREPARE = "prepare"
    ADAPT = "adapt"
    EXPORT = "export"


class JobState(StrEnum):
    DUE = "due"
    RUNNING = "running"
    DONE = "done"


class Base(DeclarativeBase):
    metadata = MetaData(
        naming_convention={
            "ix": "ix_%(column_0_label)s",
            "uq": "uq_%(table_name)s_%(column_0_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "pk": "pk_%(table_name)s",
        }
    )
    type_annotation_map: ClassVar = {
        str: Text,
        dict[str, Any]: JSON,
        list[str]: JSON,
        StrEnum: Enum(StrEnum, native_enum=False, length=24, values_callable=lambda e: [m.value for m in e]),
    }

    id: Mapped[int] = mapped_column(primary_key=True, sort_order=-1)


class Patient(Base):
    __tablename__ = "patients"
    __table_args__ = (UniqueConstraint("dicom_id", "issuer"),)

    dicom_id: Mapped[str]
    issuer: Mapped[str]
    name: Mapped[str]
    due_at: Mapped[datetime | None] = mapped_column(index=True)
    """When intake should next look at what this patient has."""


class Series(Base):
    """A CT series."""

    __tablename__ = "series"
    __table_args__ = (UniqueConstraint("patient_id", "uid"),)

    patient_id: Mapped[int] = mapped_column(ForeignKey("patients.id"))
    uid: Mapped[str]
    header: Mapped[dict[str, Any]]
    """The first slice's."""
    sender: Mapped[str] = mapped_column(index=True)
    role: Mapped[SeriesRole] = mapped_column(default=SeriesRole.UNKNOWN)
    state: Mapped[SeriesState] = mapped_column(default=SeriesState.RECEIVING)
    reason: Mapped[str | None]
    """Why it is not sealed, or a doubt about it although it is."""
    slices: Mapped[int] = mapped_column(default=0)
    """Slices are only ever added, so this is also the series' revision."""
    lists_checked: Mapped[int] = mapped_column(default=0)
    """How many structure sets referred to it when it was last judged."""
    released: Mapped[bool] = mapped_column(default=False)
    """Whether the association that brought the last slice has ended cleanly."""
    quiet_at: Mapped[datetime] = mapped_column(default=now)
    """When to stop waiting for more slices."""

    patient: Mapped[Patient] = relationship()


class Instance(Base):
    """A stored DICOM object. The same UID with other content is another row."""

    __tablename__ = "instances"
    __table_args__ = (UniqueConstraint("content"), Index("ix_instances_patient_kind", "patient_id", "kind"))

    patient_id: Mapped[int] = mapped_column(ForeignKey("patients.id"))
    series_id: Mapped[int | None] = mapped_column(ForeignKey("series.id"), index=True)
    kind: Mapped[str]
    content: Mapped[str]
    header: Mapped[dict[str, Any]]
    file: Mapped[str]
    received_at: Mapped[datetime] = mapped_column(default=now)


class Plan(Base):
    """A structure set with one revision of its planning CT."""

    __tablename__ = "plans"

    structure_set_id: Mapped[int] = mapped_column(ForeignKey("instances.id"), index=True)
    series_id: Mapped[int | None] = mapped_column(ForeignKey("series.id"))
    slices: Mapped[int] = mapped_column(default=0)
    state: Mapped[PlanState] = mapped_column(default=PlanState.WAITING_FOR_CT)
    reasons: Mapped[list[str]] = mapped_column(default=list)
    """Why it is not ready, or why its results need review although it is."""
    prepared_file: Mapped[str | None]

    structure_set: Mapped[Instance] = relationship()
    series: Mapped[Series | None] = relationship()


class Case(Base):
    """One revision of a CBCT, and what became of it."""

    __tablename__ = "cases"

    series_id: Mapped[int] = mapped_column(ForeignKey("series.id"), index=True)
    slices: Mapped[int]
    plan_id: Mapped[int | None] = mapped_column(ForeignKey("plans.id"))
    state: Mapped[CaseState] = mapped_column(index=True)
    reasons: Mapped[list[str]] = mapped_column(default=list)
    report: Mapped[dict[str, Any] | None]
    rtstruct_file: Mapped[str | None]
    created_at: Mapped[datetime] = mapped_column(default=now)

    series: Mapped[Series] = relationship()
    plan: Mapped[Plan | None] = relationship()
    structures: Mapped[list["StructureResult"]] = relationship(order_by="StructureResult.id")
    exports: Mapped[list["Export"]] = relationship(back_populates="case")


class StructureResult(Base):
    """The figures of a case's report that queries need."""

    __tablename__ = "structure_results"

    case_id: Mapped[int] = mapped_column(ForeignKey("cases.id"), index=True)
    name: Mapped[str]
    role: Mapped[str]
    rule: Mapped[str]
    predicted_dice: Mapped[float | None]
    dice_lower_bound: Mapped[float | None]
    volume_cc: Mapped[float | None]
    flagged: Mapped[bool]


class Export(Base):
    __tablename__ = "exports"

    case_id: Mapped[int] = mapped_column(ForeignKey("cases.id"), index=True)
    destination: Mapped[str]
    state: Mapped[ExportState] = mapped_column(default=ExportState.PENDING)
    remark: Mapped[str | None]
    """The last error, or the destination's warning."""

    case: Mapped[Case] = relationship(back_populates="exports")


class Job(Base):
    """Work on the plan, case or export that `subject_id` names. A message holds only its id."""

    __tablename__ = "jobs"

    kind: Mapped[JobKind]
    subject_id: Mapped[int]
    state: Mapped[JobState] = mapped_column(default=JobState.DUE, index=True)
    attempt: Mapped[int] = mapped_column(default=0)
    due_at: Mapped[datetime] = mapped_column(default=now)
    """When it may start or, while it runs, when its lease ends."""
    published_at: Mapped[datetime | None]


class AuditEvent(Base):
    __tablename__ = "audit_events"

    at: Mapped[datetime] = mapped_column(default=now)
    event: Mapped[str] = mapped_column(index=True)
    case_id: Mapped[int | None] = mapped_column(ForeignKey("cases.id"), index=True)
    detail: Mapped[dict[str, Any]] = mapped_column(default=dict)


class Heartbeat(Base):
    """A running service."""

    __tablename__ = "heartbeats"

    service: Mapped[str]
    host: Mapped[str]
    pid: Mapped[int]
    expires_at: Mapped[datetime]
