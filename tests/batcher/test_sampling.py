"""The samplers draw from the distribution that the options describe."""

import ctypes
from collections import Counter

import numpy as np
import pytest

from moorage.plugins.llama.bindings.native import llama
from moorage.plugins.llama.generation.dry import Dry
from moorage.plugins.llama.generation.gumbel import gumbel_noise
from moorage.plugins.llama.generation.penalties import Penalties
from moorage.plugins.llama.generation.sampler_chain import SamplerChain, top_k_candidates
from moorage.plugins.llama.generation.samplers import LlamaSampler
from moorage.plugins.llama.generation.sampling_params import SamplingParams, model_defaults
from moorage.sdk import BadRequestError, MoorageError, Options
from tests.batcher.paper import Driver
from tests.batcher.tiny import write_tiny
from tests.engine.loading import load

VOCABULARY = 4099
CHANCES = {4098: 0.4, 7: 0.3, 2055: 0.15, 1234: 0.1, 0: 0.05}
"""One lies in the tail that the groups leave over, and two share a group."""


def logits_of(chances=CHANCES):
    logits = np.random.default_rng(0).normal(-30, 1, VOCABULARY).astype(np.float32)
    logits[list(chances)] = np.log(list(chances.values()))
    return logits


def natively(links, logits):
    """Run llama.cpp's samplers over the whole vocabulary, as its own server does."""
    data = (llama.llama_token_data * len(logits))(
        *((token, logit, 0) for token, logit in enumerate(logits.tolist()))
    )
    array = llama.llama_token_data_array(data, len(logits), -1, False)
    for sampler in links:
        llama.llama_sampler_apply(sampler, ctypes.byref(array))
    return data, array.size


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [0.4, 0.3, 0.15, 0.1, 0.05]),
        ({"top_k": 0}, [0.4, 0.3, 0.15, 0.1, 0.05]),
        ({"top_k": 3}, [0.4, 0.3, 0.15, 0, 0]),
        ({"top_p": 0.6}, [0.4, 0.3, 0, 0, 0]),
        ({"min_p": 0.2}, [0.4, 0.3, 0.15, 0.1, 0]),
        ({"typical_p": 0.25}, [0, 1, 0, 0, 0]),
        ({"xtc_probability": 1, "xtc_threshold": 0.2}, [0, 0.3, 0.15, 0.1, 0.05]),
        ({"temperature": 0.5}, [0.16, 0.09, 0.0225, 0.01, 0.0025]),
        ({"temperature": 0}, [1, 0, 0, 0, 0]),
        ({"mirostat": 2, "mirostat_tau": 1.0, "mirostat_eta": 0}, [0.4, 0.3, 0, 0, 0]),
    ],
)
def test_draws_follow_the_options(options, weights):
    sampler = LlamaSampler(
        SamplingParams(**{"temperature": 1, "top_p": 1, "seed": 1} | options), VOCABULARY, {}
    )
    draws, logits = 600, logits_of()
    counts = Counter(sampler.sample(logits) for _ in range(draws))
    assert {token for token, weight in zip(CHANCES, weights, strict=True) if weight > 0.02} <= set(counts)
    assert set(counts) <= {token for token, weight in zip(CHANCES, weights, strict=True) if weight}
    shares = [counts[token] / draws for token in CHANCES]
    assert shares == pytest.approx(np.array(weights) / sum(weights), abs=0.06)


def test_narrowing_the_vocabulary_first_leaves_the_tokens_that_the_engine_alone_would():
    chain = SamplerChain(SamplingParams(seed=5), 32_000)
    links = [llama.llama_sampler_init_top_k(40), llama.llama_sampler_init_top_p(0.9, 1)]
    for logits in np.random.default_rng(1).normal(0, 2, (30, 32_000)).astype(np.float32):
        data, size = natively(links, logits)
        assert chain.shortlist(logits).tolist() == [entry.id for entry in data[:size]]
        assert len(top_k_candidates(logits, 40)) < 60


def test_the_noise_is_independent_between_positions_seeds_and_neighbouring_tokens():
    """A Gumbel variable has the mean 0.577 and the variance 1.645."""
    tokens = np.arange(50_000)
    rows = np.array([gumbel_noise(seed, draw, tokens) for seed in (0, 1) for draw in (2, 3, 4)])
    assert (rows.mean(), rows.var()) == pytest.approx((0.577, 1.645), abs=0.02)
    correlations = np.corrcoef([*rows[:, 1:], rows[0, :-1]])
    assert np.abs(correlations - np.eye(7)).max() < 0.02


@pytest.mark.parametrize("last_n", [1, 8, -1])
def test_penalties_are_the_engines(last_n):
    random = np.random.default_rng(2)
    prompt, reply = random.integers(0, 12, 20).tolist(), random.integers(0, 12, 70).tolist()
    params = SamplingParams(
        repeat_last_n=last_n, repeat_penalty=1.3, presence_penalty=0.4, frequency_penalty=0.2
    )
    ours = Penalties(params, prompt, context=100)
    theirs = llama.llama_sampler_init_penalties(16, last_n % 101, 1.3, 0.2, 0.4)
    for token in prompt:
        llama.llama_sampler_accept(theirs, token)
    for token in reply:
        logits = random.normal(0, 3, 16).astype(np.float32)
        data, _ = natively([theirs], logits)
        ours.apply(logits)
        assert logits == pytest.approx([entry.logit for entry in data], abs=1e-4)
        ours.record([token])
        llama.llama_sampler_accept(theirs, token)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_logits_that_are_no_numbers_give_an_error_and_not_a_token(temperature, value):
    sampler = LlamaSampler(SamplingParams(temperature=temperature), VOCABULARY, {})
    with pytest.raises(MoorageError, match="no usable number"):
        sampler.sample(np.full(VOCABULARY, value, np.float32))


@pytest.mark.parametrize("mirostat", [0, 1, 2])
@pytest.mark.parametrize("temperature", [1e-6, 1e-38, 1e-44])
def test_a_vanishing_temperature_picks_the_likeliest_token(temperature, mirostat):
    sampler = LlamaSampler(SamplingParams(temperature=temperature, mirostat=mirostat, seed=1), VOCABULARY, {})
    assert sampler.sample(logits_of() + 20) == 4098


def test_a_vanishing_repeat_penalty_picks_the_likeliest_repeated_token():
    params = SamplingParams(repeat_penalty=1e-45, seed=1)
    sampler = LlamaSampler(params, VOCABULARY, {}, [Penalties(params, [0, 2055], context=100)])
    assert sampler.sample(logits_of() + 20) == 2055


@pytest.mark.parametrize("seed", [0, 2**32 - 1, -7, 2**63 - 1])
def test_any_seed_but_minus_one_repeats(seed):
    def draws(seed):
        sampler = LlamaSampler(SamplingParams(seed=seed), VOCABULARY, {})
        return [sampler.sample(logits_of()) for _ in range(30)]

    assert draws(seed) == draws(seed) != draws(-1)


def test_the_request_wins_over_the_model_and_that_over_the_defaults():
    metadata = {
        "general.sampling.temp": "0.600000",
        "general.sampling.top_k": "20",
        "general.sampling.min_p": "7",
    }
    assert model_defaults(metadata).overridden_by(Options(top_k=0)) == SamplingParams(
        temperature=0.6, top_k=0
    )


@pytest.fixture
def serve_tiny(tmp_path):
    models = []

    def open_model(metadata=None, **settings):
        path = write_tiny(tmp_path / f"{len(models)}.gguf", "full", metadata)
        models.append(load(path, kv_cache="f32", flash_attention=False, **settings))
        return Driver(models[-1].generator, models[-1].tokenizer)

    yield open_model
    for model in models:
        model.close()


def test_the_files_own_sampling_and_suppressed_tokens_are_used(serve_tiny):
    greedy = serve_tiny().run([1, 50], 1, options={"temperature": 0}).finished.tokens
    assert {serve_tiny({"general.sampling.top_k": 1}).run([1, 50], 1).finished.tokens for _ in range(4)} == {
        greedy
    }
    muted = serve_tiny({"tokenizer.ggml.suppress_tokens": list(greedy)})
    assert muted.run([1, 50], 1, options={"temperature": 0}).finished.tokens != greedy


def test_logit_bias_steers_and_a_token_that_does_not_exist_is_refused(serve_tiny):
    driver = serve_tiny()
    assert driver.run([1], 3, options={"logit_bias": {3 + ord("x"): 100}}).text == "xxx"
    with pytest.raises(BadRequestError, match="token 259"):
        driver.start([1], options={"logit_bias": {259: 1}})


def test_speculation_changes_no_draw(serve_tiny):
    """Two tokens are favoured, so that drafts are often made and often rejected."""
    options = {"seed": 3, "temperature": 4, "top_k": 2, "top_p": 1, "logit_bias": {10: 60, 11: 52}}
    drafting, plain = serve_tiny(), serve_tiny(speculation=False)
    assert (
        drafting.run([1], 300, options=options).finished.tokens
        == plain.run([1], 300, options=options).finished.tokens
    )
    assert 20 < drafting.batcher.speculator.accepted < drafting.batcher.speculator.drafted


def test_a_preempted_job_keeps_its_sampler_and_grammar(serve_tiny):
    job = {"options": {"seed": 4, "repeat_penalty": 1.2}, "grammar": "start: /[a-z]{100}[0-9]{100}/"}
    driver = serve_tiny(context=256)
    calls = [driver.start([1], None, scope=scope, **job) for scope in "ab"]
    driver.drain()
    assert [call.warnings for call in calls] == [[], ["request_suspended"]]
    assert calls[0].text == calls[1].text
    assert calls[1].text[:100].isalpha() and calls[1].text[100:].isdigit() and len(calls[1].text) == 200


def test_dry_penalises_the_token_that_would_extend_a_repeat_by_its_length(tmp_path):
    loaded = load(write_tiny(tmp_path / "tiny.gguf", "full"))
    params = SamplingParams(dry_multiplier=0.8, dry_sequence_breakers=())
    dry = Dry(params, [10, 11, 12, 13, 14, 20, 10], 512, loaded.session.vocab)
    dry.record([11, 12, 13])
    logits = np.zeros(259, np.float32)
    dry.apply(logits)
    assert {token: logits[token] for token in logits.nonzero()[0]} == {14: pytest.approx(-0.8 * 1.75**2)}
    loaded.close()
