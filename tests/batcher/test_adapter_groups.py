"""Replies with different adapters take turns."""

from collections import Counter
from itertools import groupby

import numpy as np

from moorage.sdk import adapted_scope
from tests.batcher.paper import PaperDecoder, PaperDriver, babble, expected, words

STEP_SECONDS = 0.01


def language_of(adapters):
    return lambda history: babble([*history, *(ord(name) for name, _ in adapters)])


class AdaptedDecoder(PaperDecoder):
    def __init__(self, **traits):
        super().__init__(**traits)
        self.adapters, self.turns = (), []

    def use_adapters(self, adapters):
        self.adapters, self.language = adapters, language_of(adapters)

    def decode(self, spans):
        self.turns.append(self.adapters)
        return super().decode(spans)


class OverflowingDecoder(AdaptedDecoder):
    """The adapter "x" leaves NaN in the cache, which every later decode reads."""

    is_spoilt = False

    def decode(self, spans):
        self.is_spoilt |= self.adapters == (("x", 1.0),)
        rows = super().decode(spans)
        return rows * np.nan if self.is_spoilt else rows

    def erase(self):
        assert not self.used
        self.is_spoilt = False


def adapted(kind=AdaptedDecoder, **traits):
    decoder = kind(**traits)
    return PaperDriver(decoder, clock=lambda: STEP_SECONDS * len(decoder.steps), speculation=False)


def start(driver, name, prompt, count):
    adapters = ((name, 1.0),) if name else ()
    call = driver.start(prompt, count, adapters=adapters, scope=adapted_scope("", adapters))
    return call, expected(language_of(adapters), prompt, count)


def test_each_reply_is_that_of_its_own_adapters_even_in_a_context_too_small_for_all():
    driver = adapted(sequences=6, context=256)
    calls = [start(driver, name, words(1, 40), 60) for name in ("a", "", "b", "a", "c", "")]
    driver.drain()
    assert all(call.finished.tokens == tokens for call, tokens in calls)
    assert any(call.warnings for call, _ in calls)


def test_groups_get_equal_turns_of_several_steps_and_new_ones_starve_none():
    driver = adapted(sequences=8)
    for name in "aaab":
        start(driver, name, words(1, 10), 200)
    for number in range(40):
        newcomer, _ = start(driver, chr(ord("A") + number), words(2, 10), 1)
        while not newcomer.events:
            driver.step()
    steps = Counter(name for ((name, _),) in driver.decoder.turns)
    assert steps["a"] > 100 and abs(steps["a"] - steps["b"]) < 10
    assert len(list(groupby(driver.decoder.turns))) < len(driver.decoder.turns) / 3


def test_adapters_that_overflow_in_mid_prompt_fail_alone_and_the_others_lose_no_work():
    driver = adapted(OverflowingDecoder)
    calls = [start(driver, name, words(1, 100), 60) for name in ("a", "")]
    for _ in range(20):
        driver.step()
    failed, _ = start(driver, "x", words(2, 600), 1)
    driver.drain()
    assert "overflow" in failed.events[-1].cause
    assert all(call.finished.tokens == tokens for call, tokens in calls)
    assert driver.decoder.decoded <= 2 * 160 + driver.decoder.traits.batch


def test_a_long_prompt_is_read_in_chunks_while_another_group_waits():
    driver = adapted(batch=512)
    start(driver, "a", words(1, 10), 50)
    start(driver, "b", words(2, 600), 1)
    driver.drain()
    assert next(size for step in driver.decoder.steps if (size := sum(step.values())) > 10) == 64
