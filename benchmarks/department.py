"""Ten scanners send a full-size phantom CBCT at once to the services of docker-compose.yml, run natively.

Prints each patient's wait, each service's peak memory, and the disk that a plan and a fraction take.
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from couchside.simulation.course import Course
from couchside.simulation.phantom import make_phantom
from tests.integration.native import Native
from tests.integration.small import TEMPLATE_ID, new_id, renamed
from tests.integration.stack import SCANNERS, children_of
from tests.integration.steps import peak_megabytes


def _stored_megabytes(stack: Native) -> float:
    return sum(path.stat().st_size for path in stack.data.rglob("*") if path.is_file()) / 1e6


def _wait_of(stack: Native, patient_id: str, scanner: str, scan: list[bytes]) -> float:
    """Return the seconds from the last slice to the delivery."""
    stack.store(scan, scanner)
    sent = time.time()
    stack.wait(lambda: any(row["delivery"] == "sent" for row in stack.cases(patient_id)), pause=2)
    (result,) = (path for path in stack.received_files() if patient_id.encode() in path.read_bytes())
    return int(result.stem) / 1e9 - sent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=1)
    workers = parser.parse_args().workers
    course = Course(make_phantom(0), TEMPLATE_ID)
    scan, ids = course.fraction(4, artefacts=0.7).files, [new_id() for _ in SCANNERS[1:]]
    with tempfile.TemporaryDirectory() as folder, Native(Path(folder), workers) as stack:
        for patient_id in ids:
            stack.store(renamed(course.plan_files, patient_id))
        stack.wait(lambda: len(list(stack.data.rglob("*.plan*"))) == len(ids), pause=1)
        plans, scans = _stored_megabytes(stack), [renamed(scan, patient_id) for patient_id in ids]
        with ThreadPoolExecutor(len(ids)) as pool:
            waits = list(pool.map(_wait_of, [stack] * len(ids), ids, SCANNERS[1:], scans))
        for row in stack.cases():
            path = f"/api/cases/{row['id']}"
            stack.wait(lambda path=path: stack.get(path)["view"] == "ready", pause=1)
            for part in stack.get(path)["view_parts"]:
                stack.http.get(f"{path}/view/{part}").raise_for_status()

        print(f"Waits: {min(waits):.1f} s first, {median(waits):.1f} s median, {max(waits):.1f} s last")
        fractions = _stored_megabytes(stack) - plans
        for name, files, total in (("plan", course.plan_files, plans), ("fraction", scan, fractions)):
            sent = sum(map(len, files)) / 1e6
            print(f"A {name} of {len(files)} files and {sent:.0f} MB takes {total / len(ids):.0f} MB")
        for name in stack.services:
            first = stack.process(name)
            print(f"{name} peaks at {sum(map(peak_megabytes, [first, *children_of(first)])):.0f} MB")


if __name__ == "__main__":
    main()
