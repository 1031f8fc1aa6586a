from pathlib import Path

import pytest

from moorage.sdk.testing import LiveServer, install_plugin
from tests.core import talk
from tests.terminal.screen import MOORAGE, Terminal


@pytest.fixture(scope="session")
def witness(tmp_path_factory):
    source = Path(__file__).parents[1].joinpath("witness.py").read_text()
    return install_plugin(tmp_path_factory.mktemp("witness"), "witness", source)


@pytest.fixture(scope="module")
def server(witness, tmp_path_factory):
    with LiveServer(talk.LEAN + talk.TOY_ONLY, tmp_path_factory.mktemp("home"), witness) as live:
        yield live


@pytest.fixture
def chat(tmp_path):
    """Starts `moorage run` in a terminal, with a home of its own."""

    def start(address, *args, env=None, config="", **options):
        (tmp_path / "client.toml").write_text(config)
        own = {"MOORAGE_HOME": str(tmp_path), "MOORAGE_CONFIG": str(tmp_path / "client.toml")}
        own |= {"MOORAGE_HOST": address, "OLLAMA_MODELS": str(tmp_path / "ollama")}
        return Terminal([*MOORAGE, "run", *args], own | (env or {}), tmp_path, **options)

    return start
