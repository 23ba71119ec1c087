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
    HELD = "held"
    SHADOW = "shadow"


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
    scanned: Mapped[str]
    """As much of YYYYMMDDHHMM, in the scanner's time, as the first slice tells."""
    role: Mapped[SeriesRole] = mapped_column(default=SeriesRole.UNKNOWN)
    state: Mapped[SeriesState] = mapped_column(default=SeriesState.RECEIVING)
    reason: Mapped[str | None]
    """Why it is not sealed, or a doubt about it although it is."""
    slices: Mapped[int] = mapped_column(default=0)
    """Slices are only ever added, so this is also the series' revision."""
    accepted_slices: Mapped[int | None]
    """The revision that a person took although it is incomplete."""
    judged_on: Mapped[str] = mapped_column(default="")
    """A summary of the evidence when it was last judged."""
    released: Mapped[bool] = mapped_column(default=False)
    """Whether the association that brought the last slice has ended cleanly."""
    quiet_at: Mapped[datetime] = mapped_column(default=now)
    """When to stop waiting for more slices."""

    patient: Mapped[Patient] = relationship()


class Fetch(Base):
    """A series that was imported or pulled, rather than sent to us."""

    __tablename__ = "fetches"

    series_uid: Mapped[str] = mapped_column(index=True)
    objects: Mapped[int | None]
    """How many the archive said that it has."""


class Refusal(Base):
    """An object or an association that was turned away. A repeat is counted, not added."""

    __tablename__ = "refusals"

    sender: Mapped[str]
    cause: Mapped[str]
    series_uid: Mapped[str] = mapped_column(index=True)
    sop_uid: Mapped[str]
    file: Mapped[str | None]
    times: Mapped[int]
    at: Mapped[datetime] = mapped_column(index=True)


class Instance(Base):
    """A stored DICOM object. The same UID with other content is another row."""

    __tablename__ = "instances"
    __table_args__ = (UniqueConstraint("content"), Index("ix_instances_patient_kind", "patient_id", "kind"))

    patient_id: Mapped[int] = mapped_column(ForeignKey("patients.id"))
    series_id: Mapped[int | None] = mapped_column(ForeignKey("series.id"), index=True)
    series_uid: Mapped[str] = mapped_column(index=True)
    kind: Mapped[str]
    content: Mapped[str]
    coding: Mapped[str]
    """A slice's transfer syntax, if that changes the bytes of its pixels."""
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
    verification: Mapped[bool] = mapped_column(default=False)
    """Whether only verification plans use the structure set, which makes it a phantom's."""
    prepared_file: Mapped[str | None]

    structure_set: Mapped[Instance] = relationship()
    series: Mapped[Series | None] = relationship()


class Choice(Base):
    """A structure set that a person chose. The newest row for a subject counts."""

    __tablename__ = "choices"

    patient_id: Mapped[int] = mapped_column(ForeignKey("patients.id"), index=True)
    subject: Mapped[str]
    """A CBCT's series UID, a treatment plan's UID, or empty for the patient's active mark."""
    structure_set_id: Mapped[int | None] = mapped_column(ForeignKey("instances.id"))
    seen: Mapped[int]
    """The patient's newest instance at the time: the person knew of nothing later."""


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
    rigid_reg_file: Mapped[str | None]
    deformable_reg_file: Mapped[str | None]
    historic: Mapped[bool] = mapped_column(default=False)
    """Whether the scan was fetched long after it was made, so that no patient waits for it."""
    created_at: Mapped[datetime] = mapped_column(default=now)
    matched_at: Mapped[datetime | None]
    """When it got its plan."""

    series: Mapped[Series] = relationship()
    plan: Mapped[Plan | None] = relationship()
    structures: Mapped[list["StructureResult"]] = relationship(order_by="StructureResult.id")
    exports: Mapped[list["Export"]] = relationship(back_populates="case", order_by="Export.id")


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
    """Its name in the settings, which say at each attempt where and how to send."""
    address: Mapped[str]
    delivered: Mapped[bool] = mapped_column(default=False)
    """Whether it was ever sent, whatever became of a resend."""
    state: Mapped[ExportState] = mapped_column(default=ExportState.PENDING)
    remark: Mapped[str | None]
    """The last error, the destination's warning, or why it is not sent."""

    case: Mapped[Case] = relationship(back_populates="exports")


class Job(Base):
    """Work on the plan, case or export that `subject_id` names. A message holds only its id."""

    __tablename__ = "jobs"

    kind: Mapped[JobKind]
    subject_id: Mapped[int]
    background: Mapped[bool] = mapped_column(default=False)
    """Whether it gives way to cases that a patient may be waiting for."""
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
