"""Read docker-compose.yml without Docker."""

import re

import yaml

from tests.integration.stack import ROOT


def read_variables(path):
    return dict(line.split("=", 1) for line in path.read_text().splitlines())


def read_services(variables):
    """Return each service, with `${NAME:-default}` and `${NAME:?message}` filled in."""

    def value(found):
        name, rule, default = found.groups()
        return variables.get(name, default) if rule == "-" else variables[name]

    text = (ROOT / "docker-compose.yml").read_text()
    return yaml.safe_load(re.sub(r"\$\{(\w+):([-?])([^}]*)\}", value, text))["services"]
