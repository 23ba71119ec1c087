"""Decide when a CT series is whole. DICOM has no signal for that."""

from collections.abc import Sequence
from datetime import timedelta
from statistics import median

from sqlalchemy import select
from sqlalchemy.orm import Session

from couchside.dicom.inputs import require_listed_slices
from couchside.dicom.objects import Header
from couchside.dicom.series import missing_listed_slices, stack
from couchside.errors import IncompleteSeriesError, InputError
from couchside.settings import Settings
from db.arrivals import refused_slices
from db.models import Instance, Series, SeriesRole, SeriesState, now

_SHORT_WAIT = 5  # times the settle time
_HISTORY = 20


def slice_headers(session: Session, series: Series) -> list[Header]:
    return list(
        map(Header.from_json, session.scalars(select(Instance.header).filter_by(series_id=series.id)))
    )


def judge(session: Session, series: Series, lists: Sequence[Header], settings: Settings) -> None:
    """Move a series on as far as the evidence allows. `lists` are the structure sets that name it."""
    quiet = series.quiet_at <= now()
    receiving = series.state is SeriesState.RECEIVING
    if not ((quiet or lists) if receiving else series.lists_checked != len(lists)):
        return
    headers = slice_headers(session, series)
    proven = any(missing_listed_slices(headers, each) == 0 for each in lists)
    if receiving and not quiet and not proven:
        return
    state, reason = SeriesState.SEALED, None
    try:
        stack(headers)
        # A planning CT that lacks only its ends is used, and its results are flagged.
        if series.role is SeriesRole.CBCT:
            require_listed_slices(headers, lists)
        if refused := refused_slices(session, series) - {header.sop_uid for header in headers}:
            raise IncompleteSeriesError(f"{len(refused)} of its slices could not be read")
        if not proven and not series.released:
            raise IncompleteSeriesError(
                "the transfer broke off, so slices may be missing; send the series again"
            )
    except IncompleteSeriesError as error:
        if receiving and not quiet:
            return
        state, reason = SeriesState.INCOMPLETE, str(error)
    except InputError as error:
        state, reason = SeriesState.UNUSABLE, str(error)
    if state is SeriesState.SEALED and not proven and (usual := _usual_if_short(session, series)):
        if now() < series.quiet_at + timedelta(seconds=_SHORT_WAIT * settings.settle_seconds) and receiving:
            return
        reason = f"The CBCT has {series.slices} slices, and this scanner usually sends {usual}."
    series.state, series.reason, series.lists_checked = state, reason, len(lists)


def _usual_if_short(session: Session, series: Series) -> int | None:
    """Return the sender's usual number of slices, if this CBCT has fewer and no protocol explains it."""
    if series.role is not SeriesRole.CBCT:
        return None
    earlier = select(Series.slices).filter_by(
        sender=series.sender, role=SeriesRole.CBCT, state=SeriesState.SEALED
    )
    counts = list(
        session.scalars(earlier.where(Series.id < series.id).order_by(Series.id.desc()).limit(_HISTORY))
    )
    if len(counts) < 3 or counts.count(series.slices) > 1 or series.slices >= median(counts):
        return None
    return round(median(counts))
