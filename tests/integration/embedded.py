"""`couchside serve`: SQLite, the queue in files, and the supervisor."""

import sys

from cli.serve import SERVICES
from tests.integration.local import COUCHSIDE, PLANNING_SYSTEM, LocalStack
from tests.integration.stack import children_of, command_of

_SUBCOMMANDS = {name.removesuffix("-worker"): name for name in SERVICES}


class Embedded(LocalStack):
    """The supervisor's name is `serve`. It restarts the others at once, so only it and `planning` can be
    stopped, and it reads the settings for them. There is one compute worker and one log."""

    servers = ()
    scheme = "http"

    def _bring_up(self):
        assert self.workers == ["compute"]
        port = self.ports["planning"]
        self._write_settings(["127.0.0.1"], f"127.0.0.1:{port}")
        self.configure(data=self.data, dicom_port=self.dicom_port, http_port=self.http_port)
        self.variables = self.environment | {"COUCHSIDE_CONFIG": str(self.site / "couchside.toml")}
        self._open_database(None)
        self._add("planning", [sys.executable, PLANNING_SYSTEM, self.exchange, "127.0.0.1", str(port)], {})
        self._add("serve", [COUCHSIDE, "serve"], self.variables)
        self.start("planning", "serve")

    def flush_broker(self):
        for message in (self.data / "queue").glob("*/*.json"):
            message.unlink(missing_ok=True)

    def logs(self, *names):
        return super().logs("planning" if names == ("planning",) else "serve")

    def _main(self, name):
        if name in self.programs:
            return super()._main(name)
        children = children_of(supervisor, False) if (supervisor := super()._main("serve")) else []
        return next((each for each in children if _SUBCOMMANDS[name] in command_of(each)), None)

    def _couchside(self, arguments):
        return self._run([COUCHSIDE, *arguments], self.variables)
