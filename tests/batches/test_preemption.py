"""What core does for preemptible requests, and the batcher for the jobs that arrive beside them."""

from moorage.core.scheduler import Admit, CancelLoad, Load, Preempt, ScheduledModel, Unload
from moorage.sdk import BACKGROUND_PRIORITY
from tests.batcher.paper import PaperDecoder, PaperDriver, words
from tests.core.test_scheduler import submit, with_loaded


def try_to_evict(scheduler, now):
    request = submit(scheduler, "batch", preemptible=True)
    assert scheduler.schedule(now) == [Load("batch")]
    scheduler.evict(["chat"], "batch")
    return request, scheduler.schedule(now)


def test_a_model_in_use_is_not_evicted_and_one_that_came_back_is_spared_for_longer():
    scheduler = with_loaded("chat")
    request, decisions = try_to_evict(scheduler, 29)
    assert decisions == [CancelLoad("batch"), Preempt(request)] and not scheduler.models["chat"].unload_cause
    assert try_to_evict(scheduler, 31)[1] == [Unload("chat", "evicted")]
    scheduler.unloaded("chat")
    scheduler.load_failed("batch")

    person = submit(scheduler, "chat")
    assert scheduler.schedule(100) == [Load("chat")]
    scheduler.loaded(ScheduledModel("chat", slots=1, keep_alive=1000), 100)
    assert scheduler.schedule(100) == [Admit(person)]
    scheduler.release(person, 100)
    assert try_to_evict(scheduler, 399)[1][0] == CancelLoad("batch")
    assert try_to_evict(scheduler, 401)[1] == [Unload("chat", "evicted")]


def test_an_eviction_waits_for_no_preemptible_request():
    scheduler = with_loaded("batch", slots=2)
    line, other = submit(scheduler, "batch", preemptible=True), submit(scheduler, "batch")
    submit(scheduler, "chat")
    assert scheduler.schedule(1) == [Admit(line), Admit(other), Load("chat")]
    scheduler.evict(["batch"], "chat")
    assert scheduler.schedule(1) == [Preempt(line)]


def test_batches_on_two_models_that_do_not_fit_together_take_turns():
    scheduler = with_loaded("chat", slots=2)
    line = submit(scheduler, "chat", preemptible=True)
    assert scheduler.schedule(1) == [Admit(line)]
    assert try_to_evict(scheduler, 299)[1][0] == CancelLoad("batch")
    request, decisions = try_to_evict(scheduler, 301)
    assert decisions == [] and scheduler.models["chat"].unload_cause

    person = submit(scheduler, "chat")
    assert scheduler.schedule(302) == [CancelLoad("batch"), Preempt(request), Admit(person)]
    scheduler.release(person, 302)
    assert try_to_evict(scheduler, 700)[1] == []
    scheduler.release(line, 701)
    assert scheduler.schedule(701) == [Unload("chat", "evicted")]


def test_nobody_waits_for_the_preemptible_requests_of_a_model_that_is_replaced():
    scheduler = with_loaded("a")
    line = submit(scheduler, "a", preemptible=True)
    assert scheduler.schedule(1) == [Admit(line)]
    scheduler.retire("a", "config", serve_waiting=False)
    submit(scheduler, "a", preemptible=True)
    assert scheduler.schedule(1) == []
    submit(scheduler, "a")
    assert scheduler.schedule(1) == [Preempt(line)]


def test_background_requests_leave_a_slot_free_on_a_model_that_cannot_pause_them():
    scheduler = with_loaded("upstream", slots=2)
    first, _ = (submit(scheduler, "upstream", priority=100) for _ in range(2))
    assert scheduler.schedule(1) == [Admit(first)]
    person = submit(scheduler, "upstream")
    assert scheduler.schedule(1) == [Admit(person)]


class InterruptedDecoder(PaperDecoder):
    """Something arrives during every step."""

    interruptions = 0

    def decode_unless(self, spans, flag):
        self.interruptions += 1
        raise InterruptedError


def test_interruptions_neither_change_nor_starve_background_work():
    driver = PaperDriver(InterruptedDecoder(sequences=4))
    assert driver.is_right(driver.run(words(1, 100))) and not driver.decoder.interruptions
    calls = [driver.start(words(seed, 100), 10, priority=BACKGROUND_PRIORITY) for seed in (2, 3)]
    driver.drain()
    assert all(map(driver.is_right, calls)) and driver.decoder.interruptions > 3
