import re
from pathlib import Path

TESTS = Path(__file__).parent


def test_each_hazard_names_tests_that_exist():
    lines = (TESTS.parent / "docs" / "hazards.md").read_text().splitlines()
    rows = [line for line in lines if line.startswith("| ") and not line.startswith("| Hazard |")]
    named = [re.findall(r"`([\w/]+\.py)::(\w+)`", row) for row in rows]
    assert named and all(named)
    assert not [
        (file, name)
        for row in named
        for file, name in row
        if f"\ndef {name}(" not in (TESTS / file).read_text()
    ]
