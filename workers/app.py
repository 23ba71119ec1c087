"""The Celery app. Only its transport differs between one machine and a department."""

import os
import socket
import warnings
from importlib import import_module
from typing import Any

from celery import Celery
from celery.exceptions import SecurityWarning
from celery.loaders.app import AppLoader

from couchside.settings import Settings
from db.heartbeats import Service

TASK = "couchside.run_job"
_START_SECONDS = 600
_KEEPALIVE = {"TCP_KEEPIDLE": 4, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 10_000}
_REDIS = {
    "global_keyprefix": "couchside:",
    # No message needs restoring. And a worker whose acknowledgement fails, because Redis restarted during
    # its job, would never take another.
    "ack_emulation": False,
    "socket_timeout": 10,
    "socket_connect_timeout": 5,
    "socket_keepalive": True,
    "socket_keepalive_options": {getattr(socket, k): v for k, v in _KEEPALIVE.items() if hasattr(socket, k)},
}
_POOLS = {
    Service.COMPUTE: ["--pool=prefork", "--concurrency=1", "--prefetch-multiplier=1"],
    # Threads, so that a slow destination holds up no other. They acknowledge up to a second late.
    Service.EXPORT: ["--pool=threads", "--concurrency=8", "--prefetch-multiplier=8"],
}


class _Loader(AppLoader):
    """Celery's own looks in the working folder first, where a `db` or a `dl` would pass for ours."""

    def import_from_cwd(self, module: str, imp: Any = None, package: str | None = None) -> Any:
        return import_module(module, package)


def make_app(settings: Settings) -> Celery:
    app = Celery("couchside", include=["workers.tasks"], loader=_Loader)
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
        app.conf.update(broker_url=settings.broker_url, broker_transport_options=_REDIS)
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
