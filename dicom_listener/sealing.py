"""Decide when a CT series is whole. DICOM has no signal for that."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from statistics import median

from sqlalchemy import select
from sqlalchemy.orm import Session

from couchside.dicom.inputs import require_listed_slices
from couchside.dicom.objects import Header
from couchside.dicom.series import stack
from couchside.errors import IncompleteSeriesError, InputError
from couchside.settings import Settings
from db.inputs import slice_headers
from db.models import Instance, Series, SeriesRole, SeriesState, now

_SHORT_WAIT = 5  # times the settle time
_HISTORY = 20


@dataclass(frozen=True)
class Evidence:
    """What tells of a series' slices, other than themselves."""

    lists: Sequence[Header]
    """The structure sets that name it."""
    refused: set[str]
    """The UIDs of its slices that were ever refused or cut off."""
    in_archive: int | None
    """How many objects an archive said that it has."""


def judge(session: Session, series: Series, evidence: Evidence, settings: Settings) -> bool:
    """Move a series on as far as the evidence allows. Return whether it lacks only its settle time."""
    receiving = series.state is SeriesState.RECEIVING
    waiting = receiving and now() < series.quiet_at
    settling = waiting and series.released and not series.singly
    counts = len(evidence.lists), len(evidence.refused), evidence.in_archive, series.accepted_slices
    summary = f"{series.role} {counts}"
    # While an archive's count is not met, an object that is no slice, such as a localizer, may meet it.
    changed = series.judged_on != summary or (evidence.in_archive and series.state is SeriesState.INCOMPLETE)
    if not ((not waiting or settling or evidence.lists) if receiving else changed):
        return False
    headers = slice_headers(session, series)
    held = {header.sop_uid for header in headers}
    # Some sets list only the slices that they draw on, which proves nothing.
    proven = any(set(each.slice_uids) == held for each in evidence.lists)
    if waiting and not settling and not proven:
        return False
    state, reason = SeriesState.SEALED, None
    try:
        stack(headers)
        _require_every_slice(session, series, headers, evidence, proven)
    except IncompleteSeriesError as error:
        if waiting:
            return False
        state, reason = SeriesState.INCOMPLETE, str(error)
        if series.accepted_slices == series.slices:
            what = "CBCT" if series.role is SeriesRole.CBCT else "planning CT"
            state, reason = SeriesState.SEALED, f"A person accepted an incomplete {what}: {error}."
    except InputError as error:
        state, reason = SeriesState.UNUSABLE, str(error)
    if reason is None and not proven and (usual := _usual_if_short(session, series)):
        if now() < series.quiet_at + timedelta(seconds=_SHORT_WAIT * settings.settle_seconds) and receiving:
            return False
        reason = f"The CBCT has {series.slices} slices, and this scanner usually sends {usual}."
    if waiting and not proven:
        return reason is None
    series.state, series.reason, series.judged_on = state, reason, summary
    return False


def _require_every_slice(
    session: Session, series: Series, headers: list[Header], evidence: Evidence, proven: bool
) -> None:
    # A planning CT that lacks only its ends is used, and its results are flagged.
    if series.role is SeriesRole.CBCT:
        require_listed_slices(headers, evidence.lists)
    if evidence.refused or evidence.in_archive:
        stored = select(Instance.header["sop_uid"].as_string()).filter_by(series_uid=series.uid)
        held = set(session.scalars(stored))
        if refused := evidence.refused - held:
            raise IncompleteSeriesError(f"{len(refused)} of its slices could not be read")
        if (missing := (evidence.in_archive or 0) - len(held)) > 0:
            raise IncompleteSeriesError(
                f"the archive has {missing} more of its slices than arrived; pull it again"
            )
    if not proven and not series.released:
        raise IncompleteSeriesError("the transfer broke off, so slices may be missing; send the series again")


def _usual_if_short(session: Session, series: Series) -> int | None:
    """Return the scanner's usual number of slices, if this CBCT has fewer and no protocol explains it.

    One sender may forward for several scanners, so their models are kept apart.
    """
    if series.role is not SeriesRole.CBCT:
        return None
    earlier = select(Series.slices).filter_by(
        sender=series.sender, role=SeriesRole.CBCT, state=SeriesState.SEALED
    )
    earlier = earlier.where(
        Series.id < series.id, Series.header["model"].as_string() == series.header["model"]
    )
    counts = list(session.scalars(earlier.order_by(Series.id.desc()).limit(_HISTORY)))
    if len(counts) < 3 or counts.count(series.slices) > 1 or series.slices >= median(counts):
        return None
    return round(median(counts))
