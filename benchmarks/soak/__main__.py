"""A bounded soak test. It starts its own server, on loopback, and stops by itself."""

import argparse
import asyncio
import json
import random
import re
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from benchmarks.soak.dialects import DIALECTS, ViolationError, chat, embed
from moorage.sdk import MIB
from moorage.sdk.testing import LiveServer, wait_until

_MODELS = ("first", "second", "embedder")
_TEXTS = [f"Text number {n}: {word}" for n, word in enumerate(("harbour", "piano", "glacier", "invoice"))]
_MEMORY_SLACK = 16 * MIB
"""What an allocator may keep of the buffers of 64 connections."""


def config(args: argparse.Namespace, context: int) -> str:
    """Room for two of the three models, so that they keep evicting one another."""
    chat_model, embedder = json.dumps(str(args.chat.resolve())), json.dumps(str(args.embedding.resolve()))
    return f"""
[server]
max_loaded_models = 2
[defaults]
threads = 1
[models]
first = {{ source = {chat_model}, context = {context} }}
second = {{ source = {chat_model}, context = 256 }}
embedder = {{ source = {embedder} }}
"""


class Soak:
    def __init__(self, server: LiveServer, args: argparse.Namespace) -> None:
        self.counts: Counter[str] = Counter()
        self.violations: list[str] = []
        self._server, self._args = server, args
        self._markers: set[str] = set()
        self._vectors: dict[str, list[float]] = {}

    async def run(self, seconds: float, clients: int) -> None:
        end = time.monotonic() + seconds
        faults = asyncio.create_task(self._inject_faults())
        await asyncio.gather(
            *(self._client(random.Random(f"{self._args.seed} {n} {seconds}"), end) for n in range(clients))
        )
        faults.cancel()

    async def _client(self, chance: random.Random, end: float) -> None:
        async with httpx.AsyncClient(base_url=self._server.url, timeout=900, trust_env=False) as client:
            while time.monotonic() < end:
                try:
                    async with asyncio.timeout(chance.uniform(0, 10) if chance.random() < 0.15 else None):
                        self.counts[await self._request(client, chance)] += 1
                except TimeoutError:
                    self.counts["disconnects"] += 1
                except (ViolationError, httpx.HTTPError, ValueError, KeyError) as error:
                    self.violations.append(repr(error))
                await asyncio.sleep(0.1)

    async def _request(self, client: httpx.AsyncClient, chance: random.Random) -> str:
        model = chance.choice(_MODELS)
        if model == "embedder":
            return await self._embed(client, chance.choice(_TEXTS))
        marker, name = str(chance.randrange(10**8, 10**9)), chance.choice(list(DIALECTS))
        self._markers.add(marker)
        prompt = f"Repeat this number: {marker}"
        text = await chat(client, DIALECTS[name], model, prompt, stream=chance.random() < 0.7)
        if text is None:
            return "errors"
        # The model also makes numbers up. With nine digits, one of those is no other's marker by chance.
        others = set(re.findall(r"\d{9}", text)) - {marker}
        if strays := others & self._markers:
            raise ViolationError(f"The reply about {marker} holds another request's {strays}.")
        self.counts["replies with a made-up number"] += bool(others)
        self.counts["replies that hold their own marker"] += marker in text
        return f"{name} replies"

    async def _embed(self, client: httpx.AsyncClient, text: str) -> str:
        vector = await embed(client, "embedder", text)
        if vector is None:
            return "errors"
        if sum(a * b for a, b in zip(vector, self._vectors.setdefault(text, vector), strict=True)) < 0.999:
            raise ViolationError(f"{text!r} got another text's embedding.")
        return "embeddings"

    async def _inject_faults(self) -> None:
        chance = random.Random(self._args.seed)
        while True:
            await asyncio.sleep(chance.uniform(5, 25))
            if chance.random() < 0.5:
                self._server.config_path.write_text(config(self._args, chance.choice((512, 1024))))
                self._server.process.send_signal(signal.SIGHUP)
                self.counts["config reloads"] += 1
            elif runners := (await asyncio.to_thread(self._server.http.get, "/api/ps")).json()["models"]:
                with suppress(psutil.NoSuchProcess):
                    psutil.Process(chance.choice(runners)["pid"]).kill()
                    self.counts["runners killed"] += 1


def at_rest(server: LiveServer) -> dict[str, int]:
    """With every model unloaded, the spare child back, and idle connections timed out."""
    for model in _MODELS:
        server.http.post("/moorage/unload", json={"model": model})
    wait_until(lambda: not server.http.get("/api/ps").json()["models"])
    time.sleep(15)
    process = psutil.Process(server.process.pid)
    return {
        "memory": process.memory_info().rss,
        "descriptors": process.num_fds(),
        "children": len(process.children()),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chat", type=Path)
    parser.add_argument("embedding", type=Path)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as home, LiveServer(config(args, 512), Path(home)) as server:
        soak = Soak(server, args)
        asyncio.run(soak.run(1, args.clients))  # so that the first reading holds every lazy import
        before = at_rest(server)
        asyncio.run(soak.run(60 * args.minutes, args.clients))
        after = at_rest(server)
        soak.counts["evictions"] = sum(line["cause"] == "evicted" for line in server.log("model_unloaded"))
        soak.violations += [
            str(line) for line in server.log() if "exception" in line or line["event"] == "output"
        ]
    for name, count in sorted(soak.counts.items()):
        print(f"{count:7,}  {name}")
    for name, start in before.items():
        print(f"{name}: {start:,} before, {after[name]:,} after")
        if after[name] > start + (_MEMORY_SLACK if name == "memory" else 0):
            soak.violations.append(f"{name} grew")
    print(f"{len(soak.violations)} violations", *soak.violations[:20], sep="\n")
    return int(bool(soak.violations))


if __name__ == "__main__":
    sys.exit(main())
