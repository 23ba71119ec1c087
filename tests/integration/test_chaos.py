"""The chaos run in short. `python -m benchmarks.chaos` is the long one."""

from benchmarks import chaos
from tests.integration.faults import breakable
from tests.integration.small import SmallPatient


def test_under_random_faults_each_case_ends_delivered_or_shown(tmp_path):
    with breakable("department", tmp_path, lease_seconds=6, idle_seconds=5) as stack:
        figures = chaos.run(stack, cases=16, seed=0)
        assert not figures["violations"] and figures["faults"] and figures["cases"]["delivered"], figures
        # The checks can fail.
        unsent = SmallPatient().scan()
        assert chaos.lost(stack, unsent) == len(unsent)
        assert chaos.fates(stack, [unsent]) == {"stuck unseen": 1}
