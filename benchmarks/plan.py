"""How long planning takes: `python -m benchmarks.plan`.

A weightless 70B model on four simulated cards, by the real engine's dry runs. Each time is that of a whole
`POST /moorage/plan`: reading free memory, starting a probe, the search, and core's check of its result.
"""

import json
import statistics
import sys
import tempfile
import time
from argparse import ArgumentParser
from pathlib import Path

from moorage.sdk import GIB
from moorage.sdk.terminal import print_table
from moorage.sdk.testing import LiveServer
from moorage.sdk.testing.hollow import write_hollow
from moorage.sdk.testing.rig import Card, Rig

TARGET_SECONDS = 2
CARDS = [Card(total=16 * GIB, free=int(free * GIB)) for free in (15.6, 15.6, 15.3, 14.1)]
CONTEXTS = {"fits three cards": 4096, "needs all four": 32768, "too large, with alternatives": 98304}


def measure(server: LiveServer, context: int, repeats: int) -> tuple[list[float], str]:
    """The times, and what the plan was."""
    times = []
    for repeat in range(repeats):
        time.sleep(1)  # for the server to ready its spare process, as it has between real requests
        body = {
            "model": "large",
            "context": context - 256 * repeat,
        }  # never the same, so never from the cache
        started = time.perf_counter()
        plan = server.http.post("/moorage/plan", json=body).raise_for_status().json()
        times.append(time.perf_counter() - started)
    return times, f"{plan['gpu_layers']}/{plan['layers']} layers on {len(plan['devices']) - 1} cards"


def main() -> int:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, choices=range(1, 11), metavar="N", default=5)
    repeats = parser.parse_args().repeats
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        rig = Rig(folder / "rig")
        rig.plug(*CARDS)
        rig.add_backend()
        source = json.dumps(str(write_hollow(folder / "large.gguf", "llama-70b")))
        config = f"{rig.config}\n[models.large]\nsource = {source}\nplacement = 'gpu'\n"
        with LiveServer(config, folder / "home", rig.environment) as server:
            server.http.get("/moorage/devices").raise_for_status()  # waits for the cards to be validated
            results = {case: measure(server, context, repeats) for case, context in CONTEXTS.items()}
    rows = [
        (case, plan, f"{statistics.median(times):.2f} s", f"{max(times):.2f} s")
        for case, (times, plan) in results.items()
    ]
    print_table(("case", "plan", "median", "worst"), rows)
    met = all(statistics.median(times) < TARGET_SECONDS for times, _ in results.values())
    print(f"Every median under {TARGET_SECONDS} s: {'yes' if met else 'no'}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
