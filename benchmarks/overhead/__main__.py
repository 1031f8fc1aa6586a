"""Run with `python -m benchmarks.overhead`: a real server and runner, over an engine that only waits."""

import argparse
import json
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks.overhead import idle_engine
from benchmarks.overhead.model import write_model
from benchmarks.peers.client import CHAT, Client
from benchmarks.peers.workloads import chat
from moorage.sdk.testing import LiveServer, install_plugin

BUDGETS = {1: 0.2, 16: 1.0}
"""Milliseconds a step, by the number of streams."""
_LONG_STRING = {"type": "json_schema", "json_schema": {"name": "text", "schema": {"type": "string"}}}
_REQUESTS: dict[str, dict[str, object]] = {
    "plain": {},
    "grammar and penalties": {
        "response_format": _LONG_STRING,
        "presence_penalty": 0.5,
        "frequency_penalty": 0.5,
        "repeat_penalty": 1.1,
    },
}
_WAITS = ("spins", "sleeps")


def time_steps(client: Client, timings: Path, streams: int, steps: int, request: str) -> list[float]:
    """The milliseconds before each step in which every stream had one token."""
    timings.write_text("")
    with ThreadPoolExecutor(streams) as threads:
        list(threads.map(lambda n: client.chat(chat(str(n)), steps, **_REQUESTS[request]), range(streams)))
    records = (line.split() for line in timings.read_text().splitlines()[1:])
    return [1000 * float(seconds) for tokens, seconds in records if int(tokens) == streams]


def measure(folder: Path, vocabulary: int, wait: str, steps: int) -> None:
    timings = folder / "timings"
    env = install_plugin(folder / "plugin", "idle-engine", Path(idle_engine.__file__).read_text())
    env |= {
        idle_engine.TIMINGS: str(timings),
        idle_engine.VOCABULARY: str(vocabulary),
        idle_engine.WAIT: wait,
    }
    source = json.dumps(str(write_model(folder / "model.gguf", vocabulary)))
    # N-gram drafts are looked for in every step, as by default. They are seldom found: the text is random.
    config = f'[models.{CHAT}]\nsource = {source}\nplacement = "cpu"\nparallel = 16\ncontext = 32768\n'
    with LiveServer(config, folder / "home", env) as server:
        client = Client(urlsplit(server.url).port or 0)
        for (streams, budget), request in product(BUDGETS.items(), _REQUESTS):
            times = time_steps(client, timings, streams, steps, request)
            figures = statistics.median(times), statistics.quantiles(times, n=100)[-1]
            cells = [
                wait,
                f"{vocabulary:,}",
                str(streams),
                request,
                *(f"{figure:.2f}" for figure in figures),
                str(budget),
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead", description=__doc__)
    parser.add_argument("--vocabulary", type=int, nargs="+", default=[2048, 49_152, 151_936])
    parser.add_argument("--wait", nargs="+", choices=_WAITS, default=_WAITS)
    parser.add_argument("--steps", type=int, default=600)
    arguments = parser.parse_args()
    print(
        "| the engine | vocabulary | streams | request | median, ms | 99th percentile | budget |\n"
        + "|---" * 7
        + "|"
    )
    for wait, vocabulary in product(arguments.wait, arguments.vocabulary):
        with tempfile.TemporaryDirectory(prefix="moorage-overhead-") as folder:
            measure(Path(folder), vocabulary, wait, arguments.steps)


if __name__ == "__main__":
    main()
