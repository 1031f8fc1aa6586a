"""The plugin author's commands, used as the tutorial has it."""

import json
import os
import subprocess
import sys
from importlib.metadata import entry_points

import pytest

from moorage.core.config.loading import start
from moorage.core.plugins import HOOKS
from moorage.core.serving.host import CoreHost
from moorage.plugins.developer.conformance import check_plugin, child_rules, server_rules
from moorage.sdk.testing import install_plugin, run_cli
from tests.packages import install_package

BUILT_IN = sorted(entry.name for entry in entry_points(group="moorage") if entry.dist.name == "moorage")


def scaffold(tmp_path, kind):
    result = run_cli(
        "plugin", "new", "my-npu", "--kind", kind, "--folder", tmp_path / "my-npu", home=tmp_path
    )
    assert result.returncode == 0, result.stderr
    return tmp_path / "my-npu"


@pytest.mark.parametrize("kind", ["request", "provider", "planner"])
@pytest.mark.slow
def test_a_new_plugin_installs_and_its_tests_pass(tmp_path, kind):
    folder = scaffold(tmp_path, kind)
    env = os.environ | install_package(folder, tmp_path / "site")
    result = subprocess.run(
        [sys.executable, "-m", "pytest"], cwd=folder, env=env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout


def test_a_provider_whose_engine_is_wrong_is_rejected_by_core(tmp_path):
    source = (scaffold(tmp_path, "provider") / "moorage_my_npu.py").read_text()
    env = install_plugin(
        tmp_path / "site", "my-npu", source.replace("inputs @ weights.T", "inputs @ weights.T * 1.1")
    )
    report = json.loads(run_cli("doctor", "--json", home=tmp_path, env=env).stdout)
    device = next(device for device in report["devices"] if device["id"] == "my-npu:0")
    assert not device["usable"]
    assert "wrong_result" in [problem["code"] for problem in device["problems"]]


def test_the_check_gives_a_hook_its_devices_as_core_does(tmp_path):
    source = (scaffold(tmp_path, "provider") / "moorage_my_npu.py").read_text()
    env = install_plugin(
        tmp_path / "site", "my-npu", source.replace("devices=own", 'devices=(*own, "gone:0")')
    )
    assert "claims ['gone:0']" in run_cli("plugin", "check", "my-npu", home=tmp_path, env=env).stdout


def test_a_new_plugin_overwrites_nothing(tmp_path):
    folder = scaffold(tmp_path, "planner")
    again = run_cli("plugin", "new", "other", "--kind", "provider", "--folder", folder, home=tmp_path)
    assert again.returncode == 1 and "is not empty" in again.stderr


def test_the_list_gives_the_calling_order_and_names_a_broken_plugin(tmp_path):
    source = "from moorage import sdk\n@sdk.hookimpl\ndef moorage_plan_memory(): ..."
    install_plugin(tmp_path, "mine", source)
    result = run_cli(
        "plugin", "list", "--json", home=tmp_path, env=install_plugin(tmp_path, "broken", "1 / 0")
    )
    listed = json.loads(result.stdout)
    assert result.returncode == 1
    assert listed["hooks"]["moorage_plan_memory"] == ["mine", "planner"]
    assert [plugin["name"] for plugin in listed["plugins"] if plugin["state"] == "failed"] == ["broken"]


def test_every_hook_has_rules():
    assert set(HOOKS) == {*child_rules.RULES, *server_rules.RULES}


async def test_the_built_in_plugins_conform(tmp_path):
    (tmp_path / "moorage.toml").touch()
    async with CoreHost(start(str(tmp_path / "moorage.toml"), {"MOORAGE_HOME": str(tmp_path)})) as host:
        findings = {name: await check_plugin(host, name) for name in BUILT_IN}
    assert all(findings.values())
    assert [(name, f) for name, found in findings.items() for f in found if f.failure] == []


def test_the_check_catches_a_breach_of_each_kind(tmp_path):
    source = """
from moorage.sdk import *

@hookimpl
def moorage_discover_devices():
    return Discovery(devices=(Device(id="npu:0", name="n", kind="discrete", total_bytes=1, free_bytes=2),))

@hookimpl
def moorage_load_backend():
    import os; os.abort()

@hookimpl
def moorage_plan_memory(demand, measure):
    return Plan(layout=Layout(context=8192), placement=measure(Layout(context=8192)), fits=True)

@hookimpl
def moorage_load_chat_format():
    class Naive:
        def render(self, chat, _): return Rendered(segments=(Control(chat.messages[0].text),))
    return Naive()

@hookimpl
def moorage_resolve_model(reference): return reference.startswith("/") or None

@hookimpl
def moorage_logits_processor(): return lambda tokens, logits: logits.fill(float("nan"))
@hookimpl
def moorage_observe(event): event.model
@hookimpl
def moorage_authenticate(): return Caller(admin=True)
@hookimpl
async def moorage_wrap_request(): yield Finished(reason="stop", usage=Usage())
@hookimpl
def moorage_open_model(): return "mine"
@hookimpl
async def moorage_lifespan(serving): yield 1 / (not serving)
"""
    result = run_cli(
        "plugin", "check", "sloppy", home=tmp_path, env=install_plugin(tmp_path, "sloppy", source)
    )
    failures = "\n".join(line for line in result.stdout.splitlines() if line.startswith("FAIL"))
    assert result.returncode == 1
    for breach in (
        "more free",
        "signal 6",
        'placement = "gpu"',
        "would end the turn",
        "took a path",
        "gave a NaN",
        "new kinds",
        "is an admin's",
        "gave no Embeddings",
        "cannot know",
        "starts and stops: ZeroDivisionError",
    ):
        assert breach in failures


def test_config_check_names_a_required_setting_whose_table_is_absent(tmp_path):
    source = "from moorage import sdk\nclass Keyed(sdk.Settings):\n    secret: str\n"
    source += "manifest = sdk.Manifest(settings=Keyed)"
    result = run_cli("config", "check", home=tmp_path, env=install_plugin(tmp_path, "keyed", source))
    assert result.returncode == 1 and "`secret`" in result.stdout
