"""The choice of a member, and what it is told of a request."""

from itertools import permutations

import pytest

from benchmarks.pool_simulation import simulate
from moorage import sdk
from moorage.plugins.pool.choice import Job, Offer, Report, choose
from moorage.plugins.pool.jobs import job_of, worth_publishing
from moorage.plugins.pool.secret import Secret

JOB = Job(model="m", prompt_tokens=2000, reply_tokens=100, prefixes=((1, 1000), (2, 1900), (3, 2000)))
SECRET = Secret("one")


def offer(**changes):
    usual = {
        "slots": 4,
        "tokens_per_second": 50,
        "prompt_tokens_per_second": 1000,
        "load_seconds": 5,
        "loaded": True,
    }
    return Offer(**usual | changes)


def member(url, prefixes=(), draining=False, beside=None, **changes):
    offers = {"m": offer(**changes)} | ({"other": beside} if beside else {})
    return Report(url=url, offers=offers, prefixes=frozenset(prefixes), draining=draining)


@pytest.mark.parametrize(
    ("better", "worse"),
    [
        pytest.param({"prefixes": [2]}, {"prefixes": [1]}, id="the longer prefix"),
        pytest.param({"prefixes": [2], "requests": 3}, {}, id="a prefix over an idle member"),
        pytest.param({}, {"prefixes": [2], "requests": 20}, id="an idle member over a long queue"),
        pytest.param({"requests": 1}, {"loaded": False}, id="a loaded model"),
        pytest.param({"loaded": False}, {"requests": 8}, id="a load over a long queue"),
        pytest.param({"loaded": False}, {"tokens_per_second": 4}, id="a load over a slow machine"),
        pytest.param({"loaded": False, "requests": 1}, {"loaded": False}, id="a load that has begun"),
        pytest.param(
            {"loaded": False, "beside": offer()},
            {"loaded": False, "fits": False, "beside": offer()},
            id="no eviction",
        ),
        pytest.param({}, {"beside": offer(requests=1)}, id="no busy neighbour"),
        pytest.param({"background": 40}, {"requests": 1}, id="background work, which yields"),
        pytest.param({"requests": 50}, {"draining": True}, id="not draining"),
        pytest.param({"requests": 50}, {"failing": True}, id="not failing"),
    ],
)
def test_it_prefers(better, worse):
    assert choose([member("here", **worse), member("there", **better)], JOB, "here").url == "there"


def test_a_tie_stays_here_but_all_members_agree_where_to_load():
    assert [choose(map(member, "abc"), JOB, here).url for here in "abc"] == ["a", "b", "c"]
    cold = [member(url, loaded=False) for url in "abc"]
    assert len({choose(order, JOB, order[0].url).url for order in permutations(cold)}) == 1
    assert choose([Report(url="a", offers={})], JOB, "a") is None


def hashes(*texts, key="ann", secret=SECRET, **fields):
    messages = tuple(sdk.Message(role="user", content=(text,)) for text in texts)
    request = sdk.GenerateRequest(model="m", input=sdk.Chat(messages=messages), **fields)
    return job_of("m", request, sdk.Caller(key=key), secret)


def found(earlier, later):
    return max(
        (tokens for digest, tokens in later.prefixes if digest in worth_publishing(earlier)), default=0
    )


def test_a_later_turn_or_another_question_finds_the_prefix():
    document = "word " * 4000
    first = hashes(document + "Why?")
    assert found(first, hashes(document + "Why?", "And?")) == first.prompt_tokens
    assert found(first, hashes(document + "How?")) > 0.9 * first.prompt_tokens


def test_no_hash_is_shared_with_another_key_salt_or_pool():
    others = [hashes("hi", key="bob"), hashes("hi", cache_salt="s"), hashes("hi", secret=Secret("two"))]
    assert found(hashes("hi"), hashes("hi")) and not any(found(hashes("hi"), other) for other in others)


@pytest.mark.parametrize("size", [(6, 300), pytest.param((200, 10_000), marks=pytest.mark.slow)])
def test_in_a_simulation_it_beats_least_connections(size):
    plain, pooled = (simulate(*size, pooled=each) for each in (False, True))
    assert pooled["later turns cached, %"] >= 90
    assert all(2 * pooled[figure] <= plain[figure] for figure in ("loads", "first token, mean s"))
