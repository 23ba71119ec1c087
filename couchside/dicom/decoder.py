"""Decode compressed pixels in a child process, which this module also is.

On damaged data the native decoders abort their process, and a stream can claim any size. A child
with limits on its memory and time turns all of that into a refusal.
"""

import errno
import os
import pickle
import re
import signal
import subprocess
import sys
from contextlib import suppress
from typing import Any

import numpy as np
from pydicom.encaps import encapsulate
from pydicom.pixels import get_decoder

from couchside.errors import InputError
from couchside.geometry import Array

_MEMORY_BYTES = 900 << 20
_SECONDS_A_FRAME = 20
_READY = b"ready"


class Decoder:
    """Starts its child at the first frame. Close it afterwards."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None

    def decode(self, syntax: str, options: dict[str, Any], frame: bytes) -> Array:
        """Return one frame's stored values. `options` are pydicom's description of the pixels."""
        child = self._child or self._start()
        assert child.stdin and child.stdout
        pixels = np.empty((options["rows"], options["columns"]), np.float32)
        with suppress(BrokenPipeError):
            pickle.dump((syntax, options, frame), child.stdin)
            child.stdin.flush()
            if len(answer := child.stdout.read(pixels.nbytes)) == pixels.nbytes:
                return np.frombuffer(answer, pixels.dtype).reshape(pixels.shape)
        raise InputError("a slice's compressed pixel data is damaged, or does not fit its size")

    def _start(self) -> "subprocess.Popen[bytes]":
        threads = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"), "1")
        child = self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | threads | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        if not child.stdout or child.stdout.read(len(_READY)) != _READY:  # no fault of the pixels
            raise OSError(errno.ECHILD, "the decoder of compressed pixels did not start")
        return child

    def close(self) -> None:
        if self._child:
            self._child.kill()
            self._child.communicate()


def _serve() -> None:
    import resource  # not on Windows, where uncompressed files still work

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    answers = os.fdopen(os.dup(1), "wb")
    # libjpeg fills in what is missing, and says so only on the standard error.
    complaints, sink = os.pipe()
    for end in (complaints, sink):
        os.set_blocking(end, False)
    os.dup2(sink, 1)
    os.dup2(sink, 2)
    answers.write(_READY)
    answers.flush()
    while True:
        syntax, options, frame = pickle.load(sys.stdin.buffer)
        signal.alarm(_SECONDS_A_FRAME)
        pixels, _ = get_decoder(syntax).as_array(encapsulate([frame]), raw=True, **options)
        signal.alarm(0)
        with suppress(BlockingIOError):
            if re.search(b"Corrupt JPEG|Premature end", os.read(complaints, 1 << 16)):
                return
        answers.write(pixels.reshape(options["rows"], options["columns"]).astype(np.float32).tobytes())
        answers.flush()


if __name__ == "__main__":
    _serve()
