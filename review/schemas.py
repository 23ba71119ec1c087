"""What the HTTP API takes and gives. `/api/openapi.json` is made from these models.

    Method  Path under /api                 Role      Takes            Gives
    POST    /login                          open      Login            Me
    GET     /session                        viewer                     Me
    POST    /logout                         viewer                     204
    POST    /password                       viewer    NewPassword      204
    GET     /cases                          viewer    ?QueueQuery      Queue
    GET     /cases.csv                      viewer    ?CaseFilter      CSV, a row for each structure
    GET     /problems                       viewer                     list[Problem]
    GET     /cases/{id}                     viewer                     CaseDetail
    GET     /cases/{id}/view/{part}         viewer                     the part's bytes
    GET     /cases/{id}/outlines/{which}    viewer                     see `Outlines`
    GET     /cases/{id}/rtstruct            viewer                     the final RTSTRUCT
    GET     /cases/{id}/report              viewer                     a printable HTML page
    POST    /cases/{id}/opened              viewer                     204; a reviewer's ends the reminders
    POST    /cases/{id}/decision            reviewer  Decide           CaseDetail
    POST    /cases/{id}/choose              reviewer  ChoosePlan       CaseDetail
    POST    /cases/{id}/accept              reviewer                   CaseDetail
    POST    /cases/{id}/retry               reviewer                   CaseDetail
    POST    /cases/{id}/resend              reviewer  Resend           CaseDetail
    POST    /cases/{id}/dismiss             reviewer  Dismiss          CaseDetail
    POST    /series/{id}/accept             reviewer                   204
    GET     /patients                       viewer    ?PatientQuery    list[PatientRow]
    GET     /patients/{id}                  viewer                     Course
    POST    /patients/{id}/active           reviewer  MarkActive       Course
    DELETE  /expected/{id}                  reviewer                   204
    GET     /plans/{id}                     viewer                     PlanDetail
    GET     /department                     viewer    ?days=90         Department
    GET     /corrections                    viewer    ?limit=2000      list[Correction]
    GET     /corrections.zip                admin                      the folders that `train` reads
    GET     /audit                          admin     ?AuditQuery      list[Event]
    GET     /audit.csv                      admin                      CSV
    GET     /users                          admin                      list[UserRow]
    POST    /users                          admin     SetUser          UserRow
    GET     /openapi.json                   viewer                     the schema

Each role may do what those before it may: viewer, reviewer, admin.

A login sets an HttpOnly cookie. With that cookie, every request but a GET must carry `Me.csrf` in the
header `X-CSRF-Token`; `GET /api/session` gives it again after a reload. A program sends
`Authorization: Bearer TOKEN` instead of both. Bodies are JSON, and must say so in `Content-Type`.

Every error is an `Error`: 401 without a login, 403 for too low a role or a wrong CSRF token, 404, 409
for an act that cannot be done as things stand, 413, 422 for a bad field, and 429 with `Retry-After`.

Times are UTC and end in Z. `scanned` is as much of YYYYMMDDHHMM, in the scanner's time, as the scan
tells. Shares run from 0 to 1. All text can hold markup, and must be shown as text.
"""

from datetime import UTC, date, datetime
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from db.models import CaseState, ExportState, Role

Remedy = Literal["review", "choose", "accept", "retry", "resend", "dismiss"]
"""`review` is opening the case. Each other is the POST of that name on the case."""
Keep = Literal["result", "deform", "rigid", "leave_out"]
"""`result` is the contour that the structure's rule gave: the refined one, for an organ."""
Which = Literal["final", "result", "deform", "rigid"]
Verdict = Literal["approve", "edit", "reject"]

Time = Annotated[datetime, AfterValidator(lambda time: time.replace(tzinfo=UTC))]
Number = Annotated[int, Field(ge=1, lt=2**31)]
Day = Annotated[date, Field(ge=date(1970, 1, 1), le=date(2999, 1, 1))]
Words = Annotated[str, Field(max_length=200, pattern=r"^[^\x00]*$")]
Comment = Annotated[str, Field(max_length=2000, pattern=r"^[^\x00]*$")]
Secret = Annotated[str, Field(max_length=256)]


class Request(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class Response(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class Error(Response):
    message: str
    """A sentence for the user."""
    field: str | None = None
    """The field at fault, such as `choices.Parotid_L`."""
    code: str | None = None
    """With 409: `changed` (load the case again), `confirm_stale` or `confirm_sent` (ask, then repeat
    with that field true), or `refused`. With 403: `role` or `csrf`."""


class Login(Request):
    """A name with its password, or else a one-time token."""

    name: Words = ""
    password: Secret = ""
    token: Secret = ""


class NewPassword(Request):
    old: Secret
    new: Secret


class Me(Response):
    name: str
    role: Role
    csrf: str
    expires: Time | None


class SetUser(Request):
    """Add a user, who needs a role and a password, or change what is given."""

    name: Words
    role: Role | None = None
    password: Secret | None = None
    disabled: bool | None = None


class UserRow(Response):
    name: str
    role: Role
    disabled: bool
    tokens: list[str]
    """The labels of their API tokens."""


class PatientRow(Response):
    id: int
    """Ours, for `/patients/{id}`."""
    dicom_id: str
    name: str
    """As DICOM has it: `Family^Given`."""


class PatientQuery(Request):
    q: Words = ""
    """Part of a name or an ID. The newest patients come first."""
    limit: int = Field(50, ge=1, le=500)


class CaseFilter(Request):
    q: Words = ""
    """Parts of a patient's name or ID."""
    state: CaseState | None = None
    machine: Words | None = None
    since: Day | None = None
    until: Day | None = None
    """Both are days of arrival in the server's time zone, and are included."""


class QueueQuery(CaseFilter):
    list: Literal["open", "quiet", "all"] = "open"
    """`open` needs a person or is under way, most urgent first. `quiet` has the scans of patients with
    no plan at all, and dismissed cases. It and `all` have the newest first."""
    limit: int = Field(50, ge=1, le=500)
    offset: int = Field(0, ge=0, lt=2**31)


class CaseRow(Response):
    id: int
    revision: int
    """Rises with each change of state."""
    state: CaseState
    delivery: ExportState | None
    """The worst state of its exports."""
    urgency: Literal["now", "soon", "working", "none"]
    """`now`: it needs a person, and a patient may be on the couch. `soon`: it needs a person, but is
    old, imported or stale."""
    patient: PatientRow
    machine: str
    scanned: str
    received: Time
    """Time waiting is `Queue.now` less this."""
    lowest_bound: float | None
    lowest_structure: str | None
    """The organ or target with the lowest bound on its Dice."""
    reasons: list[str]
    remedies: list[Remedy]
    """The likeliest first."""
    stale_by: int | None
    """The case of a later scan of this patient on the same day."""
    opened: bool
    """Whether a reviewer has opened it since it came to need one."""
    alerts: int
    """0 until it needs a person, then 1, and one more for each reminder. Notify when this rises."""


class Queue(Response):
    now: Time
    cases: list[CaseRow]
    more: bool
    """Whether a higher `offset` has more."""
    open: int
    quiet: int
    """The sizes of those lists, whatever the filters."""
    machines: list[str]
    services_down: list[str]
    """While there are any, scans may not be received, adapted or sent."""


class Problem(Response):
    """Something that is wrong, and is no case."""

    kind: Literal["alert", "refused", "plan", "ct"]
    about: str
    reason: str
    case: int | None = None
    series: int | None = None
    """An incomplete planning CT, for `/series/{id}/accept`."""


class StructureRow(Response):
    """`couchside.report.StructureReport` describes the figures."""

    name: str
    """The plan's name for it, which is the key everywhere."""
    exported_as: str | None
    """Its ROI name. None if it has no contour."""
    role: str
    rule: str
    predicted_dice: float | None
    dice_lower_bound: float | None
    threshold: float | None
    volume_cc: float | None
    plan_volume_cc: float | None
    seen: float | None
    partial: bool
    volume_change: float | None
    shift_mm: list[float] | None
    doubtful_slices: list[int]
    flagged: bool
    reasons: list[str]
    failed_checks: list[str]
    notes: list[str]
    options: list[Keep]
    """What it can be given. `deform` and `rigid` come with the view."""
    kept: Keep
    """What the final set has."""
    can_expect: bool
    """Whether its change in volume can be accepted for the course."""


class ExportRow(Response):
    destination: str
    address: str
    state: ExportState
    delivered: bool
    remark: str | None


class DecisionRow(Response):
    verdict: Verdict
    by: str
    at: Time
    revision: int
    choices: dict[str, Keep]
    comment: str
    level: int | None


class Event(Response):
    id: int
    at: Time
    event: str
    case: int | None
    actor: str | None
    detail: dict[str, Any]


class AuditQuery(Request):
    case: Number | None = None
    event: Words | None = None
    before: Number | None = None
    """An event's id. The newest come first."""
    limit: int = Field(100, ge=1, le=1000)


class PlanRow(Response):
    id: int
    label: str
    patient_name: str
    received: Time
    ct_scanned: str | None
    state: Literal["waiting_for_ct", "ready", "unusable", "superseded"]
    active: bool
    reasons: list[str]


class CaseDetail(CaseRow):
    birth_date: str
    plan: int | None
    plan_label: str | None
    plans: list[PlanRow]
    """The plans to choose from, while it waits for one."""
    view: Literal["none", "pending", "ready", "failed"]
    """`none`: there is no result. Ask again while it is `pending`."""
    view_parts: list[str]
    structures: list[StructureRow]
    registration: dict[str, Any] | None
    """A `couchside.report.RegistrationReport`."""
    seconds: dict[str, float]
    notice: str | None
    """What the scores are worth."""
    verdicts: list[Verdict]
    """Those that its state allows."""
    sent: bool
    """Whether contours of it have reached, or are on their way to, a destination."""
    replaced_by: int | None
    """The current case of the same scan, if this one is superseded."""
    exports: list[ExportRow]
    decisions: list[DecisionRow]
    """Oldest first. The last one stands."""
    events: list[Event]


class Decide(Request):
    revision: Number
    """The one that the person saw."""
    verdict: Verdict
    """`edit` releases the contours, labelled as needing correction in the planning system."""
    choices: dict[Words, Keep] = Field({}, max_length=1000)
    """By structure. One that is not named keeps its `result`."""
    comment: Comment = ""
    """Needed to reject."""
    level: Annotated[int, Field(ge=0, le=4)] | None = None
    """TG-132 accuracy: 0 whole scan aligned, 1 locally aligned, 2 usable with risk of deformation, 3
    usable for diagnosis only, 4 not acceptable. Levels 3 and 4 cannot be approved."""
    expected: list[Words] = Field([], max_length=1000)
    """Structures whose change in volume is accepted for the rest of the course."""
    confirm_stale: bool = False
    """Release it although there is a later scan."""
    confirm_sent: bool = False
    """Reject it although it has been sent, and cannot be recalled."""


class ChoosePlan(Request):
    plan: Number


class MarkActive(Request):
    plan: Number | None


class Resend(Request):
    destination: Words | None = None
    confirm_stale: bool = False


class Dismiss(Request):
    """Move a held, failed or undelivered case to the quiet list, until its state changes."""

    comment: Comment = ""


class Outline(Response):
    name: str
    """The plan's name, as in `StructureRow`."""
    colour: list[int]
    start: int
    """The index of its first point: its first number is at 3 * start."""
    loops: list[int]
    """How many points each closed loop has. They follow one another, and fill even-odd."""
    points: int
    """How many single points follow its loops."""


class Outlines(Response):
    """The head of a binary answer, which is, all little-endian:

    a uint32 N, a multiple of 4; N bytes of this model as UTF-8 JSON; then float32 x, y, z in LPS mm for
    every point. So the points are `new Float32Array(buffer, 4 + N)`. Each loop lies on a CBCT slice.

    `final` is what is or will be sent. `result` is the same until a decision changes it. `deform` and
    `rigid` answer 404 until the view is ready.
    """

    structures: list[Outline]


class PlanStructure(Response):
    name: str
    roi_type: str
    colour: list[int]
    role: str
    rule: str
    organ: str | None
    """The TG-263 organ that its name was read as."""
    parent: str | None
    threshold: float | None
    """None: it follows from the structure's size."""
    recognised: bool
    """If not, it is deformed and scored, but cannot flag a case."""
    empty: bool
    notes: list[str]


class PlanDetail(PlanRow):
    patient: PatientRow
    structures: list[PlanStructure]


class Measure(Response):
    volume_cc: float | None
    volume_change: float | None
    shift_mm: list[float] | None
    predicted_dice: float | None
    dice_lower_bound: float | None
    threshold: float | None
    role: str
    partial: bool
    flagged: bool


class Fraction(Response):
    case: int
    number: int
    """Counts the days with a scan, from 1. Two scans of one day share it."""
    scanned: str
    received: Time
    state: CaseState
    plan: int
    stale: bool
    structures: dict[str, Measure]
    """The result's figures, whatever a reviewer kept."""


class ExpectedRow(Response):
    id: int
    plan: int
    structure: str
    volume_change: float
    flags_beyond: float
    """The change at which it flags again."""
    by: str
    at: Time


class Course(Response):
    patient: PatientRow
    plans: list[PlanRow]
    fractions: list[Fraction]
    """Oldest first."""
    expected: list[ExpectedRow]


class Figures(Response):
    """Of live cases with a result. A figure is None where there is nothing to count."""

    cases: int
    flagged: int
    flag_rate: float | None
    median_seconds: float | None
    p95_seconds: float | None
    """From the scan being complete and matched to its result."""
    median_review_seconds: float | None
    """From a flag to its decision."""
    mean_dice: float | None
    """The mean predicted Dice of organs and targets. Watch it for drift."""


class DayFigures(Figures):
    day: date


class MachineFigures(Figures):
    machine: str
    days: list[DayFigures]


class Department(Response):
    total: Figures
    days: list[DayFigures]
    machines: list[MachineFigures]


class Correction(Response):
    """One structure of a set that came back from the planning system."""

    case: int
    patient: PatientRow
    scanned: str
    received: Time
    structure: str
    true_dice: float
    """Between our result and the contour that came back."""
    predicted_dice: float | None
    dice_lower_bound: float | None
    threshold: float | None
    edited: bool
    """If not, it came back as we sent it, which says little."""
