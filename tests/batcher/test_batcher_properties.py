"""Whatever comes, in whatever order, every job gets the one right reply and the books balance."""

from functools import partial
from itertools import count

from hypothesis import given
from hypothesis import strategies as st

from moorage.sdk.batcher._detokenizer import Detokenizer
from moorage.sdk.batcher._tokens import common_prefix
from tests.batcher.paper import MEMORIES, PaperDecoder, PaperDriver, Picture, copycat, words

PARTS = [words(1, 40), words(2, 45), words(3, 3), [7] * 20, [Picture(b"a", 12)], [Picture(b"b", 30)]]
prompts = st.lists(st.sampled_from(PARTS), max_size=3).map(lambda parts: [*sum(parts, []), 5])  # noqa: RUF017
actions = st.one_of(
    st.tuples(st.just("start"), prompts, st.integers(1, 90), st.sampled_from(["", "", "other"])),
    st.tuples(st.just("prioritise"), prompts, st.integers(1, 90), st.sampled_from([-1, 1, 2, 100])),
    st.tuples(st.just("score"), prompts, st.sampled_from([0, 1, 100])),
    st.tuples(st.just("continue"), st.integers(0, 9)),
    st.tuples(st.just("cancel"), st.integers(0, 9)),
    st.tuples(st.just("step"), st.integers(1, 40)),
)
memories = st.sampled_from(
    [*({"memory": memory} for memory in MEMORIES), {"memory": "recurrent", "rollback": 3}]
)
traits = st.fixed_dictionaries(
    {
        "sequences": st.integers(1, 4),
        "context": st.sampled_from([150, 260, 1000]),
        "batch": st.sampled_from([4, 33, 128]),
        "outputs": st.sampled_from([4, 36]),
        "token_cost": st.sampled_from([0.01, 0.3]),
    }
)
switches = st.fixed_dictionaries(
    {
        "prefix_cache": st.sampled_from([True, True, False]),
        "prefix_cache_ram": st.sampled_from([10**9, 20_000, 0]),
        "speculation": st.sampled_from([True, True, False]),
    }
)


@given(
    memories,
    traits,
    st.sampled_from([0, 3]),
    switches,
    st.booleans(),
    st.lists(actions, min_size=4, max_size=20),
)
def test_every_job_gets_the_right_reply(memory, traits, spare, switches, drafted, actions):
    traits = traits | memory | {"sequences": traits["sequences"] + spare, "spare_sequences": spare}
    draft = PaperDecoder(copycat, step_cost=0.1, **traits) if drafted else None
    driver = PaperDriver(
        PaperDecoder(copycat, **traits), draft=draft, clock=partial(next, count()), **switches
    )
    calls, scored, cancelled = [], [], {}
    for action in actions:
        match action:
            case ("start", prompt, length, scope):
                calls.append(driver.start(prompt, length, scope=scope))
            case ("prioritise", prompt, length, priority):
                calls.append(driver.start(prompt, length, priority=priority))
            case ("score", prompt, priority):
                text = [token for token in prompt if isinstance(token, int)]
                scored.append(driver.start(text, priority=priority, logprobs=1, prompt_logprobs=True))
            case ("continue", index) if index < len(calls):
                prompt = [*calls[index].prompt, *calls[index].text.encode(), 6]
                if sum(getattr(item, "tokens", 1) for item in prompt) < traits["context"]:
                    calls.append(driver.start(prompt, 30))
            case ("cancel", index) if index < len(calls):
                calls[index].generation.cancel()
                cancelled[index] = len(calls[index].events)
            case ("step", steps):
                for _ in range(steps):
                    if not driver.step():
                        driver.batcher.tidy()
    driver.drain()
    for index, call in enumerate(calls):
        assert len(call.events) == cancelled[index] if index in cancelled else driver.is_right(call)
    assert all(driver.is_right(call) and driver.is_scored_right(call) for call in scored)
    assert not any(slot.busy for slot in driver.batcher.cache.slots)


texts = st.text("ab.é☃😀", max_size=20)


@given(texts, st.lists(st.text("ab.é😀", max_size=4), max_size=3), st.lists(st.integers(0, 80)))
def test_stop_strings_and_characters_survive_any_split(text, stops, cuts):
    want = text, None
    for end in range(len(text), 0, -1):
        if met := [stop for stop in stops if stop and text[:end].endswith(stop)]:
            want = text[: end - len(max(met, key=len))], max(met, key=len)
    reply, data, cuts, got = Detokenizer(stops), text.encode(), sorted(cuts), ""
    for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True):
        if reply.stop is None:
            got += reply.feed(data[start:end])
    assert (got + reply.finish(), reply.stop) == want


@given(st.lists(st.binary(max_size=4)))
def test_any_bytes_become_text_that_can_be_sent(pieces):
    reply = Detokenizer(())
    text = "".join(map(reply.feed, pieces)) + reply.finish()
    assert b"".join(pieces).decode(errors="replace").startswith(text)


@given(st.integers(0, 700), st.integers(0, 300), st.integers(0, 300))
def test_the_common_prefix_is_exact(shared, first, second):
    start = list(range(shared))
    assert common_prefix(start + [-1] * first, start + [-2] * second) == shared
