"""The pytest plugin. Installing Moorage makes these fixtures available."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

import pytest

from moorage.sdk.testing._live import LiveServer, install_plugin, run_cli
from moorage.sdk.testing.rig._fixtures import rig

__all__ = ["conforms", "echo", "rig", "serve"]


@pytest.fixture
def serve(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Callable[..., LiveServer]]:
    """`serve(config, env)` starts a real server with a home of its own. It stops when the test ends."""
    with ExitStack() as servers:

        def start(config: str = "", env: Mapping[str, str] | None = None) -> LiveServer:
            return servers.enter_context(LiveServer(config, tmp_path_factory.mktemp("home"), env))

        yield start


@pytest.fixture
def conforms(tmp_path: Path) -> Callable[..., None]:
    """`conforms(name)` fails the test unless that installed plugin passes `moorage plugin check`."""

    def check(name: str, config: str = "", env: Mapping[str, str] | None = None, model: str = "") -> None:
        options = ["--model", model] if model else []
        result = run_cli(
            "plugin", "check", name, *options, home=tmp_path / "conforms", config=config, env=env
        )
        if result.returncode:
            pytest.fail(result.stdout + result.stderr, pytrace=False)

    return check


@pytest.fixture
def echo(tmp_path: Path) -> dict[str, str]:
    """The `env` of a server with the model `echo`, which repeats its prompt a character at a time."""
    return install_plugin(tmp_path / "echo", "echo", Path(__file__).with_name("_echo.py").read_text("utf-8"))
