"""The pytest plugin. Installing Moorage makes these fixtures available."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack

import pytest

from moorage.sdk.testing.live import LiveServer
from moorage.sdk.testing.rig.fixtures import rig

__all__ = ["rig", "serve"]


@pytest.fixture
def serve(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Callable[..., LiveServer]]:
    """`serve(config, env)` starts a real server with a home of its own. It stops when the test ends."""
    with ExitStack() as servers:

        def start(config: str = "", env: Mapping[str, str] | None = None) -> LiveServer:
            return servers.enter_context(LiveServer(config, tmp_path_factory.mktemp("home"), env))

        yield start
