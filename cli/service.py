"""One service as a child of the supervisor: `python -m cli.service NAME`."""

import logging
import os
import signal
import sys
import threading

from couchside.errors import CouchsideError
from couchside.logs import configure_logging
from couchside.settings import Settings, load_settings
from db.heartbeats import Service


def _end_with_supervisor() -> None:
    """Our input is a pipe that only the supervisor holds, so it closes however that ends."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def run(service: Service, settings: Settings) -> None:
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())  # uvicorn and Celery set their own
    if service is Service.LISTENER:
        from dicom_listener.server import listen

        listen(settings, stop)
    elif service is Service.RECONCILER:
        from workers.reconciler import run_reconciler

        run_reconciler(settings, stop)
    elif service is Service.WEB:
        from review.app import serve_web

        serve_web(settings)
    else:
        from workers.app import work

        work(settings, service)


if __name__ == "__main__":
    configure_logging()
    threading.Thread(target=_end_with_supervisor, daemon=True).start()
    try:
        run(Service(sys.argv[1]), load_settings())
    except CouchsideError as error:
        logging.getLogger("cli").error("%s", error)
        sys.exit(1)
