"""A pool beside HAProxy's `leastconn` alone, and the cost of handing a request on.

`python -m benchmarks.pool CHAT.gguf`. Three members with one thread each run on loopback. Each has the same
four models, which are copies of the file, and room for two. Four clients take turns in 24 conversations.
"""

import json
import random
import shutil
import statistics
import sys
import tempfile
import time
from argparse import ArgumentParser
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import httpx

from moorage.sdk.terminal import print_table
from tests.pool.cluster import Cluster, parrots

_MODELS, _CONVERSATIONS, _TURNS, _CLIENTS = 4, 24, 6, 4
_OPENING_WORDS, _TURN_WORDS, _REPLY_TOKENS = 300, 20, 16
_WORDS = "the a boat rope tide wind harbour sails north slowly under old green and of with past two".split()  # noqa: SIM905
_FOUND = 0.9
"""A turn has found its cache if at least this share of the turn before was cached."""
_HANDOFFS = 500


@dataclass
class Turn:
    first_token_seconds: float
    prompt_tokens: int
    found_cache: bool | None
    """None for a conversation's first."""


def _take_turn(http: httpx.Client, model: str, messages: list[dict[str, str]], earlier: Turn | None) -> Turn:
    options = {"max_tokens": _REPLY_TOKENS, "temperature": 0, "stream_options": {"include_usage": True}}
    body = {"model": model, "messages": messages, "stream": True, **options}
    began, first, text, usage = time.perf_counter(), 0.0, "", {}
    with http.stream("POST", "/v1/chat/completions", json=body) as response:
        response.raise_for_status()
        for event in (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")):
            usage = event.get("usage") or usage
            for choice in event["choices"]:
                text += choice["delta"].get("content") or ""
                if text or choice["finish_reason"]:
                    first = first or time.perf_counter() - began
    messages.append({"role": "assistant", "content": text})
    found = earlier and usage["prompt_tokens_details"]["cached_tokens"] >= _FOUND * earlier.prompt_tokens
    return Turn(first, usage["prompt_tokens"], found)


def _client(url: str, seed: str) -> list[Turn]:
    """Its conversations are interleaved at random, as those of people who pause to think are."""
    rng, count = random.Random(seed), _CONVERSATIONS // _CLIENTS
    chats = [(f"model-{rng.randrange(_MODELS)}", [], []) for _ in range(count)]
    with httpx.Client(base_url=url, timeout=300, trust_env=False) as http:
        for model, messages, turns in rng.sample(chats * _TURNS, count * _TURNS):
            words = rng.choices(_WORDS, k=_TURN_WORDS if turns else _OPENING_WORDS)
            messages.append({"role": "user", "content": " ".join(words)})
            turns.append(_take_turn(http, model, messages, turns[-1] if turns else None))
    return [turn for _, _, turns in chats for turn in turns]


def conversations(folder: Path, file: Path, seed: int, *, pooled: bool) -> dict[str, float]:
    config = "[server]\nmax_loaded_models = 2\n[defaults]\nthreads = 1\n"
    for number in range(_MODELS):
        config += f'[models.model-{number}]\nsource = "{shutil.copy(file, folder / f"{number}.gguf")}"\n'
    with Cluster(folder, config, [{}] * 3, pooled=pooled, balanced=True) as cluster:
        began = time.perf_counter()
        with ThreadPoolExecutor(_CLIENTS) as threads:
            clients = threads.map(_client, [cluster.url] * _CLIENTS, [f"{seed} {n}" for n in range(_CLIENTS)])
            turns = [turn for client in clients for turn in client]
        waits = [turn.first_token_seconds * 1000 for turn in turns]
        return {
            "later turns cached, %": 100
            * statistics.mean(t.found_cache for t in turns if t.found_cache is not None),
            "loads": sum(len(member.log("model_loaded")) for member in cluster.members),
            "first token, mean ms": statistics.mean(waits),
            "first token, median ms": statistics.median(waits),
            "first token, p95 ms": statistics.quantiles(waits, n=20)[-1],
            "whole run, s": time.perf_counter() - began,
        }


def handoff(folder: Path, size: int) -> dict[str, float]:
    """Median milliseconds for a whole request to a model that computes nothing. The routes take turns."""
    envs = [parrots(folder, ""), parrots(folder, "parrot")]
    messages = [{"role": "user", "content": "x" * size}, {"role": "user", "content": "x"}]
    with (
        Cluster(folder / "pool", "", envs) as pool,
        Cluster(folder / "alone", "", envs[1:], pooled=False) as alone,
    ):
        routes = {"no pool": alone.members[0], "served here": pool.members[1], "handed on": pool.members[0]}
        times: dict[str, list[float]] = {name: [] for name in routes}
        for _ in range(_HANDOFFS):
            for name, member in routes.items():
                time.sleep(0.01)  # Each request then finds the reports stale, and reads Valkey.
                began = time.perf_counter()
                member.http.post(
                    "/v1/chat/completions", json={"model": "parrot", "messages": messages}
                ).raise_for_status()
                times[name].append((time.perf_counter() - began) * 1000)
    return {f"{name}, ms": statistics.median(each) for name, each in times.items()}


def _show(columns: dict[str, dict[str, float]]) -> None:
    names = next(iter(columns.values()))
    print_table(
        ("", *columns), [(name, *(f"{each[name]:,.2f}" for each in columns.values())) for name in names]
    )


def main() -> int:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", choices=("leastconn", "pool", "handoff"))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        columns = {}
        for name in (name for name in ("leastconn", "pool") if args.only in (None, name)):
            (folder := Path(temporary, name)).mkdir()
            columns[name] = conversations(folder, args.model, args.seed, pooled=name == "pool")
        if columns:
            _show(columns)
        if args.only in (None, "handoff"):
            _show({f"{size:,} bytes": handoff(Path(temporary, str(size)), size) for size in (1000, 100_000)})
    return 0


if __name__ == "__main__":
    sys.exit(main())
