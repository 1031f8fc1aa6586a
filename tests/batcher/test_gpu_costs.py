"""Costs that only a GPU has, on paper."""

import pytest

from tests.batcher.paper import PaperDecoder, PaperDriver, words


@pytest.mark.parametrize(("fixed", "chunk"), [(0.4, 384), (2.0, 512), (0.0, 64)])
def test_a_chunk_beside_a_reply_follows_the_fixed_cost_of_sending_weights(fixed, chunk):
    decoder = PaperDecoder(context=8192, batch=512, streams_weights=True)

    def clock():
        return sum(fixed + sum(step.values()) * 0.001 for step in decoder.steps)

    driver = PaperDriver(decoder, clock=clock, speculation=False)
    driver.start(words(1, 10), 200)
    driver.step()
    driver.start(words(2, 4000))
    for _ in range(5):
        driver.step()
    assert sum(decoder.steps[-1].values()) == chunk


def test_idle_prefixes_leave_a_kv_cache_that_every_step_pays_for_and_are_still_reused():
    driver = PaperDriver(PaperDecoder(context=4096, pays_for_idle=True))
    first = words(1, 500)
    driver.run(first)
    driver.start(words(2, 100), 50)
    driver.step()
    assert [slot.busy for slot in driver.batcher.cache.slots if slot.tokens] == [True]
    again = driver.run([*first, *words(3, 10)])
    assert again.finished.usage.cached_tokens >= 500
    assert driver.is_right(again)
