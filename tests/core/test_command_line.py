import json

import pytest

from moorage.sdk.testing import run_cli
from tests.core import talk

HEAVY = {
    "llama_cpp",
    "numpy",
    "starlette",
    "hypercorn",
    "httpx",
    "huggingface_hub",
    "cuda.bindings",
    "llguidance",
    "prompt_toolkit",
}


def test_help_imports_neither_the_engine_nor_the_web_stack(tmp_path):
    result = run_cli("--help", home=tmp_path, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "doctor" in result.stdout
    assert "msgspec" in imported
    assert not imported & HEAVY


@pytest.mark.parametrize("args", [[], ["frobnicate"], ["run"], ["backend"]])
def test_wrong_usage_exits_with_2(tmp_path, args):
    assert run_cli(*args, home=tmp_path).returncode == 2


def test_a_bad_config_stops_a_command_but_not_help(tmp_path):
    config = "[server]\nlisten_on = 1\n"
    assert run_cli("--help", home=tmp_path, config=config).returncode == 0
    result = run_cli("list", home=tmp_path, config=config)
    assert result.returncode == 1 and "listen_on" in result.stderr


@pytest.mark.parametrize(("model", "cause"), [("absent", "not found"), ("{}/notes.gguf", "GGUF")])
def test_a_bad_model_gets_one_message_and_no_traceback(tmp_path, model, cause):
    (tmp_path / "notes.gguf").write_text("These are not the weights.")
    result = run_cli("run", model.format(tmp_path), "hi", home=tmp_path)
    assert result.returncode == 1
    (line,) = [line for line in result.stderr.splitlines() if "runs here" not in line]
    assert cause in line


def test_ps_without_a_server_says_so(tmp_path):
    result = run_cli("ps", home=tmp_path)
    assert result.returncode == 1 and "No Moorage server is running" in result.stderr


def test_run_ps_and_stop_use_the_running_server(serve, toy):
    server = serve(talk.LEAN + talk.TOY_ONLY + toy.model("toy"), toy.env)
    result = server.cli("run", "toy", "sum", "up", stdin="\ufeffpiped\u2028text\n")
    assert result.stdout == "piped\u2028text\n\nsum up\n"
    assert "ran on CPU" in result.stderr
    assert server.cli("ps").stdout.splitlines()[1].split()[0] == "toy"
    assert server.cli("stop", "toy").returncode == 0
    assert json.loads(server.cli("ps", "--json").stdout)["models"] == []
