"""The habits that a hand brings from Ollama, shell completion, and a server behind a proxy."""

import os
import sys
from pathlib import Path

import pytest

from moorage.sdk import VERSION
from moorage.sdk.testing import run_cli
from tests.proxy import proxy
from tests.terminal.screen import Terminal


@pytest.mark.parametrize(
    ("args", "said"),
    [(["-v"], VERSION), (["help"], "doctor"), (["help", "run"], "--hidethinking"), (["ls"], "No models yet")],
)
def test_ollamas_short_forms(tmp_path, args, said):
    result = run_cli(*args, home=tmp_path)
    assert result.returncode == 0 and said in result.stdout


def test_bash_completes_commands_flags_and_models(tools, witness, tmp_path):
    env = witness | {"MOORAGE_HOME": str(tmp_path), "MOORAGE_CONFIG": os.devnull, "PS1": "$ "}
    env |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "HISTFILE": os.devnull}
    with Terminal([tools("bash"), "--norc"], env) as shell:
        shell.child.send('eval "$(moorage completion bash)"\rmoorage ru\twit\t--hide\t')
        shell.wait(lambda lines: lines[-1] == "$ moorage run witness --hidethinking")


@pytest.mark.parametrize("variable", ["MOORAGE_HOST", "OLLAMA_HOST"])
def test_a_proxys_path_is_kept(server, tmp_path, variable):
    with proxy(server.url, "/llm") as port:
        env = {"MOORAGE_HOST": "", variable: f"http://127.0.0.1:{port}/llm/"}
        assert run_cli("run", "witness", "hi", home=tmp_path, env=env).stdout == "user='hi'\n"


def test_a_last_slash_needs_no_redirect_that_would_lose_that_path(server):
    assert server.http.get("/api/status/").json() == {"cloud": {"disabled": True, "source": "config"}}


@pytest.mark.parametrize(
    ("args", "said"),
    [(["run", "absent.gguf", "hi"], "There is no file"), (["show", "\udcff.gguf"], "is not valid UTF-8")],
)
def test_without_a_server_a_bad_path_is_named(tmp_path, args, said):
    result = run_cli(*args, home=tmp_path)
    assert result.returncode == 1 and said in result.stderr and "Traceback" not in result.stderr
