import os

import pytest

from tests.integration.containers import Containers
from tests.integration.embedded import Embedded
from tests.integration.native import Native

Department = Containers if os.environ.get("TEST_CONTAINERS") else Native
PROFILES = {"embedded": Embedded, "department": Department}


@pytest.fixture(scope="module", params=list(PROFILES))
def stack(request, tmp_path_factory):
    """Each profile in turn, shared by a module's tests. `STACK` there holds any options."""
    options = getattr(request.module, "STACK", {})
    with PROFILES[request.param](tmp_path_factory.mktemp(request.param), **options) as stack:
        yield stack


@pytest.fixture
def local(stack):
    """The stack, for a test that looks at its files or inside its processes."""
    if isinstance(stack, Containers):
        pytest.skip("a container's files and memory are out of reach")
    return stack
