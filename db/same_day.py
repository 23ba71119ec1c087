"""A patient who is scanned again has usually been moved, so the day's earlier contours are stale."""

from collections.abc import Iterable, Sequence
from datetime import UTC

from sqlalchemy import select
from sqlalchemy.orm import Session

from db.models import Case, Series, SeriesRole


def day_of(series: Series) -> str:
    """Return YYYYMMDD. An undated scan counts on the day that it arrived."""
    return series.scanned[:8] or f"{series.quiet_at.replace(tzinfo=UTC).astimezone():%Y%m%d}"


def _follows(later: Series, earlier: Series) -> bool:
    if day_of(later) != day_of(earlier):
        return False
    if len(later.scanned) == len(earlier.scanned):
        return (later.scanned, later.id) > (earlier.scanned, earlier.id)
    return later.id > earlier.id


def _last_after(series: Series, others: Iterable[Series]) -> Series | None:
    if not series.patient.dicom_id:
        return None
    return max(
        (each for each in others if _follows(each, series)), key=lambda s: (s.scanned, s.id), default=None
    )


def later_scan(session: Session, series: Series) -> Series | None:
    """Return the day's last CBCT if that is another, even if it is still arriving."""
    others = select(Series).filter_by(patient_id=series.patient_id)
    return _last_after(
        series,
        (
            each
            for each in session.scalars(others)
            # Intake may not have seen its first slice yet.
            if each.role is SeriesRole.CBCT
            or (each.role is SeriesRole.UNKNOWN and each.sender == series.sender)
        ),
    )


def mark_stale(cases: Sequence[Case]) -> None:
    """Bring the marks on one patient's current cases up to date."""
    by_series = {case.series: case for case in cases}
    for case in cases:
        last = _last_after(case.series, by_series)
        case.stale_by = by_series[last].id if last else None
