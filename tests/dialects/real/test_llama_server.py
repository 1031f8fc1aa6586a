"""llama-server's routes with trained models, beside llama-server itself and under its own tests."""

import json
import os
import re
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from moorage.sdk.testing import LiveServer, wait_until
from moorage.sdk.testing.hollow import Blueprint
from moorage.sdk.testing.random_model import write_random
from tests.upstream.test_llama_server import PROGRAM

ROOT = Path(__file__).parents[3]
GAP = {
    "input_extra": [
        {"filename": "tides.py", "text": "def height_at_noon(port):\n    return TABLE[port][12]\n"}
    ],
    "input_prefix": "from tides import *\n\ndef report(port):\n",
    "prompt": "    noon = height",
    "input_suffix": "\n    print(noon)\n",
    "n_predict": 12,
    "n_indent": 4,
    "temperature": 0,
}
QUESTION = [{"role": "user", "content": "What is the capital of Peru?"}]


@pytest.fixture(scope="module")
def ours(granite, chat_model, tmp_path_factory):
    config = f"""server.spare_child = false
        defaults = {{ threads = 1, context = 512 }}
        models.other = {{ source = '{chat_model}' }}
        models.granite = {{ source = '{granite}', preload = true }}
    """
    with LiveServer(config, tmp_path_factory.mktemp("home")) as live:
        yield live.http


def test_infill_reads_the_other_files_and_warms_the_cache(ours):
    warming = GAP | {
        "input_prefix": "",
        "prompt": "",
        "input_suffix": "",
        "n_predict": 0,
        "response_fields": [""],
    }
    assert ours.post("/infill", json=warming).json() == {}
    reply = ours.post("/infill", json=GAP | {"n_indent": 0}).json()
    assert reply["content"].startswith("_at_noon(port)")
    assert reply["tokens_cached"] > 15


def test_a_template_that_is_applied_by_hand_gives_the_chats_answer(ours):
    prompt = ours.post("/apply-template", json={"messages": QUESTION}).json()["prompt"]
    tokens = ours.post("/tokenize", json={"content": prompt, "add_special": True}).json()["tokens"]
    assert ours.post("/detokenize", json={"tokens": tokens}).json()["content"] == prompt
    greedy = {"temperature": 0, "n_predict": 12}
    answer = ours.post("/completion", json={"prompt": tokens} | greedy).json()["content"]
    chat = ours.post("/chat/completions", json={"messages": QUESTION} | greedy).json()
    counted = ours.post("/chat/completions/input_tokens", json={"messages": QUESTION}).json()
    assert counted["input_tokens"] == chat["usage"]["prompt_tokens"] == len(tokens)
    assert "Lima" in answer and answer == chat["choices"][0]["message"]["content"]


@pytest.mark.slow
@pytest.mark.skipif(not PROGRAM, reason="needs LLAMA_SERVER")
def test_llama_server_gives_the_same_answers(ours, granite):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    theirs = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)

    def is_ready():
        with suppress(httpx.TransportError):
            return theirs.get("/health").is_success

    spelt = {"content": "<|end_of_text|> 媽 🤗", "with_pieces": True}
    greedy = {"prompt": "The capital of Peru is", "n_predict": 8, "temperature": 0, "return_tokens": True}
    with subprocess.Popen([PROGRAM, "-m", granite, "--port", str(port), "-c", "4096", "-t", "1"]) as process:
        try:
            wait_until(is_ready)
            for path, body, fields in [
                ("/tokenize", spelt, ["tokens"]),
                ("/tokenize", spelt | {"parse_special": False}, ["tokens"]),
                ("/apply-template", {"messages": QUESTION}, ["prompt"]),
                ("/completion", greedy, ["content", "tokens", "tokens_evaluated", "stop_type"]),
                ("/completion", greedy | {"stop": ["."]}, ["content", "stop_type", "stopping_word"]),
                ("/infill", GAP, ["content", "tokens_evaluated", "stop_type"]),
            ]:
                mine, other = (client.post(path, json=body).json() for client in (ours, theirs))
                assert {field: mine[field] for field in fields} == {field: other[field] for field in fields}
        finally:
            process.terminate()


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_its_own_tests_fail_only_where_the_manual_says(
    engine_source, chat_model, granite, rerank_model, tmp_path
):
    folder = engine_source / "tools/server/tests"
    models = {"chat_completion": str(chat_model), "infill": str(granite), "rerank": str(rerank_model)}
    sizes = {"blocks": 1, "width": 256, "feed_forward": 256, "heads": 2, "kv_heads": 2, "vocabulary": 512}
    tiny = Blueprint(architecture="llama", context=8192, **sizes)
    models["default"] = str(write_random(tmp_path / "tiny.gguf", tiny))
    files = ("tokenize", "infill", "rerank", "template", "completion", "chat_completion")
    tests = [
        *(f"unit/test_{name}.py" for name in files),
        *(f"unit/test_basic.py::test_server_{n}" for n in ("props", "models")),
    ]
    options = [
        "--noconftest",
        "-p",
        "no:cacheprovider",
        "-p",
        "tests.dialects.their_suite",
        "-m",
        "not slow",
        "-rA",
    ]
    env = {"THEIR_MODELS": json.dumps(models), "PYTHONPATH": os.pathsep.join(map(str, (ROOT, folder)))}
    command = [sys.executable, "-m", "pytest", "--tb=no", "--show-capture=no", *options, *tests]
    report = subprocess.run(command, cwd=folder, env=os.environ | env, capture_output=True, text=True).stdout
    listed = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/api.md").read_text()))
    assert report.count("\nPASSED") >= 90, report
    assert set(re.findall(r"^(?:FAILED|ERROR) \S+?::(\w+)", report, re.MULTILINE)) <= listed
