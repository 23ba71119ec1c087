"""Time the metrics, a deletion and a backup: `python -m benchmarks.operations`.

The made-up cases are those of the queue's benchmark, each with five audit events. The last 300 are
of the last day, and have their slices' rows. The backup is of scans with random bytes for files.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from sqlalchemy import JSON, insert, literal, select, text, update

from benchmarks.queue import TARGET_MS, fill
from couchside.settings import Settings
from db import deletion, retention, users
from db.backup import back_up
from db.database import Database
from db.files import patient_folder
from db.models import AuditEvent, Case, Instance, Patient, Result, Role, now
from db.restore import check_backup, restore
from review.metrics import exposition

_TODAY, _SLICES, _SLICE_BYTES = 300, 90, 1 << 19
_EVENTS = ("case_queued", "case_running", "case_passed", "export_sending", "export_sent")


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def slice_row(patient: int, series: int | None, content: str, file: str) -> dict[str, object]:
    row = {"patient_id": patient, "series_id": series, "series_uid": f"2.25.{series}", "kind": "ct"}
    return row | {"content": content, "coding": "", "header": {"padding": "x" * 700}, "file": file}


def add_history(database: Database, count: int) -> None:
    today = range(count - _TODAY + 1, count + 1)
    with database.write(slow=True) as session:
        run = session.connection().execute
        for event in _EVENTS:
            each = select(Case.id, Case.created_at, literal(event), literal({}, JSON))
            run(insert(AuditEvent).from_select(["case_id", "at", "event", "detail"], each))
        run(
            insert(Instance),
            [slice_row(n // 30 + 1, n, f"{n}-{k}", "none") for n in today for k in range(_SLICES)],
        )
        report = {"seconds": dict.fromkeys("abcde", 0.5), "structures": dict.fromkeys(range(60), "x" * 400)}
        run(update(Result).where(Result.case_id >= today[0]).values(report=report))
        run(update(Case).where(Case.id >= today[0]).values(created_at=now(-3600)))
        if not database.sqlite:  # as its autovacuum would have
            run(text("ANALYZE"))


def time_many_cases(folder: Path, count: int, url: str | None) -> float:
    database = Database(settings := Settings(data=folder, database_url=url))
    database.migrate()
    if users.list_users(database):
        sys.exit("That database is in use: give an empty one.")
    users.add_user(database, "benchmark", Role.VIEWER, None, "benchmark")
    fill(database, count)
    add_history(database, count)
    scrape = 1000 * statistics.median(seconds(lambda: exposition(database, settings)) for _ in range(11))
    print(f"{scrape:7.0f} ms  the metrics of {count:,} cases, against a target of {TARGET_MS} ms")
    for title, work in {
        "finding expired patients": lambda: retention.expired_patients(database, 365),
        "deleting a patient's rows": lambda: deletion.delete_patient(database, "0000002", "benchmark"),
        "clearing the database's free space": lambda: deletion.finish_deletions(database),
    }.items():
        print(f"{1000 * seconds(work):7.0f} ms  {title}")
    if database.sqlite:
        print(f"The database takes {(folder / 'couchside.db').stat().st_size / 1e6:.0f} MB")
    return scrape


def time_backup(folder: Path, scans: int) -> None:
    database, new = (Database(Settings(data=folder / name)) for name in ("live", "new"))
    database.migrate()
    own, copy = patient_folder("1", ""), folder / "backup"
    files = [database.files.put(own, os.urandom(_SLICE_BYTES)) for _ in range(scans * _SLICES)]
    with database.write() as session:
        session.execute(insert(Patient).values(dicom_id="1", issuer="", name="", search=""))
        session.execute(insert(Instance), [slice_row(1, None, file, file) for file in files])
    for title, work in {
        f"the first backup of {len(files) * _SLICE_BYTES / 1e6:.0f} MB": lambda: back_up(
            database, copy, "me"
        ),
        "the next": lambda: back_up(database, copy, "me"),
        "checking it": lambda: check_backup(copy),
        "restoring it": lambda: restore(new, copy, "me", lambda: None, False),
    }.items():
        print(f"{1000 * seconds(work):7.0f} ms  {title}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=100_000)
    parser.add_argument("--scans", type=int, default=20, help="How many the backup has.")
    parser.add_argument("--database-url", help="An empty PostgreSQL database, in place of SQLite.")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scrape = time_many_cases(Path(folder, "many"), given.cases, given.database_url)
        time_backup(Path(folder), given.scans)
    sys.exit(scrape > TARGET_MS)


if __name__ == "__main__":
    main()
