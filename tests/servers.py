"""Real servers on loopback, each private to the test run."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from pydicom import uid
from pynetdicom import AE, evt

from cli.demo import free_ports
from tests.helpers import program, wait_for

OUR_CLASSES = (
    uid.RTStructureSetStorage,
    uid.SpatialRegistrationStorage,
    uid.DeformableSpatialRegistrationStorage,
)


def free_port():
    return free_ports(1)[0]


def listens(port, host="127.0.0.1"):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


@contextmanager
def running(command, port):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(lambda: listens(port), 30)
            yield process
        finally:
            process.terminate()


@contextmanager
def redis(port=None):
    port = port or free_port()
    with running([program("redis-server"), "--bind", "127.0.0.1", "--port", str(port), "--save", ""], port):
        yield f"redis://127.0.0.1:{port}/0"


@contextmanager
def storescp(folder, port):
    folder.mkdir(exist_ok=True)
    with running([program("storescp"), "--output-directory", folder, str(port)], port):
        yield


def postgres_program(name):
    return program(name, os.pathsep.join(map(str, Path("/usr/lib/postgresql").glob("*/bin"))))


@contextmanager
def postgres():
    control, port = postgres_program("pg_ctl"), free_port()
    user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def pg_ctl(*arguments):
            subprocess.run([control, "-D", "data", "-s", *arguments], cwd=folder, user=user, check=True)

        pg_ctl("initdb", "-o", "-A trust -U test -E UTF8 --no-sync")
        pg_ctl("start", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k {folder} -F")
        try:
            yield f"postgresql+psycopg://test@127.0.0.1:{port}"
        finally:
            pg_ctl("stop", "-m", "immediate")


class Receiver:
    """A planning system in this process. It keeps each object with the AE title that it was sent to."""

    def __init__(self, port=None, status=0, classes=OUR_CLASSES, tls=None):
        self.port, self.received, self.status, self.tls = port or free_port(), [], status, tls
        self.entity = AE("TPS")
        for sop_class in classes:
            self.entity.add_supported_context(sop_class)

    def address(self, ae_title="TPS"):
        return f"{ae_title}@127.0.0.1:{self.port}"

    def _store(self, event):
        self.received.append((event.assoc.requestor.primitive.called_ae_title, event.dataset))
        return self.status

    def __enter__(self):
        handlers = [(evt.EVT_C_STORE, self._store)]
        self.entity.start_server(("127.0.0.1", self.port), False, self.tls, handlers)
        return self

    def __exit__(self, *_):
        self.entity.shutdown()
