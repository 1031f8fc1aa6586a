"""Steps, endings, cancellation and a full KV cache."""

from itertools import count

import pytest

from moorage.sdk import BadRequestError, Failed, Job, MoorageError, Options, Text
from moorage.sdk.batcher import check_invariants
from tests.batcher.paper import (
    END,
    MARKER,
    MEMORIES,
    ByteTokenizer,
    Greedy,
    PaperDecoder,
    PaperDriver,
    Picture,
    reciting,
    words,
)


def recite(tokens, count=None, **job):
    return PaperDriver(PaperDecoder(reciting([1], tokens))).run([1], count, **job)


def test_concurrent_replies_share_every_step():
    driver = PaperDriver()
    calls = [driver.start(words(seed, 10), 20) for seed in range(4)]
    assert driver.drain() == 20
    assert all(map(driver.is_right, calls))


def test_a_job_beyond_the_slots_joins_as_soon_as_one_ends():
    driver = PaperDriver(PaperDecoder(sequences=2))
    calls = [driver.start(words(seed, 10), length) for seed, length in enumerate([30, 5, 5])]
    assert driver.drain() == 30
    assert all(map(driver.is_right, calls))


def test_a_reply_gets_a_token_in_every_step_while_a_long_prompt_is_read():
    driver = PaperDriver()
    decoding = driver.start(words(1, 10), 50)
    driver.step()
    reading = driver.start(words(2, 600))
    for tokens in range(2, 11):
        driver.step()
        assert len(decoding.text) == tokens
    assert not reading.events
    assert max(sum(step.values()) for step in driver.decoder.steps) == 64


@pytest.mark.parametrize(("seconds", "largest"), [(0.001, 512), (0.5, 64)])
def test_the_chunk_beside_a_reply_is_as_large_as_the_engine_is_quick(seconds, largest):
    decoder = PaperDecoder(context=4096, batch=512)
    driver = PaperDriver(decoder, clock=count(0, seconds).__next__)
    driver.start(words(1, 10), 50)
    driver.step()
    driver.run(words(2, 2000))
    assert max(sum(step.values()) for step in decoder.steps) == largest


def test_a_short_prompt_does_not_wait_for_a_long_one():
    driver = PaperDriver()
    driver.start(words(1, 900))
    short = driver.start(words(2, 20))
    driver.step()
    assert short.text


def test_the_end_token_stops_a_reply_and_is_counted_but_not_shown():
    call = recite(b"hi")
    assert (call.text, call.finished.reason, call.finished.tokens) == ("hi", "stop", tuple(b"hi"))
    assert call.finished.usage.completion_tokens == 3


@pytest.mark.parametrize(("limit", "text"), [(0, ""), (1, "h"), (3, "hel")])
def test_num_predict_ends_a_reply_with_length(limit, text):
    call = recite(b"hello", limit)
    assert (call.text, call.finished.reason, call.finished.usage.completion_tokens) == (text, "length", limit)


@pytest.mark.parametrize("limit", [None, -1, -2, 1000])
def test_a_reply_that_reaches_the_end_of_the_context_stops_with_length(limit):
    call = PaperDriver(PaperDecoder(context=64)).run(words(1, 50), limit)
    assert (call.finished.reason, len(call.finished.tokens)) == ("length", 14)
    assert call.warnings == ["reply_truncated"]


def test_a_reply_that_has_all_the_tokens_asked_for_earns_no_warning():
    assert PaperDriver(PaperDecoder(context=64)).run(words(1, 50), 14).warnings == []


def test_a_stop_string_is_cut_off_across_tokens_and_named():
    call = recite("añ☃ STOP more".encode(), options={"stop": ("never", " STOP")})
    assert [event.text for event in call.events[:-1]] == ["a", "ñ", "☃"]
    assert (call.finished.reason, call.finished.stop) == ("stop", " STOP")


def test_text_that_only_began_like_a_stop_string_is_delivered():
    assert recite(b"a ST", options={"stop": (" STOP",)}).text == "a ST"


def test_control_tokens_are_spelled_only_when_they_are_markers():
    assert recite([97, MARKER, 98]).text == "ab"
    assert recite([97, MARKER, 98], markers=frozenset({"<mark>", "<end>"})).text == "a<mark>b<end>"


def test_a_stop_string_may_name_a_control_token():
    call = recite([97, MARKER, 98], options={"stop": ("<mark>",)})
    assert (call.text, call.finished.stop) == ("a", "<mark>")


def test_logprobs_are_the_models_own_and_cover_every_token():
    call = recite("é!".encode(), logprobs=2)
    first, second = (event.logprobs for event in call.events if isinstance(event, Text))
    assert [[entry.piece for entry in part] for part in (first, second)] == [[b"\xc3", b"\xa9"], [b"!"]]
    chosen, runner_up = second[0].top
    assert second[0].logprob == chosen.logprob == pytest.approx(-1.0049, abs=1e-3)  # e^5 / (e^5 + 257)
    assert runner_up.logprob == pytest.approx(chosen.logprob - 5)


@pytest.mark.parametrize("prompt", [[], [1, Picture(b"a")]])
def test_a_prompt_with_no_last_token_is_refused(prompt):
    with pytest.raises(BadRequestError, match="End it with some text"):
        PaperDriver().start(prompt)


@pytest.mark.parametrize("token", [-1, 258])
def test_a_token_that_the_model_lacks_is_refused_before_it_can_fail_a_batch(token):
    with pytest.raises(BadRequestError, match=f"no token {token}"):
        PaperDriver().start([1, token, 1])


def test_cancelling_frees_the_slot_and_emits_nothing_more():
    driver = PaperDriver(PaperDecoder(sequences=1))
    running, waiting, last = (driver.start(words(seed, 10), 100) for seed in range(3))
    driver.step()
    running.generation.cancel()
    waiting.generation.cancel()
    assert driver.drain() == 100
    assert (len(running.events), waiting.events) == (1, [])
    assert driver.is_right(last)


def test_a_job_may_be_cancelled_from_inside_its_own_emit():
    driver, events = PaperDriver(), []

    def emit(event):
        events.append(event)
        generation.cancel()

    job = Job(prompt=[1], tokenizer=ByteTokenizer(), options=Options(num_predict=1), emit=emit)
    generation = driver.batcher.prepare(job)
    generation.start()
    assert (driver.drain(), len(events)) == (1, 1)


@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.parametrize("prefix_cache", [True, False])
def test_jobs_that_each_fit_all_finish_though_together_they_do_not(memory, prefix_cache):
    driver = PaperDriver(
        PaperDecoder(context=400, memory=memory), prefix_cache=prefix_cache, speculation=False
    )
    calls = [driver.start(words(seed, 50), 300) for seed in range(4)]
    driver.drain()
    assert all(len(call.finished.tokens) == 300 and driver.is_right(call) for call in calls)
    assert [call.warnings for call in calls] == [[], *[["request_suspended"]] * 3]
    if prefix_cache:
        assert driver.decoder.decoded == 4 * 349, "a preempted job comes back from RAM"


def test_idle_prefixes_go_before_anyone_is_preempted():
    driver = PaperDriver(PaperDecoder(context=400))
    driver.run(words(1, 300))
    calls = [driver.start(words(seed, 50), 100) for seed in (2, 3)]
    driver.drain()
    assert all(driver.is_right(call) and not call.warnings for call in calls)


def test_a_large_job_is_not_overtaken_for_ever_by_small_ones():
    driver = PaperDriver(PaperDecoder(context=400))
    driver.start(words(1, 100), 20)
    large, small = driver.start(words(2, 380)), driver.start(words(3, 10))
    while not large.events:
        assert not small.events
        driver.step()


def test_a_lone_job_reads_less_at_once_when_the_engine_refuses_a_batch():
    class Cramped(PaperDecoder):
        def decode(self, spans):
            return None if len(spans[0].tokens) > 40 else super().decode(spans)

    driver = PaperDriver(Cramped())
    assert driver.is_right(driver.run(words(1, 200)))


def test_an_engine_that_never_has_room_fails_the_job_and_does_not_spin():
    decoder = PaperDecoder()
    decoder.decode = lambda spans: None
    [failed] = PaperDriver(decoder).run(words(1, 200)).events
    assert failed.code == "out_of_memory"


def test_a_failed_decode_fails_the_running_jobs_and_the_waiting_go_on():
    class Faulty(PaperDecoder):
        def decode(self, spans):
            rows = super().decode(spans)
            if len(self.steps) == 3:
                raise MoorageError("The card fell off the bus.")
            return rows

    driver = PaperDriver(Faulty(sequences=2))
    *running, waiting = (driver.start(words(seed, 10)) for seed in range(3))
    driver.drain()
    assert all(
        call.events[-1] == Failed(code="failed", cause="The card fell off the bus.") for call in running
    )
    assert driver.is_right(waiting)


def test_a_failed_sampler_fails_its_own_job_alone():
    class Fussy(Greedy):
        def __init__(self, job):
            self.broken = job.prompt[0] == 1

        def sample(self, logits):
            if self.broken:
                raise BadRequestError("No token is allowed.")
            return super().sample(logits)

    driver = PaperDriver(sampler=Fussy)
    broken, sound = driver.start(words(1, 10)), driver.start(words(2, 10))
    driver.drain()
    assert [event.code for event in broken.events] == ["bad_request"]
    assert driver.is_right(sound)


def test_forced_tokens_stop_at_the_end_token():
    class Forcing(Greedy):
        def fast_forward(self, limit):
            return [*b"ok", END, *b"no"]

    call = PaperDriver(sampler=Forcing).run([1], 20, grammar="any")
    assert (call.text, call.finished.reason) == ("ok", "stop")


def test_a_long_forced_run_is_read_in_chunks_beside_the_other_replies():
    class Forcing(Greedy):
        def __init__(self, job):
            self.runs = iter([[], words(3, 600)])

        def fast_forward(self, limit):
            return next(self.runs, [])

    driver = PaperDriver(sampler=Forcing, speculation=False)
    forced, other = driver.start(words(1, 10), 610, grammar="any"), driver.start(words(2, 10), 20)
    for tokens in range(1, 21):
        driver.step()
        assert len(other.text) == tokens
    assert max(sum(step.values()) for step in driver.decoder.steps) <= 65
    assert len(forced.finished.tokens) == 610 and driver.is_right(other)


def test_the_invariants_notice_a_slot_that_does_not_match_its_job():
    driver = PaperDriver()
    driver.start(words(1, 10))
    driver.step()
    driver.batcher.scheduler.running[0].slot.tokens[3] += 1
    with pytest.raises(AssertionError, match="other than its job's tokens"):
        check_invariants(driver.batcher)


def test_an_image_that_fails_costs_only_its_own_request():
    def refuse(sequence, media):
        raise MoorageError("The image could not be encoded.")

    driver = PaperDriver()
    driver.decoder.decode_media = refuse
    bystander = driver.start(words(1, 10), 20)
    driver.step()
    seeing = driver.start([1, Picture(b"a"), 2])
    driver.drain()
    assert "could not be encoded" in str(seeing.events[-1])
    assert driver.is_right(bystander)
