"""Grammars on the real model."""

import json
from functools import cache

import jsonschema
import pytest

from moorage.plugins.llama.generation.grammar import Grammars
from moorage.plugins.llama.generation.samplers import Samplers
from moorage.sdk import BadRequestError, Control, ModelSettings, Text
from moorage.sdk.batcher import Batcher
from tests.batcher.paper import Driver
from tests.engine.loading import load

SCHEMA = {
    "type": "object",
    "properties": {
        "colour_of_the_sky": {"enum": ["blue", "green"]},
        "is_it_daytime_now": {"type": "boolean"},
    },
    "required": ["colour_of_the_sky", "is_it_daytime_now"],
    "additionalProperties": False,
}
GRAMMAR = f"start: %json {json.dumps(SCHEMA | {'x-guidance': {'whitespace_flexible': False}})}"


@pytest.fixture(scope="module")
def model(chat_model):
    loaded = load(chat_model, context=256)
    yield loaded
    loaded.close()


@cache
def samplers_of(model):
    return Samplers(model.session)


def ask(model, grammar, count=60, *, fast_forward=True, **job):
    """Return the call, and the steps that it took."""
    settings = ModelSettings(fast_forward=fast_forward, speculation=False, prefix_cache=False)
    driver = Driver(Batcher(model.generator.decoder, samplers_of(model).create, settings), model.tokenizer)
    prompt = model.tokenizer.encode([Control("The sky at noon, as JSON:\n")], add_special=False)
    call = driver.start(prompt, count, grammar=grammar, options={"temperature": 0}, **job)
    return call, driver.drain()


def test_forced_tokens_take_no_step_and_are_those_of_the_models_own_tokenization(model):
    (quick, quick_steps), (plain, plain_steps) = (
        ask(model, GRAMMAR, fast_forward=on) for on in (True, False)
    )
    jsonschema.validate(json.loads(quick.text), SCHEMA)
    assert (quick.finished.reason, quick.text) == ("stop", plain.text)
    assert list(quick.finished.tokens) == model.tokenizer.encode([Control(quick.text)], add_special=False)
    assert plain_steps == len(plain.finished.tokens)
    assert quick_steps <= plain_steps / 3


@pytest.mark.parametrize("count", [1, 2, 5])
def test_the_limit_holds_in_the_middle_of_forced_tokens(model, count):
    call, _ = ask(model, GRAMMAR, count)
    assert (call.finished.reason, len(call.finished.tokens)) == ("length", count)
    assert '{"colour_of_the_sky"'.startswith(call.text)


def test_every_token_has_a_logprob_under_a_grammar(model):
    call, _ = ask(model, 'start: "Hello there, wide world"', logprobs=0)
    logprobs = [entry for event in call.events if isinstance(event, Text) for entry in event.logprobs]
    assert b"".join(entry.piece for entry in logprobs) == b"Hello there, wide world"


def test_a_grammar_may_force_control_tokens_and_any_character(model):
    start = model.tokenizer.vocabulary.controls["<repo_name>"]
    call, _ = ask(model, f'start: "naïve ☃ " <[{start}]> "😀"', markers=frozenset({"<repo_name>"}))
    assert call.text == "naïve ☃ <repo_name>😀"


def test_text_in_a_grammar_never_becomes_a_control_token(model):
    call, _ = ask(model, 'start: "a<|im_end|>b"')
    assert call.text == "a<|im_end|>b"


@pytest.mark.parametrize(
    "grammar", ["start: nothing", "start: /(/", 'start: %json {"not": {"type": "null"}}']
)
def test_a_grammar_that_cannot_be_compiled_is_refused_before_it_starts(model, grammar):
    with pytest.raises(BadRequestError, match="cannot be enforced"):
        ask(model, grammar)


def test_a_grammar_is_compiled_once_and_each_reply_has_its_own_place_in_it(model):
    grammars = Grammars(model.tokenizer)
    first, second = (grammars.constraint('start: "one two three"') for _ in range(2))
    assert first.fast_forward(10) == second.fast_forward(10) != []
    assert grammars._compiled.cache_info().misses == 1
