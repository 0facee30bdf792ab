"""The `ranks` fixture."""

import pytest
from ranks import Group


@pytest.fixture(scope="session")
def groups():
    started = {}
    yield started
    for group in started.values():
        group.stop()


@pytest.fixture
def ranks(request, groups):
    """Parametrise it with a number of gloo processes, or with the arguments of `Group`."""
    options = request.param if isinstance(request.param, tuple) else (request.param,)
    return groups.setdefault(options, Group(*options))
