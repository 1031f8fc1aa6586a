"""Plugins that change the logits, in a real server with the real engine on a tiny model."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from moorage.sdk import testing
from moorage.sdk.testing import LiveServer, install_plugin, wait_until
from tests.batcher.tiny import write_tiny
from tests.core import talk
from tests.toy import Toy

SPELLER = """
import sys, time

import numpy as np
from msgspec import Struct

from moorage import sdk


class Fields(Struct):
    spell: str = ""
    fault: str = ""


manifest = sdk.Manifest(request_fields=Fields)


def refuse(_):
    raise sdk.ForbiddenError(ValueError("Not that \\ud800."), token=np.int64(1))


def panic(_):
    raise BaseException("as a Rust extension does")


FAULTS = {
    "raise": lambda _: 1 / 0,
    "exit": lambda _: sys.exit(3),
    "panic": panic,
    "hang": lambda _: time.sleep(1000),
    "nan": lambda logits: logits.put(9, np.nan),
    "ban": lambda logits: logits.fill(-np.inf),
    "return": lambda logits: logits + 1,
    "refuse": refuse,
}


@sdk.hookimpl
def moorage_logits_processor(fields, tokenizer):
    if fields.fault == "early":
        sys.exit(3)
    if fields.fault:
        return lambda tokens, logits: FAULTS[fields.fault](logits) if len(tokens) == 3 else None
    if not fields.spell:
        return None
    by_piece = {tokenizer.piece(token): token for token in range(tokenizer.vocabulary.size)}
    wanted = [*(by_piece[bytes([byte])] for byte in fields.spell.encode()), min(tokenizer.vocabulary.ends)]
    calls = []

    def process(tokens, logits):
        assert tokens == wanted[: len(calls)], "it is called once for each token, with the reply so far"
        calls.append(tokens)
        logits.fill(-np.inf)
        logits[wanted[len(tokens)]] = np.inf
        tokens.clear()  # which must not reach the reply

    return process
"""
MARK = """
from moorage import sdk


class Settings(sdk.Settings):
    letter: str = "a"


manifest = sdk.Manifest(settings=Settings)


@sdk.hookimpl
def moorage_logits_processor(fields, request, config, model):
    assert fields is None
    token = 3 + ord(config.plugin_settings("mark", Settings).letter)
    if request.input.text.startswith("mark"):
        return lambda tokens, logits: logits.put(token, 1000)
"""
SCHEMA = {"type": "object", "properties": {"answer": {"enum": ["yes", "no"]}}, "required": ["answer"]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    toy = Toy(tmp_path_factory.mktemp("plugins"))
    echo = Path(testing.__file__).with_name("_echo.py").read_text()
    for name, source in {"speller": SPELLER, "mark": MARK, "echo": echo}.items():
        install_plugin(toy.folder, name, source)
    source = json.dumps(str(write_tiny(toy.folder / "tiny.gguf", "full")))
    tiny = f'[models.tiny]\nsource = {source}\nplacement = "cpu"\ncontext = 512\nthreads = 1\n'
    config = f'{talk.LEAN}stall_timeout = 8\n{tiny}{toy.model("toy")}[plugins.mark]\nletter = "m"\n'
    with LiveServer(config, toy.folder / "home", toy.env) as server:
        yield server


def complete(server, prompt="hi", model="tiny", **fields):
    body = {"model": model, "prompt": prompt, "max_tokens": 400} | fields
    return server.http.post("/v1/completions", json=body)


def texts(reply):
    assert reply.status_code == 200, reply.text
    return [choice["text"] for choice in reply.json()["choices"]]


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 0.1}, {"top_p": 1, "seed": 1}])
def test_each_choice_follows_its_own_processor(server, options):
    assert texts(complete(server, spell="ahoy " * 9, n=3, **options)) == ["ahoy " * 9] * 3


def test_logprobs_stay_the_models_own(server):
    plain, spelt = (complete(server, max_tokens=1, logprobs=2, spell=spell) for spell in ("", "x"))
    before, after = (reply.json()["choices"][0]["logprobs"] for reply in (plain, spelt))
    assert after["tokens"] == ["x"] and after["token_logprobs"][0] < -1
    assert sorted(after["top_logprobs"][0].values())[-2:] == sorted(before["top_logprobs"][0].values())[-2:]


def test_it_sees_the_tokens_that_a_grammar_leaves_no_choice_about(server):
    assert texts(complete(server, spell='{"answer":"no"}', json_schema=SCHEMA)) == ['{"answer":"no"}']


def test_a_plugin_that_bans_all_that_the_grammar_allows_is_named(server):
    reply = complete(server, spell='{"answer":"maybe"}', json_schema=SCHEMA)
    assert reply.status_code == 400
    assert 'Plugin "speller" banned every token that the request allows' in reply.json()["error"]["message"]


def test_replies_that_are_preempted_resume_with_their_processors(server):
    def overlapped():
        """Two of these replies overflow the context, but a quick one may end before the next starts."""
        assert texts(complete(server, spell="keel " * 75, n=8)) == ["keel " * 75] * 8
        return "request_suspended" in [warning["code"] for warning in talk.status(server)["warnings"]]

    assert wait_until(overlapped)


@pytest.mark.parametrize(
    ("fault", "status", "cause"),
    [
        ("early", 500, 'Plugin "speller" failed in moorage_logits_processor.'),
        ("raise", 500, 'Plugin "speller" failed in moorage_logits_processor.'),
        ("exit", 500, 'Plugin "speller" failed in moorage_logits_processor.'),
        ("panic", 500, 'Plugin "speller" failed in moorage_logits_processor.'),
        ("hang", 500, 'Plugin "speller" took over 2 s for one token.'),
        ("nan", 500, 'Plugin "speller" set a logit to NaN.'),
        ("ban", 500, 'Plugin "speller" banned every token.'),
        ("return", 500, 'Plugin "speller" returned a value.'),
        ("refuse", 403, "Not that ?."),
    ],
)
def test_a_fault_fails_its_own_request_only(server, fault, status, cause):
    texts(complete(server, max_tokens=1))
    runner = talk.loaded(server)["tiny"]["pid"]
    with ThreadPoolExecutor() as threads:
        neighbour = threads.submit(complete, server, spell="steady " * 50)
        failed = complete(server, fault=fault, temperature=0)
    assert failed.status_code == status and failed.json()["error"]["message"].startswith(cause)
    assert texts(neighbour.result()) == ["steady " * 50]
    assert talk.loaded(server)["tiny"]["pid"] == runner
    if fault == "raise":
        assert "ZeroDivisionError" in server.log("child_raised")[-1]["exception"]


def test_it_needs_no_field_and_follows_a_reload_of_its_settings(server):
    assert texts(complete(server, "mark", max_tokens=4)) == ["mmmm"]
    server.config_path.write_text(server.config_path.read_text().replace('"m"', '"w"'))
    server.process.send_signal(signal.SIGHUP)
    server.wait_for("config_reloaded")
    assert texts(complete(server, "mark", max_tokens=4)) == ["wwww"]


@pytest.mark.parametrize("model", ["toy", "echo"], ids=["another engine", "an external model"])
def test_a_model_that_cannot_apply_a_processor_says_so(server, model):
    refused = complete(server, model=model, spell="ahoy").json()["error"]
    assert refused["param"] == "spell" and 'plugin "speller" cannot change them' in refused["message"]
    warned = complete(server, "mark", model=model)
    assert texts(warned) == ["mark"] and "does not expose its logits" in str(warned.headers)


def test_another_engine_gives_no_warning_where_every_plugin_passes(server):
    assert "logits" not in str(complete(server, model="toy").headers)


def test_a_plugin_that_fails_to_load_in_the_runner_is_not_skipped(serve, toy):
    install_plugin(toy.folder, "mark", MARK)
    server = serve(talk.LEAN + toy.model("m") + talk.TOY_ONLY, toy.env)
    install_plugin(toy.folder, "mark", "1 / 0")
    assert 'Plugin "mark" did not load in the runner' in talk.chat(server, "m", "hi")[-1]["cause"]
