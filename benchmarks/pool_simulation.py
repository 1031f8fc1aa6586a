"""The pool's choice of a member, simulated beside least connections: `python -m benchmarks.pool_simulation`.

Members have three speeds, up to ten models on disk, and room for two. Each five members bring a model.
They report as seldom as real ones do in a pool of that size, and none knows what has been sent since. Least
connections knows every count at once, and which members have the model.
"""

import heapq
import random
import statistics
import time
from argparse import ArgumentParser
from collections import Counter
from dataclasses import dataclass, field

from moorage.plugins.pool.choice import Job, Offer, Report, choose
from moorage.plugins.pool.directory import PAUSE_SECONDS
from moorage.sdk.terminal import print_table

_SPEEDS = ((15, 150), (50, 1500), (120, 4000))
"""Tokens a second, of replies and of prompts."""
_ON_DISK, _LOADED, _SLOTS, _CACHED = 10, 2, 4, 50
_LOAD_SECONDS, _TURNS, _THINKING_SECONDS = 8, 5, 30
_OPENING_TOKENS, _TURN_TOKENS, _REPLY_TOKENS = 2000, 200, 150
_SECONDS_APART = 20
"""Between new conversations, for each member."""


@dataclass
class _Member:
    url: str
    speeds: tuple[int, int]
    on_disk: list[str]
    slots: dict[str, list[float]] = field(default_factory=dict)
    """For each loaded model, when each of its slots is free. The most recently used model is last."""
    requests: Counter[str] = field(default_factory=Counter)
    cache: dict[int, int] = field(default_factory=dict)
    loads: int = 0

    def report(self) -> Report:
        offers = {
            model: Offer(
                slots=_SLOTS,
                tokens_per_second=self.speeds[0],
                prompt_tokens_per_second=self.speeds[1],
                load_seconds=_LOAD_SECONDS,
                loaded=model in self.slots,
                fits=len(self.slots) < _LOADED,
                requests=self.requests[model],
            )
            for model in self.on_disk
        }
        return Report(url=self.url, offers=offers, prefixes=frozenset(self.cache))

    def run(self, job: Job, now: float) -> tuple[float, float, bool]:
        """When the first token comes, when the reply ends, and whether its prefix was cached."""
        if job.model not in self.slots:
            room_at = max(self.slots.pop(next(iter(self.slots)))) if len(self.slots) == _LOADED else now
            self.slots[job.model] = [max(now, room_at) + _LOAD_SECONDS] * _SLOTS
            self.loads += 1
        slots = self.slots[job.model] = self.slots.pop(job.model)
        start = max(now, heapq.heappop(slots))
        crowding = 1 + 0.4 * sum(end > start for ends in self.slots.values() for end in ends)
        cached = max(self.cache.pop(digest, 0) for digest, _ in job.prefixes)
        first = start + crowding * (job.prompt_tokens - cached) / self.speeds[1]
        heapq.heappush(slots, end := first + crowding * _REPLY_TOKENS / self.speeds[0])
        self.cache[job.prefixes[-1][0]] = job.prompt_tokens
        if len(self.cache) > _CACHED:
            del self.cache[next(iter(self.cache))]
        self.requests[job.model] += 1
        return first, end, cached > 0


def simulate(members: int, conversations: int, *, pooled: bool, seed: int = 1) -> dict[str, float]:
    rng, models = random.Random(seed), [f"model-{number}" for number in range(max(members // 5, 4))]
    on_disk = min(_ON_DISK, len(models))
    pool = {str(n): _Member(str(n), _SPEEDS[n % 3], rng.sample(models, on_disk)) for n in range(members)}
    holders = {model: [m for m in pool.values() if model in m.on_disk] for model in models}
    wanted = rng.choices(models, [1 / rank for rank in range(1, len(models) + 1)], k=conversations)
    duration = conversations * _SECONDS_APART / members
    events = sorted((rng.uniform(0, duration), number, 0, "") for number in range(conversations))
    reports, changed, reported_at = {}, set(pool), -1.0
    waits, hits, choosing = [], [], 0.0
    while events:
        now, number, turn, ended_on = heapq.heappop(events)
        model = wanted[number]
        if ended_on:
            pool[ended_on].requests[model] -= 1
            changed.add(ended_on)
            if turn + 1 < _TURNS:
                heapq.heappush(events, (now + rng.expovariate(1 / _THINKING_SECONDS), number, turn + 1, ""))
            continue
        prefixes = tuple(
            (number * _TURNS + each, _OPENING_TOKENS + each * _TURN_TOKENS) for each in range(turn + 1)
        )
        job = Job(model=model, prompt_tokens=prefixes[-1][1], reply_tokens=100, prefixes=prefixes)
        if pooled:
            if now - reported_at > 2 * PAUSE_SECONDS * members:  # a writer's pause, and then a reader's
                reports |= {url: pool[url].report() for url in sorted(changed)}
                changed, reported_at = set(), now
            began = time.process_time()
            member = pool[choose(reports.values(), job, str(rng.randrange(members))).url]
            choosing += time.process_time() - began
        else:
            member = min(holders[model], key=lambda each: (each.requests.total(), rng.random()))
        first, end, was_cached = member.run(job, now)
        changed.add(member.url)
        heapq.heappush(events, (end, number, turn, member.url))
        waits.append(first - now)
        hits += [was_cached] * (turn > 0)
    return {
        "later turns cached, %": 100 * statistics.mean(hits),
        "loads": sum(member.loads for member in pool.values()),
        "first token, mean s": statistics.mean(waits),
        "first token, p95 s": statistics.quantiles(waits, n=20)[-1],
        "one choice, ms": 1000 * choosing / len(waits),
    }


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--members", type=int, default=200)
    parser.add_argument("--conversations", type=int, default=10_000)
    args = parser.parse_args()
    columns = [simulate(args.members, args.conversations, pooled=pooled) for pooled in (False, True)]
    rows = [(name, *(f"{column[name]:,.2f}" for column in columns)) for name in columns[0]]
    print_table(("", "least connections", "pool"), rows)
