"""An urgent job pauses the others, which lose nothing and do not starve."""

import pytest

from moorage.sdk import BACKGROUND_PRIORITY
from tests.batcher.paper import PaperDecoder, PaperDriver, words

CROWDED = {
    "a spare sequence": {"sequences": 4, "spare_sequences": 2},
    "no sequence": {"sequences": 2},
    "no cells": {"sequences": 4, "spare_sequences": 2, "context": 330},
    "a recurrent state": {"sequences": 2, "memory": "recurrent"},
}


def step(driver, times):
    for _ in range(times):
        driver.step()


@pytest.mark.parametrize("traits", CROWDED.values(), ids=CROWDED)
def test_an_urgent_job_pauses_the_others_and_nothing_is_computed_twice(traits):
    driver = PaperDriver(PaperDecoder(**traits), speculation=False)
    paused = [driver.start(words(seed, 100), 30, priority=1) for seed in (1, 2)]
    step(driver, 10)
    so_far, urgent = [call.text for call in paused], driver.start(words(3, 100), 20)
    while len(urgent.text) < 20:
        driver.step()
    assert driver.is_right(urgent) and all(so_far) and [call.text for call in paused] == so_far
    driver.drain()
    assert all(driver.is_right(call) and not call.warnings for call in paused)
    assert driver.decoder.decoded == 2 * (100 + 29) + 100 + 19
    assert driver.batcher.cache.host_cache.reserved == 0


def test_a_paused_job_that_ram_cannot_hold_is_computed_again_and_says_so():
    driver = PaperDriver(PaperDecoder(sequences=1), prefix_cache_ram=1000)
    paused = driver.start(words(1, 100), 30, priority=1)
    step(driver, 10)
    urgent = driver.run(words(2, 100))
    assert driver.is_right(paused) and driver.is_right(urgent)
    assert paused.warnings == ["request_suspended"]


def test_a_paused_job_takes_its_ram_from_the_prefix_cache_until_it_is_cancelled():
    driver = PaperDriver(PaperDecoder(sequences=1))
    paused = driver.start(words(1, 100), 30, priority=1)
    step(driver, 3)
    driver.start(words(2, 100), 30)
    driver.step()
    host_cache = driver.batcher.cache.host_cache
    assert host_cache.size == host_cache.reserved > 100 * 100
    paused.generation.cancel()
    driver.step()
    assert host_cache.size == 0


@pytest.mark.parametrize("sequences", [1, 4])
def test_steady_urgent_work_starves_no_job_of_any_priority(sequences):
    driver = PaperDriver(PaperDecoder(sequences=sequences), clock=lambda: len(driver.decoder.steps))
    late = [driver.start(words(seed, 50), priority=priority) for seed, priority in ((1, 900), (2, 5))]
    urgent = []
    for _ in range(90):
        if len(driver.batcher.scheduler.waiting) < 4:
            urgent.append(driver.start(words(len(urgent) + 3, 20), 6))
        driver.step()
    assert all(map(driver.is_right, late)) and driver.is_right(urgent[5])


def test_a_job_that_urgent_work_holds_up_does_not_wait_for_older_background_work():
    decoder = PaperDecoder(sequences=10, spare_sequences=8)
    driver = PaperDriver(decoder, speculation=False, clock=lambda: len(decoder.steps))
    background = [driver.start(words(seed, 20), 30, priority=BACKGROUND_PRIORITY) for seed in range(1, 5)]
    driver.start(words(5, 20), 200)
    chat = driver.start(words(6, 20), 5, priority=1)
    step(driver, 40)
    assert driver.is_right(chat) and background[0].text and not background[1].text


def test_background_work_runs_wide_in_short_steps_and_leaves_conversations_cached():
    decoder = PaperDecoder(sequences=10, spare_sequences=8, context=4096, batch=512)
    driver = PaperDriver(decoder, speculation=False)
    conversation = driver.run(words(1, 200))
    decoder.steps.clear()
    calls = [driver.start(words(seed, 80), 40, priority=BACKGROUND_PRIORITY) for seed in range(2, 32)]
    driver.drain()
    assert all(map(driver.is_right, calls))
    assert max(map(len, decoder.steps)) == 8 and max(sum(step.values()) for step in decoder.steps) == 64
    assert not list(driver.batcher.cache.host_cache)
    assert driver.run([*conversation.prompt, 5]).cached == 200
