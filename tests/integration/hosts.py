"""Further hosts on this machine: network namespaces, each with a cable to us and to no one else."""

import secrets
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from ipaddress import ip_address

import pytest


def _ip(*arguments):
    subprocess.run(["ip", *map(str, arguments)], check=True, capture_output=True, text=True)


class Host:
    def __init__(self, name):
        self.name, self.wrapper = name, ["ip", "netns", "exec", name]

    def plug(self, state):
        _ip("-n", self.name, "link", "set", "cable", state)


@contextmanager
def hosts(count):
    """Yield our address, as they all see it, and the hosts."""
    if not shutil.which("ip"):
        pytest.skip("iproute2 is not installed")
    ours = ip_address("198.18.0.0") + 8 * secrets.randbelow(1 << 14) + 1  # RFC 2544's range for tests
    made = [Host(f"couch{secrets.token_hex(4)}") for _ in range(count)]
    with ExitStack() as undo:
        try:
            for number, host in enumerate(made, 1):
                _ip("netns", "add", host.name)
                undo.callback(_ip, "netns", "delete", host.name)
                _ip("link", "add", host.name, "type", "veth", "peer", "name", "cable", "netns", host.name)
                undo.callback(_ip, "link", "delete", host.name)
                _ip("address", "add", ours, "peer", ours + number, "dev", host.name)
                _ip("-n", host.name, "address", "add", ours + number, "peer", ours, "dev", "cable")
                _ip("link", "set", host.name, "up")
                host.plug("up")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces cannot be made here: {error.stderr.strip()}")
        yield str(ours), made
