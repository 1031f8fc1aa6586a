"""On the real engine, each technique gives the logits that decoding plainly gives.

Replies are scripted, so that both runs see the same tokens whatever the rounding.
"""

import random
from itertools import islice

import numpy as np
import pytest
from msgspec import structs

from moorage.plugins.llama.generation.decoder import LlamaDecoder
from moorage.plugins.llama.generation.mtp import MtpDrafter
from moorage.plugins.llama.generation.prefix_files import PrefixFiles
from moorage.sdk import ModelSettings, Plain
from moorage.sdk.batcher import Batcher, Span
from moorage.sdk.batcher._logprobs import log_softmax
from tests.batcher.paper import Driver
from tests.batcher.tiny import KINDS, write_tiny
from tests.engine.loading import load

CONTEXT = 768
PLAIN = {"prefix_cache": False, "speculation": False, "fast_forward": False}


class Scripted:
    """Says its script, and keeps the logits that it saw at each length. Every fourth token is forced."""

    complete = repeatable = False
    gumbel = None

    def __init__(self, job, script):
        self.history, self.script = list(job.prompt), iter(script)
        self.seen = {}

    def sample(self, logits):
        self.seen[len(self.history)] = logits.copy()
        self.history.append(next(self.script))
        return self.history[-1]

    def fast_forward(self, limit):
        if len(self.history) % 4:
            return []
        self.history.append(next(self.script))
        return self.history[-1:]


class Reckless(MtpDrafter):
    """A random head is never right, and would soon be left alone. This one always drafts."""

    def propose(self, sequence, tokens, limit, price):
        drafted = []
        for logits in islice(self.predict(sequence, tokens, drafted), min(limit, 2)):
            drafted.append(int(logits.argmax()))
        return drafted


class Trial(Driver):
    def __init__(self, subject, decoder=None, draft=None, **settings):
        decoder = decoder or LlamaDecoder(subject.loaded.session)
        for sequence in range(decoder.traits.sequences):
            decoder.clear(sequence)
        if decoder.head and settings.get("speculation", True):
            draft = draft or Reckless(decoder.head, decoder.length, 0.01)
        self.subject, self.samplers, self.script = subject, [], None
        super().__init__(
            Batcher(decoder, self._sampler, ModelSettings(**settings), draft=draft),
            subject.loaded.tokenizer,
        )

    def _sampler(self, job):
        self.samplers.append(Scripted(job, self.script))
        return self.samplers[-1]

    def say(self, prompt, script, **job):
        self.script = script
        return self.start(prompt, len(script), **job)

    def said(self, prompt, script, **job):
        call = self.say(prompt, script, **job)
        self.drain()
        return call

    def error(self):
        """The largest difference from decoding each job alone, from nothing, with every technique off."""
        errors = []
        for sampler in self.samplers:
            first = min(sampler.seen)
            plain = Trial(self.subject, **PLAIN)
            plain.said(sampler.history[:first], sampler.history[first:])
            errors += [
                self.subject.distance(row, plain.samplers[0].seen[at]) for at, row in sampler.seen.items()
            ]
        return max(errors)


def eager(session):
    """A decoder on which drafting is nearly free."""
    decoder = LlamaDecoder(session)
    decoder.traits = structs.replace(decoder.traits, step_cost=0.01, token_cost=0.01)
    return decoder


def on_either_kernel(session):
    decoder = LlamaDecoder(session)
    decoder.uses_plain = lambda size: size % 2 == 1
    return decoder


class Tiny:
    """In f32 throughout, rounding is far below what a wrong cache does."""

    tolerance = 5e-3

    def __init__(self, path, kind):
        self.kind, self.path = kind, path
        self.loaded = self.load()

    def load(self):
        return load(
            self.path,
            context=CONTEXT,
            parallel=3,
            batch=64,
            kv_cache="f32",
            flash_attention=False,
            kernels="engine",
        )

    def text(self, seed, count):
        return np.random.default_rng(seed).integers(3, 259, count).tolist()

    def distance(self, first, second):
        return float(np.abs(first - second).max())


class Exact(Tiny):
    """On Moorage's kernels, not a bit may differ."""

    tolerance = np.finfo(np.float32).smallest_subnormal

    def load(self):
        return load(self.path, context=CONTEXT, parallel=3, batch=64, kernels="moorage")


@pytest.fixture(
    scope="module",
    params=[*((Tiny, kind) for kind in KINDS), *((Exact, kind) for kind in KINDS)],
    ids=lambda param: f"{param[0].__name__}-{param[1]}",
)
def tiny(request, tmp_path_factory):
    subject_class, kind = request.param
    subject = subject_class(write_tiny(tmp_path_factory.mktemp("tiny") / "model.gguf", kind), kind)
    yield subject
    subject.loaded.close()


def test_the_kind_of_memory_is_recognised(tiny):
    memory = LlamaDecoder(tiny.loaded.session).traits.memory
    assert memory == {"hybrid": "recurrent", "mtp": "recurrent"}.get(tiny.kind, tiny.kind)


def test_sequences_forked_from_one_prefix(tiny):
    trial = Trial(tiny)
    calls = [
        trial.say(tiny.text(0, 400) + tiny.text(seed, 20), tiny.text(seed + 9, 80)) for seed in (1, 2, 3)
    ]
    trial.drain()
    assert [(call.cached, call.warnings) for call in calls] == [(0, []), (400, []), (400, [])]
    assert trial.error() < tiny.tolerance


def test_a_prompt_that_departs_early_from_a_long_sequence(tiny):
    trial = Trial(tiny)
    trial.said(tiny.text(0, 600), tiny.text(1, 5))
    *_, last = (trial.said(tiny.text(0, 600)[:100] + tiny.text(seed, 50), tiny.text(4, 5)) for seed in (2, 3))
    assert last.cached == 100
    assert trial.error() < tiny.tolerance


def test_the_same_prompt_again_after_a_long_reply(tiny):
    trial = Trial(tiny)
    _, again = (trial.said(tiny.text(0, 100), tiny.text(seed, count)) for seed, count in [(1, 500), (2, 5)])
    assert again.cached >= 92
    assert trial.error() < tiny.tolerance


def test_conversations_that_come_back_from_ram(tiny):
    trial = Trial(tiny)
    prompts = [tiny.text(seed, 120) for seed in range(5)]
    for turn in range(3):
        calls = [trial.said(prompt, tiny.text(10 + turn, 5)) for prompt in prompts]
        assert not turn or all(len(call.prompt) - call.cached == 21 for call in calls)
        prompts = [[*call.prompt, *call.finished.tokens, *tiny.text(20 + turn, 20)] for call in calls]
    assert trial.error() < tiny.tolerance


def test_prefixes_that_outlive_a_resize(tiny):
    resized = type(tiny)(tiny.path, tiny.kind)
    before = Trial(resized)
    first = before.said(tiny.text(0, 300), tiny.text(1, 5))
    host_cache = before.batcher.swap_out()
    resized.loaded.resize(2 * CONTEXT)
    trial = Trial(resized)
    for entry in host_cache:
        trial.batcher.cache.host_cache.add(entry)
    assert (
        trial.said([*first.prompt, *first.finished.tokens, *tiny.text(2, 500)], tiny.text(3, 5)).cached == 304
    )
    assert trial.error() < tiny.tolerance
    resized.loaded.close()


def test_running_replies_that_move_to_a_larger_context(tiny):
    resized = type(tiny)(tiny.path, tiny.kind)
    trial = Trial(resized)
    for seed in (1, 2):
        trial.say(tiny.text(0, 200) + tiny.text(seed, 50), tiny.text(seed + 9, 40))
    for _ in range(20):
        trial.step()
    trial.batcher.swap_out()
    resized.loaded.resize(2 * CONTEXT)
    trial.batcher.move_to(LlamaDecoder(resized.loaded.session))
    assert trial.drain() <= 40
    assert trial.error() < tiny.tolerance
    resized.loaded.close()


@pytest.mark.parametrize("disk", [0, 2**30])
def test_prefixes_that_have_been_through_a_file(tiny, tmp_path, disk):
    files, memory = PrefixFiles("same", tmp_path / "prefixes", disk), str(tmp_path / "memory")
    before = Trial(tiny)
    first = before.said(tiny.text(0, 300), tiny.text(1, 5))
    files.save(list(before.batcher.swap_out()), memory)
    trial = Trial(tiny)
    for entry in files.load(memory):
        trial.batcher.cache.host_cache.add(entry)
    assert (
        trial.said([*first.prompt, *first.finished.tokens, *tiny.text(2, 50)], tiny.text(3, 5)).cached == 304
    )
    assert trial.error() < tiny.tolerance
    assert PrefixFiles("other", tmp_path / "prefixes", disk).load(memory) == []


def test_a_loaded_model_keeps_its_prefixes_through_a_resize(tmp_path):
    loaded = load(write_tiny(tmp_path / "model.gguf", "full"))
    prompt = list(range(3, 200))
    Driver(loaded.generator, loaded.tokenizer).run(prompt, 1)
    loaded.resize(1024)
    assert Driver(loaded.generator, loaded.tokenizer).run([*prompt, 7], 1).cached == len(prompt)
    loaded.close()


def test_jobs_that_are_preempted_and_resumed(tiny):
    trial = Trial(tiny)
    calls = [trial.say(tiny.text(seed, 200), tiny.text(seed + 9, 220)) for seed in range(3)]
    trial.drain()
    # A model with no attention has no KV cache to fill.
    assert any(call.warnings for call in calls) == (tiny.kind != "recurrent")
    assert trial.error() < tiny.tolerance


def test_draft_tokens_that_are_accepted_and_rolled_back(tiny):
    trial = Trial(tiny, eager(tiny.loaded.session))
    for seed in range(2):
        passage = tiny.text(seed, 180)
        trial.say(passage, [*passage[:70], 5, *passage[75:130], 6, *passage[131:]])
    trial.drain()
    speculator = trial.batcher.speculator
    assert 100 < speculator.accepted < speculator.drafted
    assert trial.error() < tiny.tolerance


def test_forced_tokens_among_draft_tokens(tiny):
    trial, passage = Trial(tiny, eager(tiny.loaded.session)), tiny.text(0, 100)
    trial.said(passage, [*passage[:60], 5, *passage[61:]], grammar="scripted")
    assert trial.batcher.speculator.accepted
    assert len(trial.samplers[0].seen) == 75
    assert trial.error() < tiny.tolerance


def test_either_kernel(tiny):
    trial = Trial(tiny, on_either_kernel(tiny.loaded.session))
    for seed in range(3):
        trial.say(tiny.text(seed, 50), tiny.text(seed + 9, 20))
    trial.drain()
    assert trial.error() < tiny.tolerance


def test_a_draft_model_that_is_the_model_itself_is_accepted(tiny):
    prompt, reply = tiny.text(0, 100), []
    decoder = eager(tiny.loaded.session)
    decoder.clear(0)
    decoder.decode([Span(0, prompt[:60], 0)])
    while len(reply) < 60:
        reply.append(int(decoder.decode([Span(0, reply[-1:] or prompt[60:], 1)])[0].argmax()))
    other = tiny.load()
    trial = Trial(tiny, decoder, eager(other.session))
    trial.said(prompt, reply + tiny.text(1, 10))
    other.close()
    assert 45 < trial.batcher.speculator.accepted < trial.batcher.speculator.drafted
    assert trial.error() < tiny.tolerance


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 20))])
def test_overlapping_conversations_that_branch_anywhere(tiny, seed):
    chance, trial, histories = random.Random(seed), Trial(tiny, eager(tiny.loaded.session)), [[]]
    for _ in range(9):
        earlier = chance.choice(histories)
        kept = earlier[
            : chance.choice([len(earlier), chance.randint(0, len(earlier)), -chance.randint(1, 30)])
        ]
        prompt = (kept + tiny.text(chance.randrange(99), chance.choice([1, 5, 40, 200])))[:560]
        echo = (prompt * 150)[: chance.choice([3, 30, 150])]
        script = [token if chance.random() < 0.95 else 9 for token in echo]
        trial.say(prompt, script)
        histories.append(prompt + script)
        for _ in range(chance.choice([0, 0, 1, 5, 60])):
            trial.step()
    trial.drain()
    assert [sampler.history for sampler in trial.samplers] == histories[1:]
    assert trial.error() < tiny.tolerance


def test_replies_whose_drafts_differ_in_length_each_roll_back_to_their_own_state(tmp_path):
    chance = random.Random(0)

    class Uneven(MtpDrafter):
        def propose(self, sequence, tokens, limit, price):
            return [9] * min(limit, chance.choice([0, 1, 2, 3, 7]))

    tiny = Tiny(write_tiny(tmp_path / "model.gguf", "mtp"), "mtp")
    decoder = LlamaDecoder(tiny.loaded.session)
    trial = Trial(tiny, decoder, Uneven(decoder.head, decoder.length, 0.01))
    decode = decoder.decode

    def decode_evenly(spans):
        """Uneven spans move a state only now and then, so the logits alone would often miss them."""
        assert all(span.outputs <= 1 for span in spans) or len({len(span.tokens) for span in spans}) == 1
        return decode(spans)

    decoder.decode = decode_evenly
    for seed in range(3):
        trial.say(tiny.text(seed, 10), tiny.text(seed + 10, 100))
    trial.drain()
    assert trial.batcher.speculator.drafted > 100
    assert trial.error() < tiny.tolerance
    tiny.loaded.close()


def test_these_checks_notice_a_window_that_is_rolled_back_too_far(tmp_path):
    tiny = Tiny(write_tiny(tmp_path / "model.gguf", "window"), "window")
    careless = LlamaDecoder(tiny.loaded.session)
    careless.min_length = lambda sequence: 0
    trial = Trial(tiny, careless)
    trial.said(tiny.text(0, 600), tiny.text(1, 5))
    trial.said(tiny.text(0, 600)[:100] + tiny.text(2, 50), tiny.text(4, 5))
    assert trial.error() > 20 * tiny.tolerance
    tiny.loaded.close()


class Real(Tiny):
    """The real model, as served. Quantised activations round coarsely, so probabilities are compared."""

    tolerance = 0.12

    def load(self):
        return load(self.path, context=512, parallel=2, kernels="engine")

    def text(self, text):
        return self.loaded.tokenizer.encode([Plain(text)], add_special=False)

    def distance(self, first, second):
        return float(np.abs(np.exp(log_softmax(first)) - np.exp(log_softmax(second))).sum() / 2)


class RealAndExact(Exact):
    text = Real.text


class Flash(Tiny):
    """With flash attention, and so with spare sequences."""

    tolerance = 5e-2

    def load(self):
        return load(self.path, context=CONTEXT, parallel=2, batch=64, kv_cache="f32", kernels="engine")


def test_conversations_in_spare_sequences_and_those_that_a_full_kv_cache_sends_to_ram(tmp_path):
    tiny = Flash(write_tiny(tmp_path / "model.gguf", "full"), "full")
    trial = Trial(tiny)
    prompts, in_ram = [tiny.text(seed, 100) for seed in range(6)], []
    for turn in range(3):
        calls = [trial.said(prompt, tiny.text(10 + turn, 5)) for prompt in prompts]
        assert not turn or all(len(call.prompt) - call.cached == 21 for call in calls)
        prompts = [[*call.prompt, *call.finished.tokens, *tiny.text(20 + turn, 20)] for call in calls]
        in_ram.append(trial.batcher.cache.host_cache.size > 0)
    assert in_ram == [False, True, True]
    assert trial.error() < tiny.tolerance
    tiny.loaded.close()


def test_a_repeatable_request_gets_the_same_bits_again_in_a_kv_cache_that_has_filled(tmp_path, monkeypatch):
    monkeypatch.setattr(Scripted, "repeatable", True)
    tiny = Flash(write_tiny(tmp_path / "model.gguf", "full"), "full")
    trial = Trial(tiny)
    for seed in range(12):
        for _ in range(2):
            trial.said(tiny.text(seed, 70 + 7 * seed), tiny.text(seed + 20, 60))
        first, again = (np.array(list(sampler.seen.values())) for sampler in trial.samplers[-2:])
        assert np.array_equal(first, again)
    tiny.loaded.close()


@pytest.mark.parametrize("subject_class", [Real, RealAndExact])
def test_the_real_model_with_every_technique_at_once(chat_model, subject_class):
    real = subject_class(chat_model, "full")
    passage = real.text(
        "The harbour master keeps a list of every boat, its berth and its draught. When a gale is forecast,"
        " she walks the quay at dusk, doubles the lines on the visitors, and notes the height of the tide."
    )
    trial = Trial(real, on_either_kernel(real.loaded.session))
    edit = trial.say(
        [*passage, *real.text(" Again:")], [*passage[:20], *real.text(" storm"), *passage[21:30]]
    )
    follower = trial.say(
        [*passage, *real.text(" In short,")], real.text(" she is careful."), grammar="scripted"
    )
    trial.drain()
    trial.batcher.swap_out()
    back = trial.said(
        [*edit.prompt, *edit.finished.tokens, *real.text(" and")], real.text(" doubles the lines")
    )
    assert (follower.cached, len(back.prompt) - back.cached) == (len(passage), 2)
    assert trial.batcher.speculator.accepted > 10
    assert trial.error() < real.tolerance
    real.loaded.close()
