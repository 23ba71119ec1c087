"""What the fault tests and the chaos run share: traps, a disk that can fill, and the fate of a scan."""

import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.helpers import dataset_of
from tests.integration.embedded import Embedded
from tests.integration.native import Native

PROFILES = {"embedded": Embedded, "department": Native}
FILING = r"os\.link .*/patient-"
"""An object has been acknowledged, and is not yet recorded."""
STORING = r"\.motion"
"""A result has been computed, and is not yet committed."""


class Traps:
    """See traps/sitecustomize.py."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "caught").mkdir(parents=True)
        path = [str(Path(__file__).with_name("traps")), *filter(None, [os.environ.get("PYTHONPATH")])]
        self.environment = {"TRAPS": str(folder), "PYTHONPATH": os.pathsep.join(path)}

    @contextmanager
    def set(self, name, pattern):
        """Yield a function that returns the pids that were caught."""
        trap, caught = self.folder / name, self.folder / "caught"
        for earlier in caught.glob(f"{trap.stem}-*"):
            earlier.unlink()
        trap.write_text(pattern)
        try:
            yield lambda: [int(path.name.split("-")[1]) for path in caught.glob(f"{trap.stem}-*")]
        finally:
            trap.unlink(missing_ok=True)


@contextmanager
def _small_disk(folder, megabytes):
    """Yield whether the folder is a disk of its own. Only root can mount one."""
    folder.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "tmpfs", folder]
    mounted = subprocess.run(command, capture_output=True).returncode == 0
    try:
        yield mounted
    finally:
        if mounted:
            subprocess.run(["umount", "--lazy", folder], check=True)


@contextmanager
def breakable(profile, folder, megabytes=300, **options):
    """Yield a stack with `traps`, and with its data on a `disk` that can fill, unless that is None.

    The embedded database and the supervisor's log are on that disk too.
    """
    with ExitStack() as parts:
        disk, traps = folder / "disk", Traps(folder / "traps")
        mounted = parts.enter_context(_small_disk(disk, megabytes))
        (folder / "serve.log").symlink_to(disk / "serve.log")
        stack = PROFILES[profile](folder, data=disk / "data", environment=traps.environment, **options)
        stack.traps, stack.disk = traps, disk if mounted else None
        yield parts.enter_context(stack)


@contextmanager
def full(disk):
    """Leave no byte free."""
    filler = disk / "filler"
    try:
        with filler.open("wb", buffering=0) as file:
            while free := shutil.disk_usage(disk).free:
                os.posix_fallocate(file.fileno(), filler.stat().st_size, max(free // 2, 4096))
    except OSError:  # another writer took the last of it
        pass
    try:
        yield
    finally:
        filler.unlink()


def results(stack, scan):
    """Return each copy that the planning system has of contours on this scan."""
    frame = dataset_of(scan[0]).FrameOfReferenceUID.encode()
    return [data for path in stack.received_files() if frame in (data := path.read_bytes())]


def is_whole(result, scan):
    """Whether the contours were made on every slice."""
    return all(dataset_of(data).SOPInstanceUID.encode() in result for data in scan)
