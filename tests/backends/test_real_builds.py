"""Modules compiled with real toolkits. A first run takes minutes for Vulkan, and up to an hour for CUDA.

Each test skips unless a variable names its toolkit, such as a conda-forge environment: see docs/backends.md.
"""

import json
import os
from pathlib import Path

import pytest

from moorage.sdk.testing import LiveServer, run_cli
from tests.backends.lavapipe import lavapipe_environment

pytestmark = [pytest.mark.slow, pytest.mark.timeout(4 * 3600)]


def toolkit(variable):
    return Path(os.environ.get(variable) or pytest.skip(f"set {variable} to a toolkit's folder"))


def build(*args, **options):
    done = run_cli("backend", "build", *args, seconds=4 * 3600, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_vulkan_on_lavapipe_validates_and_serves_only_where_it_is_named(tmp_path, chat_model):
    toolkit("VULKAN_SDK")
    env = lavapipe_environment() | {"GGML_VK_VISIBLE_DEVICES": "0"}  # the engine hides software devices
    config = f"""
        [backends]
        probe_timeout = "5m"
        [defaults]
        context = 256
        threads = 1
        [models.named]
        source = "{chat_model}"
        devices = ["vulkan:0"]
        placement = "gpu"
        [models.unnamed]
        source = "{chat_model}"
    """
    assert "right answer on vulkan:0" in build("vulkan", home=tmp_path, config=config, env=env)
    with LiveServer(config, tmp_path, env) as server:
        request = {"prompt": "One, two, three,", "raw": True, "stream": False}
        request["options"] = {"temperature": 0, "num_predict": 3}
        named = server.http.post("/api/generate", json=request | {"model": "named"})
        unnamed = server.http.post("/api/generate", json=request | {"model": "unnamed"})
    assert [reply.headers["X-Moorage-Placement"] for reply in (named, unnamed)] == ["31/31", "0/31"]
    assert named.json()["response"] == unnamed.json()["response"] == " four, five"


@pytest.mark.skipif(Path("/proc/driver/nvidia").exists(), reason="is about a machine with no NVIDIA driver")
def test_a_real_cuda_module_is_not_offered_without_a_driver(tmp_path):
    folder, home = tmp_path / "built/cuda", tmp_path / "home"
    build("cuda", "--arch", "6.1", "--toolkit", toolkit("CUDA_HOME"), "--output", folder, home=home)

    refused = run_cli("backend", "add", folder, home=home)
    assert refused.returncode == 1
    assert "libcuda.so.1" in refused.stderr

    config = f'[backends]\npaths = ["{folder.parent}"]'
    report = json.loads(run_cli("doctor", "--json", home=home, config=config).stdout)
    [problem] = next(backend for backend in report["backends"] if backend["name"] == "cuda")["problems"]
    assert problem["code"] == "dependency_missing"
    assert "libcuda.so.1" in problem["message"]
    assert [device["id"] for device in report["devices"] if device["usable"]] == ["cpu"]
