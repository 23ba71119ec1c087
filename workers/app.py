"""The Celery app. Only its transport differs between one machine and a department."""

import os
import socket
import warnings

from celery import Celery
from celery.exceptions import SecurityWarning

from couchside.settings import Settings
from db.heartbeats import Service

TASK = "couchside.run_job"
_START_SECONDS = 600
_POOLS = {
    Service.COMPUTE: ["--pool=prefork", "--concurrency=1", "--prefetch-multiplier=1"],
    # Threads, so that a slow destination holds up no other. They acknowledge up to a second late.
    Service.EXPORT: ["--pool=threads", "--concurrency=8", "--prefetch-multiplier=8"],
}


def make_app(settings: Settings) -> Celery:
    app = Celery("couchside", include=["workers.tasks"])
    app.conf.update(
        task_ignore_result=True,
        task_acks_late=True,
        task_publish_retry=False,  # the reconciler comes round again
        task_time_limit=settings.job_seconds + 5,  # for a child that is too stuck to end itself
        worker_pool_start_method="spawn",  # CUDA does not survive a fork
        worker_proc_alive_timeout=_START_SECONDS,  # the child loads the models first
        worker_enable_remote_control=False,
        worker_hijack_root_logger=False,
        broker_connection_max_retries=None,
    )
    if settings.broker_url:
        timeouts = {"socket_timeout": 10, "socket_connect_timeout": 5, "socket_keepalive": True}
        app.conf.update(
            broker_url=settings.broker_url,
            broker_transport_options=timeouts | {"global_keyprefix": "couchside:"},
        )
    else:
        app.conf.update(
            broker_url="folder://localhost",
            broker_transport="workers.folder_broker:Transport",
            broker_transport_options={"folder": str(settings.data / "queue")},
        )
    return app


def work(settings: Settings, service: Service) -> None:
    """Serve one queue until a signal ends the worker."""
    name = f"{service}-{os.getpid()}@{socket.gethostname()}"
    options = [*_POOLS[service], "--without-gossip", "--without-mingle", "--without-heartbeat"]
    # The warning is about pickled messages, and we accept only JSON.
    warnings.simplefilter("ignore", SecurityWarning)
    make_app(settings).start(["--quiet", "worker", f"--queues={service}", f"--hostname={name}", *options])
