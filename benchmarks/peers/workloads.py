"""What is measured. Each workload runs once on one server, and returns one figure."""

import json
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

from benchmarks.peers.client import CHAT, Answer, BenchmarkError, Messages, text_of
from benchmarks.peers.prose import Prose
from benchmarks.peers.servers import SLOTS, Server

_HELPFUL = "You are a helpful assistant."
_AGENT = (
    "You are a coding agent. In each turn, say in one sentence what you will change. "
    "Then give the whole new file in a code block, which is saved and tested."
)
_PERSON = {
    "type": "object",
    "properties": {
        "first_name": {"type": "string", "maxLength": 20},
        "occupation": {"type": "string", "maxLength": 20},
        "age_in_years": {"type": "integer", "minimum": 0, "maximum": 120},
        "favourite_season": {"enum": ["spring", "summer", "autumn", "winter"]},
        "lives_by_the_sea": {"type": "boolean"},
    },
    "required": ["first_name", "occupation", "age_in_years", "favourite_season", "lives_by_the_sea"],
    "additionalProperties": False,
}


@dataclass(frozen=True)
class Workload:
    key: str
    title: str
    unit: str
    run: Callable[[Server, Prose], float]
    target: float | None = None
    """The least that Moorage should reach, as a multiple of llama-server with its defaults."""
    draft_target: float | None = None
    """The same, with a draft model."""
    generates: bool = False
    """Whether llama-server's flags for speculation can matter, and so are tried too."""
    flags_target: float = 0.95
    """The same as `target`, against the best of those."""
    warms_up: bool = False
    """Whether its first run loads or builds something, and so is not counted."""
    repeats: bool = True
    compares: bool = True
    """False where no peer has such a figure."""
    model: str = CHAT

    @property
    def is_rate(self) -> bool:
        return self.unit.endswith("/s")


def chat(user: str, system: str = _HELPFUL) -> list[dict[str, str]]:
    return [{"role": "system", "content": system}, {"role": "user", "content": user}]


def _together(server: Server, chats: Sequence[Messages], max_tokens: int) -> tuple[list[Answer], float]:
    """The answers, and the seconds until the last was complete."""
    with ThreadPoolExecutor(len(chats)) as threads:
        started = time.perf_counter()
        answers = list(threads.map(lambda messages: server.client.chat(messages, max_tokens), chats))
        return answers, time.perf_counter() - started


def _streams(count: int) -> Callable[[Server, Prose], float]:
    def run(server: Server, prose: Prose) -> float:
        answers, seconds = _together(server, [chat(prose.story_request()) for _ in range(count)], 128)
        return sum(answer.tokens for answer in answers) / seconds

    return run


def _deep_stream(server: Server, prose: Prose) -> float:
    """Timed from the first token: reading the prompt has a row of its own."""
    answer = server.client.chat(chat(prose.story_request(), prose.passage(1300)), 128)
    return (answer.tokens - 1) / (time.perf_counter() - answer.arrivals[0])


def _new_prompt(server: Server, prose: Prose) -> float:
    return 1 / _together(server, [chat(f"{prose.passage(1000)}\n\n{prose.question()}")], 4)[1]


def _shared_prompt(server: Server, prose: Prose) -> float:
    system = prose.passage(1000)
    return SLOTS / _together(server, [chat(prose.question(), system) for _ in range(SLOTS)], 8)[1]


def _edit(text: Callable[[Prose], str]) -> Callable[[Server, Prose], float]:
    """Timed from the first token: reading the prompt has a row of its own."""

    def run(server: Server, prose: Prose) -> float:
        request = f"Repeat this text exactly, correcting any spelling mistakes:\n\n{text(prose)}"
        answer = server.client.chat(chat(request), 150, temperature=0)
        return (answer.tokens - 1) / (time.perf_counter() - answer.arrivals[0])

    return run


def _code(server: Server, prose: Prose) -> float:
    answer = server.client.chat(chat(prose.program_request()), 128, temperature=0)
    return (answer.tokens - 1) / (time.perf_counter() - answer.arrivals[0])


def _agent(server: Server, prose: Prose) -> float:
    """The turns after the first are timed whole, from the request to the last token."""
    name, source = prose.function()
    messages = chat(f"read_file returned:\n```python\n{source}```\nAdd a comment above `{name}`.", _AGENT)
    answer, tokens, seconds = server.client.chat(messages, 160), 0, 0.0
    for request in prose.changes(name):
        messages += {"role": "assistant", "content": answer.text}, {"role": "user", "content": request}
        answer = server.client.chat(messages, 160)
        tokens, seconds = tokens + answer.tokens, seconds + time.perf_counter() - answer.sent
    return tokens / seconds


def _objects(server: Server, prose: Prose) -> float:
    shape = {"type": "json_schema", "json_schema": {"name": "person", "schema": _PERSON, "strict": True}}
    profiles = [prose.profile() for _ in range(4)]
    started = time.perf_counter()
    answers = [
        server.client.chat(chat(_in_words(profile)), 200, response_format=shape, temperature=0)
        for profile in profiles
    ]
    seconds = time.perf_counter() - started
    return sum(map(_is_right, answers, profiles)) / seconds


def _in_words(profile: dict[str, Any]) -> str:
    return (
        "{first_name} is a {occupation}, is {age_in_years} years old, likes {favourite_season} best, "
        "and {} by the sea. Describe this person as JSON."
    ).format("lives" if profile["lives_by_the_sea"] else "does not live", **profile)


def _is_right(answer: Answer, profile: dict[str, Any]) -> bool:
    """Every value must be the prompt's. Only case is forgiven."""
    try:
        return json.loads(answer.text.lower()) == json.loads(json.dumps(profile).lower())
    except ValueError:
        return False


@cache
def _conversations(server: Server, count: int) -> list[list[dict[str, str]]]:
    """Begun in the warm-up, and carried on by every later round."""
    return [chat("Hello.", Prose(f"conversation {index} of {count}").passage(500)) for index in range(count)]


def _turns(count: int) -> Callable[[Server, Prose], float]:
    def run(server: Server, prose: Prose) -> float:
        conversations, started = _conversations(server, count), time.perf_counter()
        for messages in conversations:
            messages.append({"role": "assistant", "content": server.client.chat(messages, 12).text})
            messages.append({"role": "user", "content": prose.question()})
        return count / (time.perf_counter() - started)

    return run


def _cached_share(server: Server, prose: Prose) -> float:
    """Over 30 turns, each a thirtieth of the context or so, of a chat that has overflowed already."""
    messages, words, usages = chat("Hello."), server.terms.context // 40, []
    for turn in range(70):
        messages += (
            {"role": "assistant", "content": "Go on."},
            {"role": "user", "content": prose.passage(words)},
        )
        if turn >= 39:
            body = {"model": CHAT, "messages": messages, "max_tokens": 1}
            usages.append(server.client.call("/v1/chat/completions", body)["usage"])
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages[1:])
    return 100 * cached / sum(usage["prompt_tokens"] for usage in usages[1:])


def _first_token(server: Server, prose: Prose) -> float:
    answers = [server.client.chat(chat(prose.story_request()), 2) for _ in range(3)]
    return 1000 * statistics.median(answer.first_token for answer in answers)


def _worst_gap(server: Server, prose: Prose) -> float:
    """A reply that ends before the other prompt has been read shows nothing, and is tried again."""
    for _ in range(5):
        stream: Any = server.client.stream(chat(prose.story_request()), 600)
        with closing(stream), ThreadPoolExecutor(1) as thread:
            arrivals = (time.perf_counter() for chunk in stream if text_of(chunk))
            seen = [next(arrivals, 0.0)]
            other = thread.submit(server.client.chat, chat(prose.passage(1000)), 1)
            for arrival in arrivals:
                seen.append(arrival)
                if other.done() and other.result():
                    return 1000 * max(later - earlier for earlier, later in pairwise(seen))
    raise BenchmarkError(f"No reply of {server.name} lasted while another prompt was read.")


def _cold_start(server: Server, prose: Prose) -> float:
    server.unload()
    started = time.perf_counter()
    server.wake()
    return 1000 * (server.client.chat(chat(prose.story_request()), 2).arrivals[0] - started)


def _resumed(server: Server, prose: Prose) -> float:
    """The time includes loading the model."""
    messages = chat(prose.question(), prose.passage(1200))
    messages.append({"role": "assistant", "content": server.client.chat(messages, 12).text})
    server.unload()
    started = time.perf_counter()
    server.wake()
    answer = server.client.chat([*messages, {"role": "user", "content": prose.question()}], 2)
    return 1000 * (answer.arrivals[0] - started)


def _resident(server: Server, prose: Prose) -> float:
    server.client.chat(chat(prose.story_request()), 16)
    return server.process.resident() / 2**20


def _idle(server: Server, prose: Prose) -> float:
    server.unload()
    return server.process.resident() / 2**20


WORKLOADS = (
    Workload("memory", "resident, the model loaded", "MiB", _resident, 1.0, repeats=False),
    Workload(
        "one", "one sampled stream", "tokens/s", _streams(1), 1.6, 1.8, generates=True, flags_target=1.0
    ),
    Workload("deep", "one stream behind 1,500 tokens", "tokens/s", _deep_stream, 1.4, generates=True),
    Workload("four", "four streams", "tokens/s", _streams(SLOTS), 2.1, generates=True, flags_target=1.0),
    Workload(
        "code",
        "a short program, greedily",
        "tokens/s",
        _code,
        draft_target=2.7,
        generates=True,
        flags_target=1.05,
    ),
    Workload("prompt", "a new 1,000-word prompt", "requests/s", _new_prompt, 2.3),
    Workload(
        "shared", "four at once behind a new 1,000-word system prompt", "requests/s", _shared_prompt, 7.0
    ),
    Workload(
        "edit",
        "a reply that mostly repeats its prompt",
        "tokens/s",
        _edit(Prose.paragraph),
        4.0,
        generates=True,
    ),
    Workload(
        "muddle",
        "a reply that muddles its prompt's look-alike sentences",
        "tokens/s",
        _edit(lambda prose: prose.passage(130)),
        generates=True,
    ),
    Workload(
        "json", "a five-field JSON Schema", "right objects/s", _objects, 2.5, generates=True, warms_up=True
    ),
    Workload("agent", "an agent's later turns", "tokens/s", _agent, 2.5, generates=True),
    Workload("turns", "eight long conversations over four slots", "turns/s", _turns(8), 1.0, warms_up=True),
    Workload("overflow", "sixteen of them, which overflow the context", "turns/s", _turns(16), warms_up=True),
    Workload(
        "cached", "cached share of an overflowed chat", "%", _cached_share, repeats=False, compares=False
    ),
    Workload("first", "first token, a short prompt", "ms", _first_token),
    Workload("gap", "worst gap while another prompt is read", "ms", _worst_gap),
    Workload("cold", "first token from an unloaded model", "ms", _cold_start),
    Workload("resume", "a 1,200-word conversation, resumed after an unload", "ms", _resumed, 10),
    Workload("idle", "resident, no model loaded", "MiB", _idle, repeats=False),
)
