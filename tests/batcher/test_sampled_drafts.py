"""Drafts for sampled replies are accepted often, and leave each reply and the distribution unchanged."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from moorage.plugins.apis.seeds import for_choice
from moorage.plugins.llama.generation.samplers import LlamaSampler
from moorage.plugins.llama.generation.sampling_params import SamplingParams
from moorage.sdk import Options
from tests.batcher.paper import SIZE, PaperDecoder, PaperDriver

CHANCES = np.array([[0.1, 0.4, 0.3, 0.2], [0.4, 0.1, 0.25, 0.25], [0.25] * 4, [0.3, 0.3, 0.35, 0.05]])
"""Of each next token, by the last."""


class MarkovChain(PaperDecoder):
    def __init__(self, chances=CHANCES, **traits):
        super().__init__(**{"context": 8192, "token_cost": 0.03, "batch_invariant": True} | traits)
        self.logits = np.full((4, SIZE), -np.inf, np.float32)
        self.logits[:, :4] = np.log(chances)

    def language(self, history):
        return 0

    def decode(self, spans):
        super().decode(spans)
        return self.logits[
            [token for span in spans for token in span.tokens[len(span.tokens) - span.outputs :]]
        ]


def sampler(job):
    return LlamaSampler(SamplingParams(temperature=1, top_p=1).overridden_by(job.options), SIZE, {})


def driver(*, draft=False, speculation=True, **traits):
    similar = MarkovChain(0.8 * CHANCES + 0.05, step_cost=0.02) if draft else None
    return PaperDriver(MarkovChain(**traits), draft=similar, sampler=sampler, speculation=speculation)


@pytest.mark.parametrize("draft", [False, True], ids=["earlier top tokens", "a draft model"])
def test_the_reply_is_the_one_without_drafts_in_under_half_the_steps(draft):
    drafting, plain = driver(draft=draft), driver(speculation=False)
    replies = [each.run([0], 600, options={"seed": 7}).finished.tokens for each in (drafting, plain)]
    assert replies[0] == replies[1]
    # The likeliest token is right at most 40% of the time, which would give at most 1.7 tokens a step.
    assert len(drafting.decoder.steps) < 600 / 3


@pytest.mark.parametrize("draft", [False, True], ids=["earlier top tokens", "a draft model"])
def test_drafted_replies_have_the_models_distribution(draft):
    drafting = driver(draft=draft)
    replies = [drafting.run([0], 300, options={"seed": seed}).finished.tokens for seed in range(20)]
    pairs = Counter(pair for reply in replies for pair in pairwise(reply))
    counts = np.array([[pairs[last, following] for following in range(4)] for last in range(4)])
    expected = CHANCES * counts.sum(axis=1, keepdims=True)
    assert ((counts - expected) ** 2 / expected).sum() < 32.9  # chi-squared, 12 degrees of freedom, p = 0.001
    assert drafting.batcher.speculator.accepted > 3000


def test_a_draft_model_that_is_paused_for_one_scope_still_drafts_for_another():
    draft = MarkovChain(np.array([[0.001, 0.001, 0.001, 0.997]] * 4), step_cost=0.2)
    drafting, steps = PaperDriver(MarkovChain(), draft=draft, sampler=sampler, prefix_cache=False), []
    for scope in ("ann", "ann", "bob"):
        draft.steps.clear()
        drafting.run([0], 40, scope=scope, options={"seed": 7})
        steps.append(len(draft.steps))
    assert steps[0] == steps[2] > steps[1]


def test_where_batches_change_the_rounding_a_seeded_request_is_batched_alike_each_time():
    drafting = driver(draft=True, batch_invariant=False)
    steps = []
    for _ in range(2):
        drafting.decoder.steps.clear()
        drafting.run([0], 200, options={"seed": 7})
        steps.append([sum(step.values()) for step in drafting.decoder.steps])
    assert steps[0] == steps[1] and max(steps[0]) > 1


@pytest.mark.parametrize("mirostat", [0, 2])
@pytest.mark.parametrize("seed", [0, -2, 2**32 - 2, 2**63 - 1])
def test_the_choices_of_one_seed_differ(seed, mirostat):
    choices = [{"seed": for_choice(Options(seed=seed), n).seed, "mirostat": mirostat} for n in range(3)]
    assert len({driver().run([0], 20, options=options).finished.tokens for options in choices}) == 3
