"""A context that grows under running replies."""

import pytest

from tests.batcher.paper import MEMORIES, PaperDecoder, PaperDriver, words


class Growing(PaperDriver):
    """Answers a wish for a larger context as the server would, up to `most`."""

    def __init__(self, memory, most, **settings):
        super().__init__(PaperDecoder(memory=memory, context=128), **settings)
        self.memory, self.most, self.sizes = memory, most, []

    def step(self):
        busy = super().step()
        if not (wanted := self.batcher.wanted_context):
            return busy
        if self.decoder.traits.context < self.most:
            self.sizes.append(min(wanted, self.most))
            self.batcher.swap_out()
            self.decoder = PaperDecoder(memory=self.memory, context=self.sizes[-1])
            self.batcher.move_to(self.decoder)
        else:
            self.batcher.keep_context()
        return True


@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.parametrize("settings", [{}, {"prefix_cache": False}, {"prefix_cache_ram": 0}])
def test_a_reply_goes_on_into_the_larger_context(memory, settings):
    driver = Growing(memory, 4096, **settings)
    call = driver.run(words(1, 100), 500, max_context=4096)
    assert (len(call.finished.tokens), call.warnings, driver.sizes) == (500, [], [384, 640])
    assert driver.is_right(call)


@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.parametrize("prompt", [30, 100])
def test_replies_that_do_not_fit_together_neither_wait_nor_pause(memory, prompt):
    driver = Growing(memory, 4096)
    calls = [driver.start(words(seed, prompt), 60, max_context=4096) for seed in range(3)]
    assert driver.drain() < 75
    assert all(driver.is_right(call) and not call.warnings for call in calls)


@pytest.mark.parametrize(("most", "allowed"), [(200, 4096), (4096, 0)], ids=["no memory", "pinned"])
def test_where_it_cannot_grow_a_reply_is_cut_with_a_warning(most, allowed):
    driver = Growing("full", most)
    call = driver.run(words(1, 100), 500, max_context=allowed)
    assert (call.finished.reason, call.warnings) == ("length", ["reply_truncated"])
    assert 100 + len(call.finished.tokens) == (most if allowed else 128)


def test_where_it_cannot_grow_a_reply_is_preempted():
    driver = Growing("full", 128)
    calls = [driver.start(words(seed, 10), 80, max_context=4096) for seed in range(2)]
    driver.drain()
    assert all(map(driver.is_right, calls))
    assert [call.warnings for call in calls] == [[], ["request_suspended"]]


def test_a_reply_that_waits_for_room_can_be_cancelled():
    driver = PaperDriver(PaperDecoder(context=128))
    call = driver.run(words(1, 100), 500, max_context=4096)
    assert driver.batcher.wanted_context
    call.generation.cancel()
    assert (driver.step(), driver.batcher.wanted_context, driver.batcher.scheduler.running) == (False, 0, [])


def test_a_reply_that_must_wait_after_a_resize_says_so():
    """The two share their prompt's cells, and their copies do not."""
    driver = Growing("full", 150)
    calls = [driver.start([*words(1, 50), seed], 70, max_context=4096) for seed in range(2)]
    driver.drain()
    assert all(map(driver.is_right, calls))
    assert [call.warnings for call in calls] == [[], ["request_suspended"]]
