"""The examples that change what a model writes, or add a kind of model, are built, installed and run."""

import json
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moorage import sdk
from moorage.sdk.testing import LiveServer
from tests.conftest import CACHE
from tests.core import talk
from tests.engine.scripted import write_scripted
from tests.examples.conftest import EXAMPLES
from tests.examples.test_plugins import download
from tests.packages import install_package

WATERMARK = '[plugins.watermark]\nkey = "a secret for the tests"\nbias = 4.0\n'
ACTIONS_TEMPLATE = """{% if tools %}Tools: {{ tools|tojson }}
{% endif %}{% for message in messages %}{{ message.role }}: {{ message.content }}
{%- if message.tool_calls %}<actions>
{% for call in message.tool_calls %}<action tool="{{ call.function.name }}">
{% for key, value in call.function.arguments|items %}<input key="{{ key }}">{{ value }}</input>
{% endfor %}</action>
{% endfor %}</actions>{% endif %}

{% endfor %}assistant:"""
ACTIONS_REPLY = [
    *("<act", "ions>\n<action to", 'ol="get_', 'tide">\n<input key="port">Os', "lo</in"),
    *('put>\n<input key="days">', "2</input>\n</action", ">\n</actions>"),
]


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    for name in ("banned-phrases", "watermark", "tool-syntax"):
        env = install_package(EXAMPLES / name, site)
    return env


@pytest.fixture(scope="module")
def server(env, chat_model, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    actions = write_scripted(home / "actions.gguf", ACTIONS_TEMPLATE, ACTIONS_REPLY)
    split = write_scripted(
        home / "split.gguf", ACTIONS_TEMPLATE, ["Pa", "<pause>", "ris"], controls=["<pause>"]
    )
    config = f"""{talk.LEAN}{WATERMARK}
[defaults]
context = 512
threads = 1
options = {{ temperature = 0 }}
[models]
smol.source = "{chat_model}"
actions.source = "{actions}"
split.source = "{split}"
"""
    with LiveServer(config, home, env) as server:
        yield server


def answer(server, model, prompt, tokens, **fields):
    body = talk.body(model, prompt) | {"max_tokens": tokens} | fields
    return server.http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]


@pytest.mark.parametrize("name", ["banned-phrases", "watermark", "tool-syntax"])
def test_the_example_keeps_the_contract_of_its_hooks(name, env, conforms):
    conforms(name, talk.LEAN + WATERMARK + talk.TOY_ONLY, env)


def test_a_trained_model_cannot_write_a_banned_phrase(server):
    question = "What is the capital of France?"
    assert "is Paris" in answer(server, "smol", question, 12)["content"]
    text = answer(server, "smol", question, 12, banned_phrases=["Paris", "of France is"])["content"]
    assert text and "Paris" not in text and "of France is" not in text


def test_a_control_token_does_not_hide_a_banned_phrase(server):
    assert answer(server, "split", "Go.", 3)["content"] == "Paris"
    text = answer(server, "split", "Go.", 3, banned_phrases=["Paris"])["content"]
    assert text.startswith("Pa") and "Paris" not in text


@pytest.fixture(scope="module")
def banned_phrases():
    return SimpleNamespace(**runpy.run_path(EXAMPLES / "banned-phrases" / "moorage_banned_phrases.py"))


class ListTokenizer:
    def __init__(self, pieces):
        self.vocabulary, self.piece = sdk.Vocabulary(size=len(pieces)), pieces.__getitem__


@given(
    pieces=st.lists(st.lists(st.sampled_from("abé".encode()), max_size=4).map(bytes), min_size=1),
    phrases=st.lists(st.text("abé", min_size=1, max_size=4), min_size=1, max_size=3),
    random=st.randoms(),
)
def test_only_the_tokens_that_would_complete_a_phrase_are_banned(banned_phrases, pieces, phrases, random):
    pieces = [*pieces, b"a", b"b", b"\xc3", b"\xa9", b" "]
    process = banned_phrases.moorage_logits_processor(banned_phrases.Fields(phrases), ListTokenizer(pieces))
    tokens = []
    for _ in range(20):
        logits = np.zeros(len(pieces), np.float32)
        process(list(tokens), logits)
        reply = b"".join(pieces[token] for token in tokens)
        completes = [any(phrase.encode() in reply + piece for phrase in phrases) for piece in pieces]
        assert np.isinf(logits).tolist() == completes
        tokens.append(random.choice(np.flatnonzero(logits == 0).tolist()))


def test_the_detector_tells_a_watermarked_reply_from_other_text(server):
    def detect(text):
        return server.http.post("/watermark/detect", json={"model": "smol", "text": text})

    reply = answer(server, "smol", "Tell me a story about a harbour.", 60, temperature=0.8, seed=1)["content"]
    assert detect(reply).json()["z_score"] > 4
    for text in (json.__doc__, "the boat " * 500):
        assert detect(text).json()["z_score"] < 4
    assert detect("a").status_code == 400


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_calls_in_the_new_syntax_are_parsed(server, choice):
    schema = {"type": "object", "properties": {"port": {"type": "string"}, "days": {"type": "integer"}}}
    tools = [{"type": "function", "function": {"name": "get_tide", "parameters": schema}}]
    message = answer(server, "actions", "When is high tide?", 100, tools=tools, tool_choice=choice)
    (call,) = message["tool_calls"]
    assert call["function"]["name"] == "get_tide"
    assert json.loads(call["function"]["arguments"]) == {"port": "Oslo", "days": 2}


@pytest.fixture
def whisper_env(tmp_path):
    """The example, with its dependencies in the cache, so that torch stays out of Moorage's environment."""
    folder, example = CACHE / "whisper", EXAMPLES / "whisper"
    if not folder.exists():
        project = tomllib.loads((example / "pyproject.toml").read_text())["project"]
        partial = folder.with_suffix(".partial")
        install = [sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable]
        subprocess.run([*install, "--target", partial, *project["dependencies"]], check=True)
        partial.rename(folder)
    return {"PYTHONPATH": f"{install_package(example, tmp_path / 'site')['PYTHONPATH']}:{folder}"}


@pytest.mark.slow
def test_whisper_is_proved_planned_and_evicted_like_any_model(
    whisper_env, serve, conforms, tools, chat_model
):
    speak = [tools("espeak-ng"), "--stdout", "-s", "130", "The weather is very good today."]
    speech = subprocess.run(speak, capture_output=True, check=True).stdout
    folder = download("openai/whisper-tiny", "*.json", "*.safetensors")
    config = f"""{talk.LEAN}max_loaded_models = 1
[defaults]
threads = 1
[models]
whisper.source = "{folder}/model.safetensors"
smol = {{ source = "{chat_model}", context = 256 }}
"""
    conforms("whisper", config, whisper_env, model="whisper")
    server = serve(config, whisper_env)
    client = openai.OpenAI(base_url=str(server.http.base_url.join("/v1")), api_key="none", max_retries=0)

    def transcribe(audio, **fields):
        return client.audio.transcriptions.create(model="whisper", file=("speech.wav", audio), **fields).text

    (planned,) = json.loads(server.cli("plan", "whisper", "--json").stdout)["devices"]
    with pytest.raises(openai.BadRequestError, match="cannot be decoded"):
        transcribe(b"This is not audio.")
    with pytest.raises(openai.BadRequestError, match="that language"):
        transcribe(speech, language="xx")
    assert "very good today" in transcribe(speech, language="en")
    (placed,) = talk.loaded(server)["whisper"]["placement"]["devices"]
    assert placed["weights_bytes"] == pytest.approx(planned["weights_bytes"], rel=0.01)
    assert "libtorch" in Path(f"/proc/{talk.loaded(server)['whisper']['pid']}/maps").read_text()
    assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()
    assert talk.problem_codes(server) == set()

    answer(server, "smol", "Hello.", 1)
    assert list(talk.loaded(server)) == ["smol"]
