"""A prefix is computed once, whatever kind of memory the model has."""

import pytest

from moorage.sdk.batcher import HostCacheEntry
from tests.batcher.paper import Copy, PaperDecoder, PaperDriver, Picture, words

SYSTEM = words(9, 300)


@pytest.fixture(params=["full", "window", "recurrent"])
def driver(request):
    return PaperDriver(PaperDecoder(context=4096, memory=request.param))


def next_turn(call, seed):
    return [*call.prompt, *call.finished.tokens, *words(seed, 20)]


def test_the_next_turn_decodes_only_what_is_new(driver):
    first = driver.run(SYSTEM)
    second = driver.run(next_turn(first, 1))
    assert (first.cached, second.cached) == (0, 307)
    assert driver.is_right(second)


def test_a_turn_that_rewrites_the_end_of_the_last_prompt_keeps_the_rest(driver):
    driver.run(SYSTEM, 50)
    again = driver.run([*SYSTEM[:-3], *words(1, 20)])
    assert again.cached >= 292
    assert driver.is_right(again)


def test_requests_that_arrive_together_compute_their_prefix_once(driver):
    calls = [driver.start([*SYSTEM, *words(seed, 20)]) for seed in range(4)]
    driver.drain()
    assert [call.cached for call in calls] == [0, 300, 300, 300]
    assert driver.decoder.decoded == 300 + 4 * 27
    assert all(map(driver.is_right, calls))


def test_identical_requests_that_arrive_together_compute_their_prompt_once(driver):
    calls = [driver.start(SYSTEM) for _ in range(3)]
    driver.drain()
    assert [call.cached >= 292 for call in calls] == [False, True, True]


def test_requests_that_await_a_prefix_go_on_when_its_request_is_cancelled(driver):
    leader, *followers = (driver.start([*SYSTEM, *words(seed, 20)]) for seed in range(3))
    driver.step()
    leader.generation.cancel()
    driver.drain()
    assert [call.cached for call in followers] == [128, 300]
    assert all(map(driver.is_right, followers))


def test_a_branch_that_two_prompts_have_shown_is_ready_for_the_third(driver):
    *_, third = (driver.run([*SYSTEM, *words(seed, 100)]) for seed in range(3))
    assert third.cached == 300
    assert driver.is_right(third)


def test_a_shared_prefix_takes_room_in_the_kv_cache_once():
    driver = PaperDriver(PaperDecoder(context=500))
    for seed in range(4):
        driver.start([*SYSTEM, *words(seed, 10)], 20)
    driver.drain()
    assert max(map(len, driver.decoder.steps)) == 4


def test_another_conversation_does_not_destroy_the_one_whose_start_it_shares(driver):
    first = driver.run([*SYSTEM, *words(1, 100)])
    driver.run([*SYSTEM, *words(2, 100)])
    assert driver.run(next_turn(first, 3)).cached == 407


def test_conversations_beyond_the_slots_come_back_from_ram(driver):
    calls = [driver.run(words(seed, 200)) for seed in range(8)]
    for turn in range(3):
        calls = [driver.run(next_turn(call, turn)) for call in calls]
        assert all(len(call.prompt) - call.cached == 21 and driver.is_right(call) for call in calls)
    assert sum(entry.whole for entry in driver.batcher.cache.host_cache) == 4


@pytest.mark.parametrize("traits", [{"sequences": 4, "context": 4096}, {"sequences": 16, "context": 900}])
def test_after_an_idle_moment_a_new_prompt_waits_for_no_copy_and_the_evicted_one_still_comes_back(traits):
    driver = PaperDriver(PaperDecoder(**traits))
    first = driver.run(words(0, 200))
    driver.run(words(1, 200))
    assert not driver.batcher.tidy(), "there is room to spare"
    for seed in (2, 3):
        driver.run(words(seed, 200))
    assert [driver.batcher.tidy() for _ in range(3)] == [True, False, False]
    save, driver.decoder.save = driver.decoder.save, lambda *_: pytest.fail("It copied again.")
    driver.run(words(4, 200))
    driver.decoder.save = save
    assert not any(slot.tokens[:1] == [0] for slot in driver.batcher.cache.slots)
    back = driver.run(next_turn(first, 1))
    assert back.cached == 207 and driver.is_right(back)


def test_tidying_ends_even_if_ram_keeps_nothing():
    driver = PaperDriver(PaperDecoder(sequences=16, context=900), prefix_cache_ram=1000)
    for seed in range(8):
        driver.run(words(seed, 100))
    assert [driver.batcher.tidy() for _ in range(4)] == [True, True, False, False]


def test_ram_is_bounded_and_the_oldest_conversation_goes_first():
    driver = PaperDriver(PaperDecoder(sequences=1), prefix_cache_ram=90_000)  # Room for three.
    calls = [driver.run(words(seed, 200)) for seed in range(5)]
    assert driver.run(next_turn(calls[3], 1)).cached == 207
    assert driver.run(next_turn(calls[0], 1)).cached == 0


def test_nothing_is_shared_across_scopes(driver):
    calls = [driver.start(SYSTEM, scope=str(scope)) for scope in range(6)]
    driver.drain()
    calls += [driver.run(SYSTEM, scope="new")]
    assert [call.cached for call in calls] == [0] * 7
    assert driver.run(SYSTEM, scope="0").cached >= 292


def test_switched_off_it_keeps_nothing():
    driver = PaperDriver(prefix_cache=False)
    calls = [driver.start(SYSTEM) for _ in range(2)]
    driver.drain()
    assert [call.cached for call in (*calls, driver.run(SYSTEM))] == [0, 0, 0]
    assert driver.decoder.used == driver.batcher.cache.host_cache.size == 0


def test_an_image_is_reused_only_if_it_is_the_same_one(driver):
    first, same, other = (
        driver.run([*words(1, 40), Picture(name, 50), *words(2, 20)]) for name in (b"a", b"a", b"b")
    )
    assert same.cached > 90 and other.cached <= 40
    assert all(map(driver.is_right, (first, same, other)))


@pytest.mark.parametrize("primitive", ["fork", "rewind", "restore"])
def test_a_primitive_that_fails_costs_time_and_nothing_else(primitive):
    decoder = PaperDecoder(sequences=2)
    setattr(decoder, primitive, lambda *arguments: False)
    driver = PaperDriver(decoder)
    prompts = [SYSTEM, SYSTEM, [*SYSTEM[:200], 1], words(1, 99), words(2, 99), SYSTEM]
    assert all(driver.is_right(driver.run(prompt)) for prompt in prompts)


def test_a_checkpoint_that_proves_damaged_is_made_again():
    driver = PaperDriver(PaperDecoder(memory="recurrent"))
    driver.run(SYSTEM)
    [damaged] = [entry.state for entry in driver.batcher.cache.host_cache]
    rewind = driver.decoder.rewind
    driver.decoder.rewind = lambda *arguments: arguments[-1] is not damaged and rewind(*arguments)
    assert [driver.run(SYSTEM).cached for _ in range(2)] == [0, 292]


def test_full_ram_does_not_forget_what_is_on_disk():
    driver = PaperDriver(PaperDecoder(sequences=1), prefix_cache_ram=90_000)
    driver.batcher.cache.host_cache.add(
        HostCacheEntry("", SYSTEM, Copy(SYSTEM, min_length=0, size=0, whole=True), whole=True)
    )
    for seed in range(6):
        driver.run(words(seed, 200))
    assert driver.run(SYSTEM).cached == 299
