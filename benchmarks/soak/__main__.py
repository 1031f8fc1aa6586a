"""A bounded soak test. It starts its own server, on loopback, and stops by itself."""

import argparse
import asyncio
import random
import re
import signal
import ssl
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import psutil

from benchmarks.soak.dialects import DIALECTS, ViolationError, chat, embed, embed_poison, show_images
from benchmarks.soak.hostility import fill_cache, meet_hostile_upstream, meet_wayward_plugin
from benchmarks.soak.log_pipe import LogPipe
from benchmarks.soak.site import MODELS, POISON, Site
from moorage.core.config.quantities import parse_bytes
from moorage.sdk import MIB
from moorage.sdk.testing import LiveServer, wait_until

_TEXTS = [f"Text number {n}: {word}" for n, word in enumerate(("harbour", "piano", "glacier", "invoice"))]
_SLACK = {"RSS": 12 * MIB, "allocated bytes": MIB, "Python objects": 5_000}
"""Fragmentation alone moves the RSS up and down by several MiB, so the other two are what show a leak."""
_PARTS = 4
"""A reading follows each part of the run. By the second, every lazy import and the allocator's high water
are in it, so the last is held against that."""
_RENEWAL_SECONDS = 60


class Soak:
    def __init__(self, server: LiveServer, site: Site, log: LogPipe, seed: int) -> None:
        self.counts: Counter[str] = Counter()
        self.violations: list[str] = []
        self._server, self._site, self._log, self._seed = server, site, log, seed
        self._markers: set[str] = set()
        self._vectors: dict[str, list[float]] = {}

    async def run(self, seconds: float, clients: int, part: int) -> None:
        end = time.monotonic() + seconds
        faults = asyncio.create_task(self._inject_faults())
        await asyncio.gather(
            *(self._client(random.Random(f"{self._seed} {n} {part}"), end) for n in range(clients))
        )
        faults.cancel()
        with suppress(asyncio.CancelledError):
            await faults
        self._log.state = "read"

    async def _client(self, chance: random.Random, end: float) -> None:
        async with httpx.AsyncClient(
            base_url=self._server.url, timeout=900, trust_env=False, verify=False
        ) as client:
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
        model = chance.choice(MODELS)
        if model == "heavy":
            return await fill_cache(client, model, chance)
        if model == "upstream" and chance.random() < 0.5:
            return await chance.choice((meet_hostile_upstream, meet_wayward_plugin))(client, model, chance)
        if model == "seeing":
            return await show_images(client, model, chance, flood=chance.random() < 0.3)
        if model == "embedder" and chance.random() < 0.3:
            return await embed_poison(client, model, [*_TEXTS, POISON])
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
        """Each kind in turn, in a new order each round."""
        chance = random.Random(self._seed)
        faults = [
            "config reloads",
            "certificate renewals",
            "dead logs",
            "stalled logs",
            *["runners killed"] * 2,
        ]
        while True:
            for fault in chance.sample(faults, len(faults)):
                await asyncio.sleep(chance.uniform(5, 15))
                self._log.state = (
                    "dead" if fault == "dead logs" else "stalled" if fault == "stalled logs" else "read"
                )
                self.counts[fault] += 1
                if fault == "config reloads":
                    self._server.config_path.write_text(self._site.config(chance.choice((512, 1024))))
                    self._server.process.send_signal(signal.SIGHUP)
                elif fault == "certificate renewals":
                    await asyncio.to_thread(self._renew)
                elif fault == "runners killed":
                    await asyncio.to_thread(self._kill, chance)

    def _renew(self) -> None:
        renewed, address = self._site.renew_certificate(), ("127.0.0.1", self._server.http.base_url.port)
        self._server.process.send_signal(signal.SIGHUP)
        try:
            wait_until(lambda: ssl.get_server_certificate(address) == renewed, _RENEWAL_SECONDS)
        except TimeoutError:
            self.violations.append("A renewed certificate was not served.")

    def _kill(self, chance: random.Random) -> None:
        runners = wait_until(lambda: self._server.http.get("/api/ps").json()["models"])
        with suppress(psutil.NoSuchProcess):
            psutil.Process(chance.choice(runners)["pid"]).kill()


def at_rest(server: LiveServer, site: Site) -> dict[str, int]:
    """With every model unloaded, the spare child back, and idle connections timed out."""
    for model in MODELS:
        server.http.post("/moorage/unload", json={"model": model})
    wait_until(lambda: not server.http.get("/api/ps").json()["models"])
    time.sleep(15)
    process = psutil.Process(server.process.pid)
    return {
        "RSS": process.memory_info().rss,
        **server.http.get("/heap").json(),
        # Each unloaded model may or may not have a file of cached prefixes.
        "descriptors": sum(
            "memfd:" not in str(fd.readlink()) for fd in Path(f"/proc/{process.pid}/fd").iterdir()
        ),
        "children": len(process.children(recursive=True)),
        "bytes on the simulated cards": sum(use.bytes for use in site.rig.ledger().values()),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chat", type=Path)
    parser.add_argument("embedding", type=Path)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--limit", type=parse_bytes, default="1.5GiB", help="the simulated limit on RAM")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        site, log = Site(home := Path(folder), args.chat, args.embedding, args.limit), LogPipe(home)
        server = stack.enter_context(
            LiveServer(site.config(512), home, site.environment, preexec_fn=log.attach)
        )
        soak = Soak(server, site, log, args.seed)
        stack.callback(site.ram.follow(server).close)
        readings = []
        for part in range(_PARTS):
            asyncio.run(soak.run(60 * args.minutes / _PARTS, args.clients, part))
            readings.append(at_rest(server, site))
        soak.counts["evictions"] = sum(line["cause"] == "evicted" for line in server.log("model_unloaded"))
        soak.counts["log lines dropped"] = server.http.get("/moorage/status").json()["log_lines_dropped"]
        soak.violations += [
            str(line)
            for line in server.log()
            if ("exception" in line and line.get("plugin") != "wayward") or line["event"] == "output"
        ]
    for name, count in sorted(soak.counts.items()):
        print(f"{count:7,}  {name}")
    for name, start in readings[1].items():
        print(f"{name}, at rest after each part: {'; '.join(f'{each[name]:,}' for each in readings)}")
        if readings[-1][name] > start + _SLACK.get(name, 0):
            soak.violations.append(f"{name} grew")
    print(f"RAM of all processes at its peak: {site.ram.peak // MIB:,} of {args.limit // MIB:,} MiB")
    if site.ram.peak > args.limit:
        soak.violations.append("The limit on RAM was passed.")
    print(f"{len(soak.violations)} violations", *soak.violations[:20], sep="\n")
    return int(bool(soak.violations))


if __name__ == "__main__":
    sys.exit(main())
