"""A planning system for tests: `python planning_system.py FOLDER HOST PORT`.

It keeps what it accepts in FOLDER/received, and answers as FOLDER/answer.json says at that moment.
"""

import json
import sys
import time
from contextlib import suppress
from pathlib import Path

from pynetdicom import AE, AllStoragePresentationContexts, evt
from pynetdicom.sop_class import Verification
from pynetdicom.status import STATUS_FAILURE, code_to_category


def serve(folder, host, port):
    def answer():
        with suppress(FileNotFoundError):
            return json.loads((folder / "answer.json").read_text())
        return {"status": 0, "delay": 0}

    def store(event):
        began, status = time.monotonic(), answer()["status"]
        if code_to_category(status) != STATUS_FAILURE:
            part = folder / "received" / f"{time.time_ns()}.part"
            part.write_bytes(event.encoded_dataset())
            part.rename(part.with_suffix(".dcm"))
        while time.monotonic() - began < answer()["delay"]:
            time.sleep(0.05)
        return status

    (folder / "received").mkdir(exist_ok=True)
    entity = AE("TPS")
    entity.supported_contexts = AllStoragePresentationContexts
    entity.add_supported_context(Verification)
    entity.start_server((host, port), evt_handlers=[(evt.EVT_C_STORE, store)])


if __name__ == "__main__":
    serve(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
