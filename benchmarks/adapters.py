"""Eight LoRA adapters on one model, beside llama-server: `python -m benchmarks.adapters MODEL.gguf`."""

import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import numpy as np
import psutil

from benchmarks.peers.client import Answer
from benchmarks.peers.programs import build_llama_server
from benchmarks.peers.servers import LlamaServer, Moorage, Server, Terms
from moorage.sdk import MIB
from moorage.sdk.gguf import read_header

ADAPTERS, RANK, TOKENS, ROUNDS = 8, 16, 48, 3
LOADS: dict[str, Sequence[int | None]] = {
    "one reply, no adapter": [None],
    "one reply, one adapter": [0],
    "8 replies, no adapter": [None] * ADAPTERS,
    "8 replies, one adapter": [0] * ADAPTERS,
    "8 replies, 8 adapters": range(ADAPTERS),
}


def write_adapter(model: Path, path: Path, seed: int) -> Path:
    """On every matrix of every block, and so weak that the replies stay text."""
    header, random = read_header(model), np.random.default_rng(seed)
    writer = gguf.GGUFWriter(path, header.architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    for tensor in header.tensors:
        if tensor.name.startswith("blk.") and len(tensor.shape) == 2:
            for part, shape in (("a", (RANK, tensor.shape[0])), ("b", (tensor.shape[1], RANK))):
                writer.add_tensor(f"{tensor.name}.lora_{part}", random.normal(0, 0.01, shape).astype("f2"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def ask(server: Server, adapter: int | None) -> Answer:
    lora = [{"id": adapter or 0, "scale": int(adapter is not None)}]
    story = [{"role": "user", "content": "Write a long story about a lighthouse keeper."}]
    return server.client.chat(story, TOKENS, lora=lora, logit_bias={"0": -100, "2": -100})


def report(server: Server) -> None:
    ask(server, 0)
    for label, adapters in LOADS.items():
        rates, waits = [], []
        for _ in range(ROUNDS):
            began = time.perf_counter()
            with ThreadPoolExecutor(len(adapters)) as threads:
                answers = list(threads.map(lambda adapter: ask(server, adapter), adapters))
            rates.append(sum(answer.tokens for answer in answers) / (time.perf_counter() - began))
            waits.append(max(answer.first_token for answer in answers))
        rate, wait = statistics.median(rates), statistics.median(waits)
        print(f"{server.name}, {label}: {rate:.1f} tokens/s in all; the last first token after {wait:.2f} s")
    print(f"{server.name}: {server.process.resident() / MIB:,.0f} MiB resident")


def main(model: Path, folder: Path) -> None:
    paths = [write_adapter(model, folder / f"{seed}.gguf", seed) for seed in range(ADAPTERS)]
    print(f"Each adapter has {paths[0].stat().st_size / MIB:.1f} MiB.")
    terms = Terms(model, {}, threads=psutil.cpu_count(logical=False) or 1, context=4096)
    tables = ", ".join(f"{{ path = '{path}', scale = 0 }}" for path in paths)
    flags = ["--parallel", str(ADAPTERS), "--lora", ",".join(map(str, paths))]
    for server in (
        Moorage("moorage", terms, folder / "moorage", [f"parallel = {ADAPTERS}", f"adapters = [{tables}]"]),
        LlamaServer(terms, folder / "llama-server", build_llama_server(), flags),
    ):
        try:
            server.start()
            report(server)
        finally:
            server.stop()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]).absolute(), Path(scratch))
