"""Stop or break a process as it renames or links a file. Python loads this if it is on PYTHONPATH.

A trap is a file in the folder $TRAPS. Its suffix is what happens, and its text a pattern for the new
path. A process that it catches leaves a file, named after the trap and its pid, in `caught`.
"""

import os
import re
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path


def _spring(trap):
    (trap.parent / "caught" / f"{trap.stem}-{os.getpid()}").touch()
    if trap.suffix == ".crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if trap.suffix == ".memory":
        trap.unlink()
        bytearray(1 << 60)
    if trap.suffix == ".hang":  # only this once, and for good
        trap.unlink()
        time.sleep(1e6)
    while trap.exists():
        time.sleep(0.02)


def _watch(event, arguments):
    if event in ("os.rename", "os.link"):
        for trap in Path(os.environ["TRAPS"]).glob("*.*"):
            with suppress(FileNotFoundError):
                if (pattern := trap.read_text()) and re.search(pattern, f"{event} {arguments[1]}"):
                    _spring(trap)


sys.addaudithook(_watch)
