"""The tables. Times are naive UTC. A change here needs a migration in `migrations/versions`."""

import unicodedata
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from typing import Any, ClassVar

from sqlalchemy import JSON, DateTime, Enum, ForeignKey, Index, MetaData, Text, UniqueConstraint
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement


def now(plus_seconds: float = 0) -> datetime:
    return datetime.now(UTC).replace(tzinfo=None) + timedelta(seconds=plus_seconds)


class clock(FunctionElement[datetime]):
    """`now`, in SQL. Leases and heartbeats use the database's time, since hosts' clocks can differ."""

    type = DateTime()
    inherit_cache = True

    def __init__(self, plus_seconds: float = 0) -> None:
        super().__init__(float(plus_seconds))


@compiles(clock)
def _clock_in_sql(element: clock, compiler: SQLCompiler, **options: Any) -> str:
    seconds = compiler.process(element.clauses, **options)
    if compiler.dialect.name == "sqlite":
        return f"strftime('%Y-%m-%d %H:%M:%f000', 'now', {seconds} || ' seconds')"
    return f"(timezone('UTC', statement_timestamp()) + make_interval(secs => {seconds}))"


def search_key(text: str) -> str:
    """Return a text without case, accents and DICOM's carets, which SQLite cannot do beyond ASCII."""
    letters = unicodedata.normalize("NFKD", text.replace("^", " ").replace(",", " ").casefold())
    return "".join(letter for letter in letters if not unicodedata.combining(letter))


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
    APPROVED = "approved"
    RELEASED_FOR_EDITING = "released_for_editing"
    REJECTED = "rejected"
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
    EARLY = "early"
    """Adapting a series during its settle time. It turns into the `ADAPT` of the sealed case."""
    ADAPT = "adapt"
    VIEW = "view"
    COMPARE = "compare"
    EXPORT = "export"


class JobState(StrEnum):
    DUE = "due"
    RUNNING = "running"
    DONE = "done"


class ViewState(StrEnum):
    NONE = "none"
    PENDING = "pending"
    READY = "ready"
    FAILED = "failed"


class Role(StrEnum):
    """Each may do what those before it may."""

    VIEWER = "viewer"
    REVIEWER = "reviewer"
    ADMIN = "admin"


class CredentialKind(StrEnum):
    SESSION = "session"
    TOKEN = "token"
    ONCE = "once"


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
    search: Mapped[str]
    """The `search_key` of the name and the ID."""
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
    role: Mapped[SeriesRole] = mapped_column(default=SeriesRole.UNKNOWN, index=True)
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
    singly: Mapped[bool] = mapped_column(default=False)
    """Whether that association brought no other slice, so that more are likely to follow."""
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
    __table_args__ = (Index("ix_cases_list", "state", "planless", "dismissed"),)

    series_id: Mapped[int] = mapped_column(ForeignKey("series.id"), index=True)
    patient_id: Mapped[int] = mapped_column(ForeignKey("patients.id"), index=True)
    machine: Mapped[str] = mapped_column(index=True)
    """Its series' sender. This and the patient are repeated here so that a search needs no join."""
    slices: Mapped[int]
    plan_id: Mapped[int | None] = mapped_column(ForeignKey("plans.id"))
    state: Mapped[CaseState]
    revision: Mapped[int] = mapped_column(default=1)
    """Rises with each change of state. A decision must name it."""
    reasons: Mapped[list[str]] = mapped_column(default=list)
    rtstruct_file: Mapped[str | None]
    released_file: Mapped[str | None]
    """The structure set that a reviewer released."""
    rigid_reg_file: Mapped[str | None]
    deformable_reg_file: Mapped[str | None]
    historic: Mapped[bool] = mapped_column(default=False)
    """Whether the scan was fetched long after it was made, so that no patient waits for it."""
    planless: Mapped[bool] = mapped_column(default=False)
    """Whether it is held, and nothing tells of any plan for its patient."""
    dismissed: Mapped[bool] = mapped_column(default=False)
    stale_by: Mapped[int | None]
    """The case of the patient's last scan that day, if this is an earlier one."""
    flagged: Mapped[bool] = mapped_column(default=False)
    lowest_bound: Mapped[float | None]
    lowest_structure: Mapped[str | None]
    mean_dice: Mapped[float | None]
    """These three are of organs and targets."""
    returned_id: Mapped[int | None] = mapped_column(ForeignKey("instances.id"), index=True)
    """The newest structure set that came back on its scan."""
    created_at: Mapped[datetime] = mapped_column(default=now, index=True)
    matched_at: Mapped[datetime | None]
    """When it got its plan."""
    finished_at: Mapped[datetime | None]
    decided_at: Mapped[datetime | None]

    patient: Mapped[Patient] = relationship()
    returned: Mapped[Instance | None] = relationship()
    result: Mapped["Result | None"] = relationship()
    decisions: Mapped[list["Decision"]] = relationship(order_by="Decision.id")
    alerts: Mapped[list["Alert"]] = relationship(order_by="Alert.id")
    series: Mapped[Series] = relationship()
    plan: Mapped[Plan | None] = relationship()
    structures: Mapped[list["StructureResult"]] = relationship(order_by="StructureResult.id")
    exports: Mapped[list["Export"]] = relationship(back_populates="case", order_by="Export.id")

    @property
    def report(self) -> dict[str, Any] | None:
        return self.result.report if self.result else None

    @property
    def final_file(self) -> str | None:
        """The structure set that is, or will be, sent."""
        return self.released_file or self.rtstruct_file

    @property
    def final_exports(self) -> list["Export"]:
        return [export for export in self.exports if export.file == self.final_file]


class Result(Base):
    """The bulky part of a case, kept apart so that the queue scans narrow rows."""

    __tablename__ = "results"

    case_id: Mapped[int] = mapped_column(ForeignKey("cases.id"), unique=True)
    view: Mapped[ViewState] = mapped_column(default=ViewState.NONE)
    motion_file: Mapped[str | None]
    """What the view will be made from, until it is."""
    parts: Mapped[dict[str, Any]] = mapped_column(default=dict)
    """The view's files, by name."""
    alternatives: Mapped[dict[str, Any]] = mapped_column(default=dict)
    """The ROI names that the `deform` and the `rigid` set have."""
    report: Mapped[dict[str, Any]]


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
    threshold: Mapped[float | None]
    true_dice: Mapped[float | None]
    """Against the contour that came back from the planning system."""
    edited: Mapped[bool] = mapped_column(default=False)
    """Whether that contour differs from the one that we sent."""


class Decision(Base):
    """A reviewer's verdict. The database refuses to change or delete one."""

    __tablename__ = "decisions"

    case_id: Mapped[int] = mapped_column(ForeignKey("cases.id"), index=True)
    revision: Mapped[int]
    verdict: Mapped[str]
    by: Mapped[str]
    at: Mapped[datetime] = mapped_column(default=now)
    choices: Mapped[dict[str, Any]]
    """By structure, where it is not the result."""
    comment: Mapped[str]
    level: Mapped[int | None]
    file: Mapped[str | None]


class ExpectedChange(Base):
    """A structure's change in volume that a reviewer accepted for the rest of a plan's course."""

    __tablename__ = "expected_changes"

    structure_set_id: Mapped[int] = mapped_column(ForeignKey("instances.id"), index=True)
    case_id: Mapped[int] = mapped_column(ForeignKey("cases.id"))
    structure: Mapped[str]
    volume_change: Mapped[float]
    by: Mapped[str]
    at: Mapped[datetime] = mapped_column(default=now)
    withdrawn: Mapped[bool] = mapped_column(default=False)


class Alert(Base):
    """One time that a case came to need a person. Only its newest counts."""

    __tablename__ = "alerts"

    case_id: Mapped[int] = mapped_column(ForeignKey("cases.id"), index=True)
    due_at: Mapped[datetime | None] = mapped_column(index=True)
    times: Mapped[int] = mapped_column(default=0)
    opened: Mapped[bool] = mapped_column(default=False)


class Export(Base):
    __tablename__ = "exports"
    __table_args__ = (Index("ix_exports_list", "state", "failing", "case_id"),)

    case_id: Mapped[int] = mapped_column(ForeignKey("cases.id"), index=True)
    destination: Mapped[str]
    """Its name in the settings, which say at each attempt where and how to send."""
    address: Mapped[str]
    file: Mapped[str]
    """The structure set. One that a reviewer releases gets exports of its own."""
    failing: Mapped[bool] = mapped_column(default=False)
    """Whether its last attempt failed."""
    delivered: Mapped[bool] = mapped_column(default=False)
    """Whether it was, or may have been, taken at any attempt."""
    state: Mapped[ExportState] = mapped_column(default=ExportState.PENDING)
    remark: Mapped[str | None]
    """The last error, the destination's warning, or why it is not sent."""

    case: Mapped[Case] = relationship(back_populates="exports")


class Job(Base):
    """Work on the plan, series, case or export that `subject_id` names. Its times are by `clock`."""

    __tablename__ = "jobs"
    __table_args__ = (Index("ix_jobs_line", "state", "kind", "background", "due_at"),)

    kind: Mapped[JobKind]
    subject_id: Mapped[int]
    plan_id: Mapped[int | None]
    """The plan that an early start expects its case to get."""
    background: Mapped[bool] = mapped_column(default=False)
    """Whether it gives way to cases that a patient may be waiting for."""
    state: Mapped[JobState] = mapped_column(default=JobState.DUE)
    attempt: Mapped[int] = mapped_column(default=0)
    failures: Mapped[int] = mapped_column(default=0)
    """The attempts that failed, other than by an outage."""
    due_at: Mapped[datetime] = mapped_column(default=clock())
    """When it may start or, while it runs, when its lease ends."""
    queued_at: Mapped[datetime] = mapped_column(default=clock())
    ended_at: Mapped[datetime | None]
    work_seconds: Mapped[float | None]
    """How long the last attempt at an adaptation or an export spent on that itself."""


class AuditEvent(Base):
    """The database refuses to change or delete one."""

    __tablename__ = "audit_events"

    at: Mapped[datetime] = mapped_column(default=now)
    event: Mapped[str] = mapped_column(index=True)
    case_id: Mapped[int | None] = mapped_column(ForeignKey("cases.id"), index=True)
    detail: Mapped[dict[str, Any]] = mapped_column(default=dict)


class User(Base):
    __tablename__ = "users"

    name: Mapped[str] = mapped_column(unique=True)
    role: Mapped[Role]
    password_hash: Mapped[str | None]
    disabled: Mapped[bool] = mapped_column(default=False)


class Credential(Base):
    """A session, an API token or a one-time login. Only its SHA-256 is kept."""

    __tablename__ = "credentials"

    user_id: Mapped[int] = mapped_column(ForeignKey("users.id"), index=True)
    kind: Mapped[CredentialKind]
    digest: Mapped[str] = mapped_column(unique=True)
    label: Mapped[str]
    expires_at: Mapped[datetime]

    user: Mapped[User] = relationship()


class LoginAttempt(Base):
    """A recent try at a password that has not succeeded."""

    __tablename__ = "login_attempts"

    name_digest: Mapped[str]
    address: Mapped[str]
    at: Mapped[datetime] = mapped_column(default=now)


class Installation(Base):
    """One row, which a migration adds."""

    __tablename__ = "installation"

    name: Mapped[str]
    """Random, and new after a restore."""
    marked: Mapped[bool]
    """Whether a data folder has been given the name."""
    restored_series: Mapped[int]
    """The series up to this number came from a backup."""


class Heartbeat(Base):
    """A running service."""

    __tablename__ = "heartbeats"

    service: Mapped[str]
    host: Mapped[str]
    pid: Mapped[int]
    lacks: Mapped[str | None]
    """What it needs and cannot reach."""
    expires_at: Mapped[datetime]
