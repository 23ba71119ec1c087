"""Send small cases to the real services while random things break, and check what became of each."""

import argparse
import json
import random
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from sqlalchemy import select

from db.database import OUTAGES
from db.models import Case, Instance, Job, JobKind, JobState, Series
from tests.helpers import dataset_of
from tests.integration.faults import PROFILES, breakable, full, is_whole, results
from tests.integration.small import SmallPatient
from tests.integration.stack import children_of

SCANS_OF_A_PATIENT, SCANNERS = 5, 4
WAITING = select(Job.id).filter_by(kind=JobKind.ADAPT, state=JobState.DUE)
RESUME_SECONDS, SMALL_MEGABYTES = 30, 300
Files = list[bytes]


class Faults:
    """Each fault is over, and every service is back, before the next."""

    def __init__(self, stack: Any, rng: random.Random) -> None:
        self.stack, self.rng = stack, rng
        self.done: Counter[str] = Counter()
        self.resumes: list[float] = []
        self.left: list[str] = []
        self.kinds: dict[str, Callable[[], None]] = {
            "worker killed": partial(self.kill_worker, child=False),
            "worker's child killed": partial(self.kill_worker, child=True),
            **{f"{n} killed": partial(stack.kill, n) for n in ("listener", "reconciler", "export", "review")},
            "all killed": partial(stack.kill, *(stack.services if stack.servers else ["serve"])),
            "broker flushed": stack.flush_broker,
            "destination down": lambda: self.lasting(self.stopped("planning")),
            "destination refusing": lambda: self.lasting(self.answering(status=0xA700)),
            "destination slow": lambda: self.lasting(self.answering(delay=60)),
            "destination warning": lambda: self.lasting(self.answering(status=0xB000)),
        }
        if stack.disk:
            self.kinds["disk full"] = lambda: self.lasting(full(stack.disk))
        if stack.servers:
            self.kinds |= {
                "Redis killed": partial(stack.kill, "redis"),
                "Redis down": lambda: self.lasting(self.stopped("redis")),
                "PostgreSQL down": lambda: self.lasting(self.stopped("postgres")),
                "PostgreSQL crashed": partial(stack.signal, "postgres", signal.SIGQUIT, alone=True),
            }

    def strike(self) -> None:
        """Each kind comes once, in a random order, before any comes again."""
        self.left = self.left or self.rng.sample(list(self.kinds), len(self.kinds))
        time.sleep(self.rng.uniform(0, 3))
        self.kinds[kind := self.left.pop()]()
        self.done[kind] += 1
        self.stack.wait_ready()

    def lasting(self, fault: Any) -> None:
        with fault:
            time.sleep(self.rng.uniform(1, 6))

    @contextmanager
    def stopped(self, name: str) -> Iterator[None]:
        self.stack.stop(name)
        yield
        self.stack.start(name)

    @contextmanager
    def answering(self, **answer: int) -> Iterator[None]:
        self.stack.answer(**answer)
        yield
        self.stack.answer()

    def kill_worker(self, child: bool) -> None:
        """Aim at a running case, and time how long it is until that runs again."""
        name, deadline = self.rng.choice(self.stack.workers), time.monotonic() + 5
        running = select(Job.id, Job.attempt).filter_by(kind=JobKind.ADAPT, state=JobState.RUNNING)
        while not rows(self.stack, running) and time.monotonic() < deadline:
            time.sleep(0.02)
        began = time.monotonic()
        self.stack.kill(name, child=child)
        for job_id, attempt in rows(self.stack, running):
            job = select(Job.attempt).filter_by(id=job_id)
            self.stack.wait(
                partial(rows, self.stack, job.where((Job.attempt > attempt) | (Job.state == JobState.DONE)))
            )
            if rows(self.stack, job)[0].attempt > attempt:
                self.resumes.append(round(time.monotonic() - began, 1))


def rows(stack: Any, query: Any) -> Any:
    """Wait out a restart of the database."""

    def read() -> Any:
        with suppress(*OUTAGES), stack.database.read() as session:
            return [session.execute(query).all()]

    return stack.wait(read)[0]


def send(stack: Any, files: Files, scanner: str) -> None:
    """Send again only what was not acknowledged, so that a resend hides no loss."""
    while files:
        statuses = stack.send(files, scanner)
        files = [data for data, status in zip(files, statuses, strict=False) if status] + files[
            len(statuses) :
        ]
        time.sleep(0.5 * bool(files))


def megabytes(stack: Any) -> dict[str, float]:
    found = {}
    for name in stack.services:
        with suppress(psutil.Error):
            main = stack.process(name)
            found[name] = sum(each.memory_info().rss for each in [main, *children_of(main)]) / 1e6
    return found


def lost(stack: Any, sent: Files) -> int:
    """Count the objects that are not stored as they were sent."""
    query = select(Instance.series_uid, Instance.header["sop_uid"].as_string(), Instance.file)
    stored = {(series, instance): file for series, instance, file in rows(stack, query)}
    return sum(
        (file := stored.get((dataset.SeriesInstanceUID, dataset.SOPInstanceUID))) is None
        or dataset_of(stack.database.files.get(file)) != dataset
        for dataset in map(dataset_of, sent)
    )


def fates(stack: Any, scans: list[Files]) -> Counter[str]:
    """Wait until nothing is left to do, and count how the scans ended."""
    unfinished = select(Job.id).where(Job.state != JobState.DONE)
    arriving = select(Series.id).filter_by(state="receiving")
    with suppress(AssertionError):  # then they are counted as stuck
        stack.wait(
            lambda: not any(stack.data.glob("incoming/*/*")) and not rows(stack, arriving.union(unfinished)),
            600,
        )
    listed = {row["id"]: row for row in stack.cases()}
    cases = dict(rows(stack, select(Series.uid, Case.id).join(Case).order_by(Case.id)))
    counts: Counter[str] = Counter()
    for scan in scans:
        row, got = listed.get(cases.get(dataset_of(scan[0]).SeriesInstanceUID), {}), set(results(stack, scan))
        if len(got) > 1 or not all(is_whole(result, scan) for result in got):
            counts["two results, or a partial one"] += 1
        elif got and row["delivery"] == "sent":
            counts["delivered"] += 1
        elif row.get("urgency") in ("now", "soon") and row["reasons"]:
            counts[f"shown: {row['reasons'][0]}"] += 1
        else:
            counts["stuck unseen"] += 1
    return counts


def _course_of(sizes: list[float]) -> dict[str, int]:
    _, second, _, last = np.array_split(np.repeat(sizes, 4), 4)
    return {
        "second quarter": round(np.median(second)),
        "last quarter": round(np.median(last)),
        "peak": round(max(sizes)),
    }


def run(stack: Any, cases: int, seed: int, faults: bool = True) -> dict[str, Any]:
    """Send in rounds, with a scan from each scanner and one fault. `violations` lists each broken promise."""
    patients = [SmallPatient() for _ in range(0, cases, SCANS_OF_A_PATIENT)]
    scans = [patients[number // SCANS_OF_A_PATIENT].scan() for number in range(cases)]
    memory: defaultdict[str, list[float]] = defaultdict(list)
    breaking, began = Faults(stack, random.Random(seed)), time.monotonic()

    def treat(number: int) -> None:
        if number % SCANS_OF_A_PATIENT == 0:
            send(stack, patients[number // SCANS_OF_A_PATIENT].plan, "SCANNER")
        send(stack, scans[number], f"LINAC{number % SCANNERS + 1}")

    with ThreadPoolExecutor(SCANNERS) as scanners:
        for first in range(0, cases, SCANNERS):
            sending = scanners.map(treat, range(first, min(first + SCANNERS, cases)))
            if faults:
                breaking.strike()
            list(sending)
            stack.wait(lambda: len(rows(stack, WAITING)) <= SCANNERS)
            for name, size in megabytes(stack).items():
                memory[name].append(size)
    ends = fates(stack, scans)
    missing = lost(stack, [data for files in [*(p.plan for p in patients), *scans] for data in files])
    sizes = {name: _course_of(each) for name, each in memory.items()}
    broken = {
        f"{missing} acknowledged objects were lost": missing,
        **{
            f"{ends[end]} cases: {end}": ends[end]
            for end in ("two results, or a partial one", "stuck unseen")
        },
        **{
            f"{n} took over {SMALL_MEGABYTES} MB": sizes[n]["peak"] > SMALL_MEGABYTES
            for n in ("listener", "review")
        },
        **{
            f"{n} grew": not faults and s["last quarter"] > 1.05 * s["second quarter"] + 5
            for n, s in sizes.items()
        },
    }
    return {
        "cases": dict(ends),
        "faults": dict(breaking.done),
        "seconds to resume after a worker's kill": sorted(breaking.resumes),
        "megabytes": sizes,
        "seconds": round(time.monotonic() - began),
        "violations": [text for text, happened in broken.items() if happened],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="fixes the order and the lengths of the faults")
    parser.add_argument("--profile", choices=PROFILES, default="department")
    parser.add_argument("--workers", type=int, default=1, help="compute workers, in a department")
    parser.add_argument("--no-faults", action="store_true", help="to see that memory stays flat")
    parser.add_argument("--keep", type=Path, help="a new folder for the logs")
    given = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the services are stopped too
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (given.keep or Path(scratch, "run")).resolve()).mkdir()
        with breakable(given.profile, folder, 300 + 5 * given.cases, workers=given.workers) as stack:
            figures = run(stack, given.cases, given.seed, not given.no_faults)
            (folder / "all.log").write_text(stack.logs())
    if max(figures["seconds to resume after a worker's kill"], default=0) > RESUME_SECONDS:
        figures["violations"].append(f"a case took over {RESUME_SECONDS} s to resume")
    print(json.dumps(figures, indent=1))
    sys.exit(bool(figures["violations"]))


if __name__ == "__main__":
    main()
