"""Steps that several of the suite's tests take."""

import re
import time
from pathlib import Path

from tests.integration.small import SmallPatient


def catch_running(stack):
    """Send a new patient, and return it and its case with the workers' children paused in mid-job."""
    while True:  # under load, a case can slip through between two looks
        patient = SmallPatient()
        stack.store(patient.scan())
        stack.case(patient.id, state="waiting_for_plan")  # or the job would start before there is a case
        stack.store(patient.plan)

        def look(patient=patient):
            for name in stack.workers:
                stack.pause(name, child=True)
            (row,) = stack.cases(patient.id)
            if row["state"] != "running":
                for name in stack.workers:
                    stack.resume(name)
                time.sleep(0.05)
            return row if row["state"] in ("running", "passed") else None

        if (row := stack.wait(look, pause=0))["state"] == "running":
            return patient, row


def workers_that_logged(stack, row, state):
    return [name for name in stack.workers if f"case={row['id']}: {state}\n" in stack.logs(name)]


def peak_megabytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+) kB", status)[1]) * 1024 / 1e6
