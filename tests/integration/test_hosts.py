"""Two compute workers on hosts of their own, which share only Redis, PostgreSQL and the data folder."""

from pathlib import Path

import pytest

from tests.integration.hosts import hosts
from tests.integration.native import Native
from tests.integration.small import SmallPatient
from tests.integration.steps import catch_running, workers_that_logged


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with hosts(2) as (address, made):
        by_worker = dict(zip(("compute", "compute-2"), made, strict=True))
        wrappers = {name: host.wrapper for name, host in by_worker.items()}
        options = {"workers": 2, "address": address, "wrappers": wrappers, "lease_seconds": 10}
        with Native(tmp_path_factory.mktemp("hosts"), **options) as stack:
            yield stack, by_worker


def treat(stack, count):
    """Send this many new patients together, and return who computed each."""
    patients = [SmallPatient() for _ in range(count)]
    stack.store([data for patient in patients for data in patient.plan + patient.scan()])
    rows = [stack.case(patient.id, state="passed", delivery="sent") for patient in patients]
    assert [len(stack.received(patient.id)) for patient in patients] == [1] * count
    return [name for row in rows for name in workers_that_logged(stack, row, "passed")]


def test_two_hosts_split_the_work(cluster):
    stack, _ = cluster
    spaces = {Path(f"/proc/{stack.process(name).pid}/ns/net").readlink() for name in stack.services}
    assert len(spaces) == 3
    worked = set()

    def both_have_worked():
        names = treat(stack, 4)
        assert len(names) == 4
        worked.update(names)
        return worked == set(stack.workers)

    stack.wait(both_have_worked)


def test_a_host_that_is_cut_off_in_mid_job_loses_it_and_comes_back(cluster):
    stack, by_worker = cluster
    patient, row = catch_running(stack)
    lost = stack.wait(lambda: workers_that_logged(stack, row, "running"))[0]
    (other,) = set(stack.workers) - {lost}
    before = stack.process(lost)
    by_worker[lost].plug("down")
    try:
        for name in stack.workers:
            stack.resume(name)
        assert treat(stack, 1) == [other]
        stack.case(patient.id, state="passed", delivery="sent")
    finally:
        by_worker[lost].plug("up")

    stack.stop(other)
    try:
        assert treat(stack, 1) == [lost] and stack.process(lost) == before
    finally:
        stack.start(other)
    (result,) = stack.received(patient.id)
    stored = stack.http.get(f"/api/cases/{row['id']}/rtstruct").raise_for_status()
    assert result.SOPInstanceUID.encode() in stored.content
    assert [event["event"] for event in stack.get(f"/api/cases/{row['id']}")["events"]].count(
        "case_passed"
    ) == 1
