"""The example Vulkan provider, on a real driver."""

import json

import pytest

from moorage.sdk.testing import run_cli
from tests.backends.lavapipe import lavapipe_environment


def doctor(home, env, config=""):
    return json.loads(run_cli("doctor", "--json", home=home, config=config, env=env).stdout)


def test_a_machine_with_no_vulkan_driver_has_no_problem(install_example, tmp_path):
    nothing = dict.fromkeys(["VK_DRIVER_FILES", "VK_ICD_FILENAMES"], str(tmp_path / "none.json"))
    env = install_example("vulkan") | nothing
    assert "moorage-vulkan" in run_cli("plugin", "list", home=tmp_path, env=env).stdout
    report = doctor(tmp_path, env)
    assert not [device for device in report["devices"] if device["id"].startswith("vulkan:")]
    assert not [problem for problem in report["problems"] if "ulkan" in problem["message"]]


def test_a_device_is_listed_before_it_has_a_backend(install_example, tmp_path):
    devices = doctor(tmp_path, lavapipe_environment() | install_example("vulkan"))["devices"]
    [device] = [device for device in devices if device["id"] == "vulkan:0"]
    assert (device["name"].split()[0], device["kind"], device["usable"]) == ("llvmpipe", "software", False)
    assert 0 < device["free_bytes"] <= device["total_bytes"]
    assert "moorage backend build vulkan" in device["problems"][0]["remedy"]


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_core_proves_the_providers_device_with_a_real_backend(install_example, tmp_path):
    env = lavapipe_environment() | install_example("vulkan")
    config = '[backends]\nprobe_timeout = "5m"'
    built = run_cli("backend", "build", "vulkan", home=tmp_path, config=config, env=env, seconds=3600)
    assert built.returncode == 0, built.stderr
    [device] = [device for device in doctor(tmp_path, env, config)["devices"] if device["id"] == "vulkan:0"]
    assert (device["provider"], device["backends"]) == ("vulkan", ["vulkan"])
