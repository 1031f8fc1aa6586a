"""Codex and Claude Code, from npm, do a task that outgrows the context of a replayed model."""

import json
import select
import socket
import subprocess
from pathlib import Path

import pytest

from moorage.sdk.testing import LiveServer, install_plugin
from tests.conftest import CACHE
from tests.core import talk
from tests.engine.scripted import write_scripted

pytestmark = pytest.mark.slow

PACKAGES = {"@openai/codex": "0.177.4", "@anthropic-ai/claude-code": "2.1.358"}
CONTEXT = 65536
"""In bytes, near enough, since the model has no longer tokens."""
PARTS = 8
TASK = "Read the notes in turn, and then write the answer."
DONE = "The answer is written."

CODEX_CONFIG = """
model = "gpt-5.5"  # one for which Codex defers tools
model_provider = "moorage"
model_context_window = {context}
model_reasoning_effort = "xhigh"
web_search = "disabled"
check_for_update_on_startup = false
approval_policy = "never"
sandbox_mode = "workspace-write"
sandbox_workspace_write = {{ exclude_slash_tmp = true, exclude_tmpdir_env_var = true }}
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
features = {{ apps = false, plugins = false, remote_plugin = false, daemon_auto_start = false }}

[model_providers.moorage]
name = "Moorage"
base_url = "{url}/v1"
wire_api = "responses"
"""


@pytest.fixture(scope="module")
def installed(tools):
    """The folder of the packages. Their install scripts are not run."""
    prefix = CACHE / "agents"
    manifests = {name: prefix / "node_modules" / name / "package.json" for name in PACKAGES}
    found = {
        name: json.loads(path.read_text())["version"] for name, path in manifests.items() if path.exists()
    }
    if found != PACKAGES:
        quiet = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]
        wanted = [f"{name}@{version}" for name, version in PACKAGES.items()]
        subprocess.run([tools("npm"), "install", "--prefix", prefix, *quiet, *wanted], check=True)
    return prefix / "node_modules"


@pytest.fixture
def server(tmp_path, engine_source):
    template = (engine_source / "models/templates/Qwen3.5-4B.jinja").read_text("utf-8")
    tags = ("<think>", "</think>", "<tool_call>", "</tool_call>")
    path = write_scripted(
        tmp_path / "coder.gguf",
        template,
        [],
        added=tags,
        controls=("<|im_start|>", "<|im_end|>"),
        context=CONTEXT,
    )
    source = Path(__file__).with_name("replaying.py").read_text("utf-8")
    config = f"""{talk.LEAN}
[models.coder]
source = '{path}'
context = {CONTEXT}
aliases = ["claude-*", "gpt-*"]
"""
    with LiveServer(
        config, tmp_path / "server", install_plugin(tmp_path / "plugin", "replaying", source)
    ) as live:
        yield live


@pytest.fixture
def scratch(tmp_path):
    """The agent's working folder. Each note ends with the cue for the next step."""
    (folder := tmp_path / "scratch").mkdir()
    for part in range(PARTS):
        lines = (f"Line {line} of note {part} says nothing that matters.\n" for line in range(150))
        (folder / f"note-{part}.txt").write_text(f"{''.join(lines)}CUE-{part + 1}\n")
    return folder


@pytest.fixture
def agent(tmp_path, scratch, tools):
    """Runs a command with an environment and a home of its own. Its proxy is a port that nobody may call."""
    for name in ("home", "temporary"):
        (tmp_path / name).mkdir()
    with socket.create_server(("127.0.0.1", 0)) as trap:
        proxy = f"http://127.0.0.1:{trap.getsockname()[1]}"
        environment = {
            "PATH": f"{tools('node').parent}:/usr/bin:/bin",
            "HOME": str(tmp_path / "home"),
            "TMPDIR": str(tmp_path / "temporary"),
            "NO_PROXY": "127.0.0.1",
            **dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"), proxy),
        }

        def run(*command, **variables):
            return subprocess.run(
                command,
                cwd=scratch,
                env=environment | variables,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=300,
                check=False,
            )

        yield run
        assert not select.select([trap], [], [], 0)[0], trap.accept()[0].recv(200)


def call(name, **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def check(server, scratch, finished):
    """The task is done, and Moorage understood all that the agent sent."""
    assert finished.returncode == 0 and DONE in finished.stdout, finished.stdout + finished.stderr[-2000:]
    assert (scratch / "answer.txt").read_text().strip() == "42"
    warnings = {line["event"] for line in server.log() if line.get("level") == "warning"}
    assert warnings <= {"effort_unsupported", "grammar_not_enforced"}
    requests = server.log("request_ended")
    assert {request["outcome"] for request in requests} == {"ok", "prompt_too_long"}
    assert requests[-1]["cached_tokens"] > 0.9 * requests[-1]["prompt_tokens"]


def test_codex_finds_a_tool_and_compacts_a_conversation_that_has_overflowed(
    installed, server, agent, scratch, tmp_path
):
    """One note is so long that even the request for a summary overflows, which Codex must then shorten."""
    (scratch / "note-3.txt").write_text("This line says nothing that matters.\n" * 800 + f"CUE-{PARTS - 1}\n")
    replies = [call("exec_command", cmd=f"cat note-{part}.txt") for part in range(PARTS)]
    replies[0] += "\n" + call("tool_search", query="get the goal")
    replies[1] += "\n" + call("goals__get_goal")
    replies += [call("exec_command", cmd=f"echo 42 > answer.txt && echo CUE-$(({PARTS} + 1))"), DONE]
    (tmp_path / "coder.json").write_text(json.dumps(replies))
    (tmp_path / "home/.codex").mkdir()
    (tmp_path / "home/.codex/config.toml").write_text(CODEX_CONFIG.format(url=server.url, context=CONTEXT))
    codex = (installed / ".bin/codex", "exec", "--skip-git-repo-check", "--strict-config")
    check(server, scratch, agent(*codex, TASK))
    (session,) = (tmp_path / "home/.codex/sessions").rglob("*.jsonl")
    assert '"name":"get_goal","namespace":"goals"' in session.read_text()


def test_claude_code_finds_a_tool_and_compacts_at_an_overflow(installed, server, agent, scratch, tmp_path):
    replies = [call("Read", file_path=scratch / f"note-{part}.txt") for part in range(PARTS)]
    replies[0] += "\n" + call("ToolSearch", query="select:CronList", max_results=1)
    replies[1] += "\n" + call("CronList")
    (scratch / "end.txt").write_text(f"CUE-{PARTS + 1}")
    last = (
        call("Write", file_path=scratch / "answer.txt", content=42),
        call("Read", file_path=scratch / "end.txt"),
    )
    (tmp_path / "coder.json").write_text(json.dumps([*replies, "\n".join(last), DONE]))
    finished = agent(
        next(installed.glob("@anthropic-ai/claude-code-*/claude")),
        *("--print", TASK, "--tools", "Read,Write,ToolSearch,CronList", "--permission-mode", "acceptEdits"),
        ANTHROPIC_BASE_URL=server.url,
        ANTHROPIC_AUTH_TOKEN="none",
        ENABLE_TOOL_SEARCH="true",
        CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
        DISABLE_AUTOUPDATER="1",
        DISABLE_TELEMETRY="1",
        DISABLE_ERROR_REPORTING="1",
    )
    check(server, scratch, finished)
    (session,) = (tmp_path / "home/.claude/projects").rglob("*.jsonl")
    assert '"name":"CronList"' in session.read_text() and '"type":"tool_reference"' in session.read_text()
