"""Installed as users install it, outside the checkout. Set UV_FIND_LINKS to spare the engine's build."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import CACHE

CHECKOUT = Path(__file__).parents[1]
pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]


def uv(*args):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *args], check=True)


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_readmes_command_runs(tmp_path, origin, chat_model):
    package = f"git+{CHECKOUT.as_uri()}"
    if origin == "wheel":
        uv("build", CHECKOUT, "--out-dir", tmp_path)
        (package,) = tmp_path.glob("*.whl")
    uv("venv", tmp_path / "venv", "--python", sys.executable)
    uv("pip", "install", "--python", tmp_path / "venv", package)
    (tmp_path / "moorage.toml").write_text('server.listen = "127.0.0.1:0"\ndefaults.options.num_predict = 20')
    command = ["run", "hf.co/HuggingFaceTB/SmolLM2-135M-Instruct", "Why is the sky blue?"]
    result = subprocess.run(
        [tmp_path / "venv" / "bin" / "moorage", *command, "--config", "moorage.toml"],
        cwd=tmp_path,
        env=os.environ | {"MOORAGE_HOME": str(CACHE / "home")},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.strip() and "ran on CPU" in result.stderr and "tokens/s" in result.stderr
