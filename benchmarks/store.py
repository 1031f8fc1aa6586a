"""The speed of listing, and the memory of pulls, translations and imports: `python -m benchmarks.store`.

The models are generated, and served by the tests' registry and hub on loopback. Memory is the peak resident
size of a real server and all its children, less their size when idle.
"""

import asyncio
import contextlib
import json
import math
import os
import statistics
import sys
import tempfile
import time
from argparse import ArgumentParser
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from moorage.sdk import MIB, Config
from moorage.sdk.gguf import describe
from moorage.sdk.store import Name, Store
from moorage.sdk.terminal import print_table
from moorage.sdk.testing import LiveServer
from tests.library.ollama_files import write
from tests.library.samples import files_in, llama_tensors, write_checkpoint, write_gguf
from tests.library.sources import Cdn, Hub, Registry

MODELS = 200
LISTING_MILLISECONDS = 50
SPARE_MIB = 200
WIDTH, VOCABULARY = 2048, 32_000

CONFIG = """
[server]
pull_hosts = ["127.0.0.1", "hf.co"]
[plugins.library]
ollama_stores = []
[plugins.huggingface]
endpoint = "{hub}"
use_cache = false
"""


class Figure(NamedTuple):
    what: str
    value: float
    limit: float
    unit: str
    note: str = ""


async def fill_store(home: Path) -> None:
    """Each model has weights and a template of its own."""
    store = Store(Config(home=str(home)))
    for number in range(MODELS):
        async with store.workspace() as work:
            blob = store.blob(work.add(write_gguf(work.scratch(), seed=number).read_bytes()))
            model = describe("", [blob], template=f"{{{{ .Prompt }}}} {number}")
            work.save(Name.require(f"model-{number}"), model)


def listing(server: LiveServer) -> Figure:
    times = []
    for _ in range(31):
        started = time.perf_counter()
        reply = server.http.get("/api/tags")
        times.append(1000 * (time.perf_counter() - started))
        assert len(reply.json()["models"]) == MODELS
    warm = statistics.median(times[1:])
    return Figure(
        f"list {MODELS} models", warm, LISTING_MILLISECONDS, "ms", f"the first took {times[0]:.0f} ms"
    )


def resident_mib(server: LiveServer) -> float:
    root, total = psutil.Process(server.process.pid), 0
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total / MIB


def pulling(server: LiveServer, what: str, reference: str, idle: float, largest_tensor: float) -> Figure:
    peak, started = idle, time.perf_counter()
    with ThreadPoolExecutor(1) as pool:
        body = {"model": reference, "stream": False}
        pull = pool.submit(server.http.post, "/api/pull", json=body, timeout=None)
        while not pull.done():
            peak = max(peak, resident_mib(server))
            time.sleep(0.02)
    assert pull.result().is_success, pull.result().text
    note = f"{time.perf_counter() - started:.0f} s"
    return Figure(what, peak - idle, SPARE_MIB + largest_tensor, "MiB", note)


def large_checkpoint(folder: Path, layers: int) -> dict[str, bytes]:
    """A Llama of a real width, in BF16. Every tensor is a slice of one block of noise."""
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_hidden_layers": layers}
    files = files_in(write_checkpoint(folder, vocab_size=VOCABULARY, **sizes))
    noise = (np.random.default_rng(0).normal(0, 0.02, 2**20).astype("<f4").view("<u4") >> 16).astype("<u2")
    header, end = {}, 0
    for name, small in llama_tensors(1, layers=layers).items():
        shape = [VOCABULARY if size == 1 else size * WIDTH // 64 for size in small.shape]
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    weights = len(text).to_bytes(8, "little") + text + np.resize(noise, end // 2).tobytes()
    return files | {"model.safetensors": weights}


def measure(folder: Path, mib: int) -> list[Figure]:
    asyncio.run(fill_store(folder / "home"))
    large = write_gguf(folder / "large.gguf")
    os.truncate(large, mib * MIB)
    checkpoint = large_checkpoint(folder / "checkpoint", layers=max((mib - 250) // 72, 1))
    size, largest_tensor = len(checkpoint["model.safetensors"]) // MIB, 2 * WIDTH * VOCABULARY / MIB
    with contextlib.ExitStack() as stack:
        cdn = stack.enter_context(contextlib.closing(Cdn()))
        registry, hub = (stack.enter_context(contextlib.closing(kind(cdn))) for kind in (Registry, Hub))
        server = stack.enter_context(LiveServer(CONFIG.format(hub=hub.url), folder / "home"))
        figures = [listing(server)]
        time.sleep(5)  # for the server to ready its spare process
        idle = resident_mib(server)
        stored = registry.publish("large:latest", ("model", large.read_bytes()))
        figures.append(pulling(server, f"pull {mib} MiB", stored, idle, 0))
        tensors = {f"blk.{n}.attn_out.weight": np.ones((4096, 4096), "f2") for n in range(mib // 32)}
        theirs = write(folder / "theirs.gguf", "gptoss", {}, tensors).read_bytes()
        stored = registry.publish("theirs:latest", ("model", theirs))
        figures.append(pulling(server, f"pull and translate {mib} MiB", stored, idle, 32))
        for quantization in ("F16", "Q8_0"):
            reference = f"{hub.publish('generated/large', checkpoint)}:{quantization}"
            what = f"import {size} MiB as {quantization}"
            figures.append(pulling(server, what, reference, idle, largest_tensor))
    return figures


def main() -> int:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=512, help="the size of the large models")
    with tempfile.TemporaryDirectory() as folder:
        figures = measure(Path(folder), parser.parse_args().mib)
    rows = [(f.what, f"{f.value:.0f} {f.unit}", f"{f.limit:.0f} {f.unit}", f.note) for f in figures]
    print_table(("", "MEASURED", "LIMIT", ""), rows)
    return int(any(figure.value >= figure.limit for figure in figures))


if __name__ == "__main__":
    sys.exit(main())
