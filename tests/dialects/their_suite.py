"""A pytest plugin that runs llama-server's own tests against Moorage. Load it in their folder, with `-p`.

Their models are swapped for ours, which `THEIR_MODELS` names. With `THEIR_SERVER`, that llama-server is
tested on the same models instead, which shows the tests that only their own models can pass.
"""

import json
import os
import socket
import sys
import tempfile
import types
from contextlib import ExitStack
from pathlib import Path

import pytest

from moorage.sdk.testing import LiveServer

sys.modules["wget"] = types.ModuleType("wget")  # their helpers import it, and these tests download nothing

import utils  # noqa: E402

MODELS = json.loads(os.environ["THEIR_MODELS"])
_start_theirs = utils.ServerProcess.start
_running = ExitStack()
_servers = {}


def model_of(preset):
    """By the test's file. The default is tiny, as theirs is, and never ends a reply by itself."""
    name = os.environ["PYTEST_CURRENT_TEST"].partition(".py")[0].removeprefix("unit/test_")
    return MODELS.get(name, MODELS["default"])


def config_of(preset):
    options = {"temperature": preset.temperature, "seed": preset.seed, "num_predict": preset.n_predict or -1}
    table = {"source": model_of(preset), "preload": True, "threads": 1, "parallel": preset.n_slots}
    table |= {"context": preset.n_ctx, **{f"options.{key}": value for key, value in options.items()}}
    if preset.chat_template_file:
        table["template"] = Path(preset.chat_template_file).read_text("utf-8")
    table["aliases"] = ["*"]  # llama-server answers to any name
    lines = [
        f"{key} = {json.dumps(value, ensure_ascii=False)}"
        for key, value in table.items()
        if value is not None
    ]
    return "\n".join(["server.spare_child = false", f"[models.{preset.model_alias}]", *lines])


def start_ours(preset, **_):
    config = config_of(preset)
    if config not in _servers:
        _running.close()
        _servers.clear()
        home = Path(_running.enter_context(tempfile.TemporaryDirectory()))
        _servers[config] = _running.enter_context(LiveServer(config, home))
    preset.server_port = _servers[config].http.base_url.port


def start_theirs(preset, **_):
    with socket.create_server(("127.0.0.1", 0)) as free:
        preset.server_port = free.getsockname()[1]
    preset.server_path, preset.model_file, preset.n_threads = os.environ["THEIR_SERVER"], model_of(preset), 1
    preset.model_hf_repo = preset.model_hf_file = None
    _start_theirs(preset)


utils.ServerProcess.start = start_theirs if "THEIR_SERVER" in os.environ else start_ours


@pytest.fixture(autouse=True)
def stop_theirs():
    yield
    for server in list(utils.server_instances):
        server.stop()


def pytest_sessionfinish():
    _running.close()
