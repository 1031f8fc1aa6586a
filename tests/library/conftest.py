import contextlib
import json
import os

import pytest

from tests.library.machine import Machine
from tests.library.samples import write_gguf
from tests.library.sources import Cdn, Hub, Registry


@pytest.fixture
async def machine(tmp_path, monkeypatch):
    """It sees none of the stores, caches, tokens and proxies of whoever runs the tests."""
    for name in list(os.environ):
        if name.startswith("HF_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr("moorage.sdk.download._client._FIRST_WAIT", 0.001)
    monkeypatch.setattr(
        "moorage.plugins.sources.convert.external.packages._install", None
    )  # only a slow test may
    return Machine(tmp_path / "home")


@pytest.fixture(scope="session")
def converter_settings():
    """Lines for `[plugins.library]`. Without CONVERTER_PYTHON, torch comes from the usual index alone."""
    python = os.environ.get("CONVERTER_PYTHON")
    return f"converter_python = {json.dumps(python)}\n" if python else 'torch_index = ""\n'


@pytest.fixture
def cdn():
    with contextlib.closing(Cdn()) as server:
        yield server


@pytest.fixture
def registry(cdn):
    with contextlib.closing(Registry(cdn)) as server:
        yield server


@pytest.fixture
def hub(cdn, machine, monkeypatch):
    with contextlib.closing(Hub(cdn)) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield server


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    """Large enough to be fetched in three pieces."""
    return write_gguf(tmp_path_factory.mktemp("weights") / "w.gguf", kib=9 * 1024, seed=1).read_bytes()


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("weights") / "s.gguf", seed=2).read_bytes()
