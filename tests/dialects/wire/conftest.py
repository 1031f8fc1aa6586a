import pytest

from tests.dialects.wire.scripted import ScriptedHost, serving


@pytest.fixture(scope="session")
def shared_host():
    return ScriptedHost()


@pytest.fixture(scope="session")
def url(shared_host):
    with serving(shared_host) as address:
        yield address


@pytest.fixture(autouse=True)
def host(shared_host):
    shared_host.reset()
    return shared_host
