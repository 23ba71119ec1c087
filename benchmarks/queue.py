"""Time the queue over HTTP with many cases stored: `python -m benchmarks.queue`.

Of the made-up cases, 2% are open and 5% are quiet. Reports are stubs: the queue reads none.
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
from contextlib import suppress
from typing import Any

import httpx
import psutil
from sqlalchemy import insert

from couchside.settings import Settings
from db import users
from db.database import Database
from db.models import Alert, Case, Export, Patient, Result, Role, Series, now, search_key
from review.app import serve_web

TARGET_MS = 100
_FRACTIONS, _YEARS = 30, 5
_QUERIES = (
    *("", "limit=200", "list=quiet", "list=all", "list=all&offset=5000", "q=name12", "list=all&q=name1234"),
    *("list=all&q=name", "list=all&q=nobody", "list=all&machine=LINAC3&state=rejected"),
    *("list=all&state=passed", "list=all&since=2000-01-01&until=2999-01-01", "list=all&until=2000-01-01"),
)


def fill(database: Database, count: int) -> None:
    rows: dict[Any, list[dict[str, Any]]] = {
        table: [] for table in (Patient, Series, Case, Result, Export, Alert)
    }
    for n in range(1, count // _FRACTIONS + 2):
        name = f"Name{n}^Given"
        rows[Patient].append(
            {"dicom_id": f"{n:07}", "issuer": "", "name": name, "search": search_key(f"{name} {n:07}")}
        )
    for n in range(1, count + 1):
        at, patient, machine = (
            now((n / count - 1) * _YEARS * 365 * 86400),
            n // _FRACTIONS + 1,
            f"LINAC{n % 7}",
        )
        quiet, flagged, undelivered = n % 20 == 7, n % 100 == 0, n % 100 == 1
        state = "waiting_for_plan" if quiet else "needs_review" if flagged else "passed"
        scan = {"uid": f"2.25.{n}", "header": {"padding": "x" * 700}, "scanned": f"{at:%Y%m%d%H%M}"}
        rows[Series].append(
            scan | {"patient_id": patient, "sender": machine, "role": "cbct", "state": "sealed"}
        )
        case = {"series_id": n, "patient_id": patient, "machine": machine, "slices": 90, "state": state}
        case |= {"planless": quiet, "flagged": flagged, "lowest_bound": 0.8, "rtstruct_file": f"{n:090}"}
        case |= {"reasons": ["Parotid_L: its Dice may be as low as 0.70."] * 3 * flagged}
        rows[Case].append(case | dict.fromkeys(("created_at", "matched_at", "finished_at"), at))
        rows[Result].append({"case_id": n, "report": {}})
        if state == "passed":
            export = {
                "case_id": n,
                "destination": "tps",
                "address": "TPS@tps.example:104",
                "file": f"{n:090}",
            }
            rows[Export].append(export | {"state": "failed" if undelivered else "sent"})
        if flagged or undelivered:
            rows[Alert].append({"case_id": n, "times": 1})
    with database.write() as session:
        for table, values in rows.items():
            session.connection().execute(insert(table), values)


def median_ms(client: httpx.Client, path: str, repeats: int) -> float:
    def once() -> float:
        start = time.perf_counter()
        client.get(path).raise_for_status()
        return 1000 * (time.perf_counter() - start)

    return statistics.median(once() for _ in range(repeats))


def arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--cases", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=11)
    parser.add_argument("--database-url", help="An empty PostgreSQL database, in place of SQLite.")
    return parser.parse_args()


def main() -> None:
    from cli.demo import free_ports  # not in the server's process, whose memory is measured

    given = arguments(__doc__)
    with tempfile.TemporaryDirectory() as data:
        settings = Settings(data=data, http_port=free_ports(1)[0], database_url=given.database_url)
        database = Database(settings)
        database.migrate()
        if users.list_users(database):
            sys.exit("That database is in use: give an empty one.")
        users.add_user(database, "benchmark", Role.VIEWER, None, "benchmark")
        fill(database, given.cases)
        headers = {"Authorization": f"Bearer {users.make_token(database, 'benchmark', '', 1, 'benchmark')}"}
        server = multiprocessing.get_context("spawn").Process(target=serve_web, args=(settings,), daemon=True)
        server.start()
        with httpx.Client(base_url=settings.page_url, headers=headers, trust_env=False, timeout=60) as client:
            while server.is_alive():
                with suppress(httpx.ConnectError):
                    client.get("/api/cases")
                    break
                time.sleep(0.1)
            times = {
                path: median_ms(client, path, given.repeats) for path in (f"/api/cases?{q}" for q in _QUERIES)
            }
            others = {
                path: median_ms(client, path, given.repeats) for path in ("/api/problems", "/api/department")
            }
        megabytes = psutil.Process(server.pid).memory_info().rss / 1e6
        server.terminate()
        server.join()
    for path, ms in (times | others).items():
        print(f"{ms:7.1f} ms  {path}")
    print(f"{given.cases:,} cases; the web process takes {megabytes:.0f} MB")
    print(f"The queue's slowest median is {max(times.values()):.0f} ms, against a target of {TARGET_MS} ms")
    sys.exit(max(times.values()) > TARGET_MS)


if __name__ == "__main__":
    main()
