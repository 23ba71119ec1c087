"""The containers, on a Docker engine on this Linux machine: `make test-compose`."""

import json
import os
import re
import subprocess
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from tests.integration.stack import ROOT, SERVICES, Stack, children_of


def _docker(*arguments, **options):
    return subprocess.run(["docker", *arguments], input="", capture_output=True, text=True, **options)


class Containers(Stack):
    """A project of its own, which shares nothing with a site's. A `data` folder must belong to uid 10001."""

    def __init__(self, folder, workers=1, data=None, **options):
        super().__init__(folder, workers, data, **options)
        self.project = f"couchside-test-{uuid.uuid4().hex[:8]}"
        self.variables = {
            "SITE_FOLDER": str(self.site),
            "DATA_FOLDER": str(data or "data"),
            "EXCHANGE_FOLDER": str(self.exchange),
            "EXCHANGE_USER": f"{os.getuid()}:{os.getgid()}",
            "PUBLISH_ON": "127.0.0.1",
            "DICOM_PORT": str(self.dicom_port),
            "WEB_PORT": str(self.http_port),
            "MAIN_HOST": "",
            "IMAGE_TAG": "test",
        }

    def _compose(self, *arguments):
        files = ["-f", ROOT / "docker-compose.yml", "-f", self.folder / "extra.json"]
        options = ["-p", self.project, "--env-file", self.folder / ".env", "--profile", "test", *files]
        done = _docker("compose", *options, *arguments, env=os.environ | self.variables)
        assert arguments[0] == "run" or done.returncode == 0, done.stderr
        return done

    def _container(self, name):
        return f"{self.project}-{name}" + "-1" * (name not in self.workers[1:])

    def _inspect(self, name):
        return json.loads(_docker("inspect", self._container(name), check=True).stdout)[0]

    def _bring_up(self):
        extra = {name: {"environment": self.environment} for name in SERVICES}
        extra["redis"] = {"init": True}  # a container's first process cannot be signalled from inside
        (self.folder / "extra.json").write_text(json.dumps({"services": extra}))
        self.cleanup.callback(self._compose, "down", "--volumes", "--timeout", "0")
        self._compose("build")
        self._compose("up", "--detach", "scanner")
        (network,) = self._inspect("scanner")["NetworkSettings"]["Networks"].values()
        # What this machine sends to the published port comes from the gateway.
        self._write_settings([network["IPAddress"], network["Gateway"]], "planning:11113")
        self._compose("up", "--detach", "--scale", f"compute={len(self.workers)}")

    def stop(self, *names):
        _docker("stop", *map(self._container, names), check=True)
        return [self._inspect(name)["State"]["ExitCode"] for name in names]

    def start(self, *names):
        _docker("start", *map(self._container, names), check=True)

    def flush_broker(self):
        assert _docker("exec", self._container("redis"), "redis-cli", "flushall").stdout.strip() == "OK"

    def logs(self, *names):
        found = (_docker("logs", self._container(name)) for name in names or self.services)
        return "".join(each.stdout + each.stderr for each in found)

    def _is_up(self, name):
        kind, *check = self._inspect(name)["Config"]["Healthcheck"]["Test"]
        shell = ["sh", "-c"] if kind == "CMD-SHELL" else []
        return _docker("exec", self._container(name), *shell, *check).returncode == 0

    def _main(self, name):
        with suppress(psutil.NoSuchProcess):
            if init := self._inspect(name)["State"]["Pid"]:
                return min(
                    children_of(psutil.Process(init), False), key=psutil.Process.create_time, default=None
                )

    def _signal(self, name, processes, number):
        """From inside, since Docker restarts no container that `docker kill` has ended."""
        pids = []
        for process in processes:
            with suppress(OSError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                pids.append(re.search(r"NSpid:.*\s(\d+)\n", status)[1])
        _docker("exec", self._container(name), "sh", "-c", f"kill -{int(number)} {' '.join(pids)}")

    def _storescu(self):
        scanner = ["docker", "exec", "-w", "/exchange", "-e", "TCP_NODELAY", self._container("scanner")]
        return [*scanner, "/usr/bin/storescu", "listener", "11112"]

    def _couchside(self, arguments):
        return self._compose("run", "--rm", "--no-deps", "-T", "migrate", "couchside", *arguments)
