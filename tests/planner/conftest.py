import json
import sys

import pytest

from moorage.sdk import GIB
from moorage.sdk.testing.hollow import BLUEPRINTS, write_hollow, write_hollow_projector


@pytest.fixture(scope="session")
def hollow(tmp_path_factory):
    """The path of each weightless model, and of `projector`, quoted for TOML."""
    if sys.platform != "linux":
        pytest.skip("simulated GPUs need Linux")
    folder = tmp_path_factory.mktemp("hollow")
    files = {name: write_hollow(folder / f"{name}.gguf", name) for name in BLUEPRINTS}
    files["projector"] = write_hollow_projector(tmp_path_factory.mktemp("projector") / "vision.gguf")
    return {name: json.dumps(str(path)) for name, path in files.items()}


@pytest.fixture(scope="session")
def large_host(tmp_path_factory):
    """A config table that gives the host 128 GiB, whatever the machine that runs the tests has."""
    root = tmp_path_factory.mktemp("host")
    (root / "proc").mkdir()
    (root / "proc/meminfo").write_text(
        f"MemTotal: {128 * GIB >> 10} kB\nMemAvailable: {120 * GIB >> 10} kB\n"
    )
    return f"[plugins.cpu]\nroot = {json.dumps(str(root))}\n"
