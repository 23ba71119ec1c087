"""What a service's log shows, in a process of its own, since logging is set up for a whole process."""

import json
import subprocess
import sys

import pytest

SCRIPT = """
import logging, sys, threading, warnings
from couchside.errors import InputError
from couchside.logs import configure_logging

configure_logging()
configure_logging(sys.argv[1])
log, name = logging.getLogger("db.test"), sys.argv[2]

def look_up():
    return {}[name]

log.info("queued", extra={"case": 12, "patient": name})
try:
    try:
        look_up()
    except KeyError as error:
        raise InputError("the plan cannot be read") from error
except InputError:
    log.exception("job 3 failed", extra={"case": 12})
try:
    open(f"/nowhere/{name}")
except OSError:
    log.exception("no file")
try:
    int(name)
except ValueError as error:
    logging.getLogger("celery.app.trace").exception("Task raised %r", error, extra={"data": str(error)})
logging.getLogger("pydicom").warning("bad value %s", name)
warnings.warn("something is deprecated")
thread = threading.Thread(target=look_up)
thread.start()
thread.join()
look_up()
"""


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_a_log_names_the_case_and_the_failing_line_but_no_patient(log_format):
    ended = subprocess.run(
        [sys.executable, "-c", SCRIPT, log_format, "Secret^Sam"], capture_output=True, text=True
    )
    assert ended.returncode == 1 and "Secret" not in ended.stderr + ended.stdout
    for words in ("InputError: the plan cannot be read", "No such file or directory", "is deprecated"):
        assert words in ended.stderr
    assert ended.stderr.count("in look_up") == ended.stderr.count("KeyError") == 3
    if log_format == "text":
        assert ended.stderr.splitlines()[0].endswith("INFO db.test case=12: queued")
    else:
        first, *rest = map(json.loads, ended.stderr.splitlines())
        assert first.pop("time").endswith("+00:00")
        assert first == {"level": "INFO", "logger": "db.test", "message": "queued", "case": 12}
        assert [each.get("case") for each in rest] == [12, *[None] * 5]
