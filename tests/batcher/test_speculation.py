"""Draft tokens save steps when accepted, cost almost nothing when rejected, and change no reply."""

from itertools import pairwise

import pytest

from tests.batcher.paper import (
    END,
    MEMORIES,
    Greedy,
    PaperDecoder,
    PaperDriver,
    babble,
    checksum,
    copycat,
    reciting,
    words,
)

PASSAGE = words(1, 300)


@pytest.mark.parametrize("memory", MEMORIES)
def test_a_reply_that_repeats_its_prompt_takes_far_fewer_steps(memory):
    edited = [*PASSAGE[:150], *b"CHANGED", *PASSAGE[155:]]
    driver = PaperDriver(PaperDecoder(reciting(PASSAGE, edited), memory=memory))
    call = driver.start(PASSAGE, None)
    assert driver.drain() < 70
    assert list(call.finished.tokens) == edited


def test_drafts_lengthen_while_they_are_accepted():
    driver = PaperDriver(PaperDecoder(reciting(PASSAGE, PASSAGE), batch=512))
    driver.run(PASSAGE, 200)
    sizes = [step[0] for step in driver.decoder.steps[1:-1]]
    assert sizes == sorted(sizes) and sizes[0] == 1 and sizes[-1] > 12


def test_drafts_stop_where_matches_keep_misleading():
    def treacherous(history):
        """Every trigram comes again, but what follows it is new."""
        return babble(history) if len(history) % 4 == 0 else len(history) % 4

    driver = PaperDriver(PaperDecoder(treacherous, token_cost=0.3))
    driver.run([9], 800)
    speculator = driver.batcher.speculator
    time = len(driver.decoder.steps) + 0.3 * speculator.drafted
    assert time <= 800 * 1.02


def test_nothing_is_drafted_beyond_a_token_that_ends_the_reply():
    prompt = [*PASSAGE[:100], END, *PASSAGE[100:]]
    driver = PaperDriver(PaperDecoder(reciting(prompt, PASSAGE[:100]), batch=512))
    assert list(driver.run(prompt, None).finished.tokens) == PASSAGE[:100]
    assert driver.batcher.speculator.drafted == driver.batcher.speculator.accepted > 70


def test_a_costly_batch_is_begun_only_for_a_long_draft():
    costs = {"measured_costs": (1, 3), "token_cost": 0.3}
    driver = PaperDriver(PaperDecoder(reciting(PASSAGE, PASSAGE), batch=512, **costs))
    driver.run(PASSAGE, 200)
    assert min(step[0] for step in driver.decoder.steps[1:-1] if step[0] > 1) > 4


def test_drafts_fill_the_kernels_tiles():
    by_fours = (1, *(0.45 + 2.2 * -(-size // 4) for size in range(2, 49)))
    driver = PaperDriver(PaperDecoder(reciting(PASSAGE, PASSAGE), batch=512, measured_costs=by_fours))
    driver.run(PASSAGE, 200)
    assert {step[0] % 4 for step in driver.decoder.steps[1:-1] if step[0] > 1} == {0}


def test_a_fuller_batch_drafts_less():
    def drafts_each(streams):
        driver = PaperDriver(PaperDecoder(copycat, sequences=16, outputs=128, context=8192))
        for seed in range(streams):
            driver.start(words(seed, 20), 120)
        driver.drain()
        return driver.batcher.speculator.drafted / streams

    assert drafts_each(1) > 1.3 * drafts_each(16)


def test_switched_off_it_decodes_one_token_a_step():
    driver = PaperDriver(PaperDecoder(copycat), draft=PaperDecoder(copycat), speculation=False)
    driver.start(words(1, 20), 100)
    assert (driver.drain(), driver.batcher.speculator.drafted) == (100, 0)


@pytest.mark.parametrize("memory", MEMORIES)
def test_a_good_draft_model_saves_steps_on_text_that_never_repeats(memory):
    def nearly(history):
        return babble(history) + (checksum(history) % 17 == 0)

    draft = PaperDecoder(nearly, step_cost=0.1, memory=memory, slack=40)
    driver = PaperDriver(PaperDecoder(token_cost=0.1), draft=draft)
    call = driver.start(words(1, 200), 200)
    assert driver.drain() < 70
    assert driver.is_right(call)
    assert draft.decoded < 800, "the draft keeps its own sequence from step to step"


@pytest.mark.parametrize(("reply", "reads"), [(10, False), (150, True)])
def test_a_draft_model_reads_a_long_prompt_only_for_a_long_reply(reply, reads):
    draft = PaperDecoder(step_cost=0.2)
    driver = PaperDriver(PaperDecoder(token_cost=0.1), draft=draft)
    assert driver.is_right(driver.run(words(1, 400), reply))
    assert bool(draft.steps) == reads


@pytest.mark.parametrize(("scope", "drafts"), [("ann", True), ("bob", False)])
def test_what_a_draft_model_has_read_serves_its_own_scope_only(scope, drafts):
    draft = PaperDecoder(step_cost=0.2, sequences=1)
    driver = PaperDriver(PaperDecoder(token_cost=0.1, sequences=1), draft=draft)
    driver.run(words(1, 400), 150, scope="ann")
    steps = len(draft.steps)
    assert driver.is_right(driver.run(words(1, 400)[:-1], 10, scope=scope))
    assert (len(draft.steps) > steps) == drafts


def test_a_bad_draft_model_is_soon_left_alone():
    driver = PaperDriver(draft=PaperDecoder(lambda history: 0, step_cost=0.2))
    assert driver.is_right(driver.run(words(1, 20), 400))
    assert 0 < driver.batcher.speculator.drafted < 30


def erring(wrong_in_ten):
    return lambda history: babble(history) + (checksum(history) % 10 < wrong_in_ten)


def time(decoder):
    """What the steps after the prefill cost, in steps of one token."""
    sizes = [sum(step.values()) for step in decoder.steps[1:]]
    changes = sum(size != before for before, size in pairwise(sizes))
    return sum(map(decoder.traits.cost, sizes)) + decoder.traits.reshape_cost * changes


@pytest.mark.parametrize("second_token", [0.3, 0.5, 0.6])
@pytest.mark.parametrize("wrong_in_ten", [2, 3, 4])
def test_a_draft_that_barely_pays_loses_no_time(second_token, wrong_in_ten):
    """As on a CPU that waits for arithmetic, where each further token of a step costs nearly a step."""
    draft = PaperDecoder(erring(wrong_in_ten), step_cost=0.15, token_cost=second_token)
    target = PaperDecoder(token_cost=second_token, reshape_cost=0.09)
    PaperDriver(target, draft=draft).run(words(1, 10), 800)
    assert time(target) + 0.15 * time(draft) < 800 * 1.015


def in_lockstep(wrong_in_ten, **costs):
    """The time of a hybrid model's four replies and their drafts, as a share of plain decoding's."""
    draft = PaperDecoder(erring(wrong_in_ten), step_cost=0.05, context=4096)
    target = PaperDecoder(memory="recurrent", rollback=3, context=4096, **costs)
    driver = PaperDriver(target, draft=draft)
    calls = [driver.start(words(seed, 10), 400) for seed in range(4)]
    driver.drain()
    assert all(map(driver.is_right, calls))
    return (time(target) + 0.05 * len(draft.steps)) / (400 * target.traits.cost(4))


@pytest.mark.parametrize("costs", [{"token_cost": 0.1}, {"token_cost": 0.3, "measured_costs": (1,) * 8}])
def test_good_drafts_pay_for_replies_that_must_verify_equally_many(costs):
    assert in_lockstep(wrong_in_ten=1, **costs) < 0.8


@pytest.mark.parametrize("wrong_in_ten", [4, 6, 9])
def test_poor_drafts_lose_such_replies_little_time(wrong_in_ten):
    assert in_lockstep(wrong_in_ten, token_cost=0.1) < 1.05


def test_a_draft_model_is_never_given_a_token_that_it_lacks():
    draft = PaperDecoder(vocabulary=200, step_cost=0.1)
    driver = PaperDriver(draft=draft)
    assert driver.is_right(driver.run([250, *words(1, 20)], 20))
    assert not draft.steps


def test_an_engine_that_cannot_roll_back_a_draft_recomputes_once():
    decoder = PaperDecoder(copycat)
    decoder.rewind = lambda *arguments: False
    driver = PaperDriver(decoder)
    assert driver.is_right(driver.run(words(1, 20), 200))
    assert decoder.decoded < 400


@pytest.mark.parametrize("memory", MEMORIES)
def test_a_draft_model_may_be_asked_twice_about_the_same_tokens(memory):
    class Cramped(PaperDecoder):
        def decode(self, spans):
            return None if len(spans[0].tokens) > 3 else super().decode(spans)

    class Forcing(Greedy):
        def fast_forward(self, limit):
            return [*b"forced"][:limit]

    driver = PaperDriver(Cramped(), draft=PaperDecoder(step_cost=0.1, memory=memory), sampler=Forcing)
    assert len(driver.run([1], 40, grammar="any").finished.tokens) == 40
