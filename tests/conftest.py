"""Fixtures that every area shares. Whatever is slow to get is cached outside the checkout."""

import asyncio
import json
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from platformdirs import user_cache_path

from moorage.sdk.testing import run_cli
from tests.toy import Toy

CACHE = user_cache_path("moorage-tests")

_ANY_SPEED = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=60, derandomize=True, **_ANY_SPEED)
settings.register_profile("fuzz", max_examples=5000, **_ANY_SPEED)
settings.load_profile("quick")


def pulled(reference):
    """The GGUF of a real model, imported by Moorage itself."""
    home = CACHE / "home"
    shown = run_cli("show", reference, "--json", home=home)
    if shown.returncode:
        pull = run_cli("pull", reference, home=home)
        assert pull.returncode == 0, pull.stderr
        shown = run_cli("show", reference, "--json", home=home)
    return Path(json.loads(shown.stdout)["files"][0])


@pytest.fixture(scope="session")
def chat_model():
    return pulled("hf.co/HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def granite():
    """A model that was trained to call tools, write JSON and fill in the middle."""
    return pulled("hf.co/ibm-granite/granite-4.0-350m")


@pytest.fixture(scope="session")
def embedding_model():
    return pulled("hf.co/sentence-transformers/all-MiniLM-L6-v2:F16")


@pytest.fixture(scope="session")
def rerank_model():
    return pulled("hf.co/cross-encoder/ms-marco-MiniLM-L6-v2:F16")


@pytest.fixture(scope="session")
def engine_source():
    from moorage.sdk.packages import engine_source

    return asyncio.run(engine_source())


@pytest.fixture(scope="session")
def tools():
    """Finds another program on the path, or where `.ci/run` installs it."""

    def find(name):
        places = os.pathsep.join([str(CACHE / "tools" / "bin"), os.environ.get("PATH", "")])
        return Path(shutil.which(name, path=places) or pytest.skip(f"needs {name}; .ci/run installs it"))

    return find


@pytest.fixture
def toy(tmp_path_factory):
    return Toy(tmp_path_factory.mktemp("toy"))
