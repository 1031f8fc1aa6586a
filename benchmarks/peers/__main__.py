"""Run with `python -m benchmarks.peers`. The table goes to standard output, a row at a time."""

import argparse
import json
import platform
import secrets
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import psutil

from benchmarks.peers import programs, report
from benchmarks.peers.client import CHAT, BenchmarkError
from benchmarks.peers.encoders import ENCODER_WORKLOADS
from benchmarks.peers.prose import Prose
from benchmarks.peers.servers import LlamaServer, Moorage, Ollama, Server, Terms
from benchmarks.peers.workloads import WORKLOADS, Workload, chat
from moorage.sdk import MoorageError

_HEADLINE = "hf.co/HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_K_M"
_ITS_DRAFT = "hf.co/HuggingFaceTB/SmolLM2-135M-Instruct"
_FLAGS = (("--spec-type", "ngram-simple"), ("--spec-default",))
_PAUSE_SECONDS = 0.4
"""What a server does after its reply, such as saving a conversation, must not slow the next one's turn."""
_ROWS = (*WORKLOADS, *ENCODER_WORKLOADS)
_PEERS = ("llama-server", "flags", "draft", "ollama")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    add = parser.add_argument
    add("--model", default=_HEADLINE, help="a GGUF file, or a name to pull")
    add("--draft", help="likewise, for Moorage and among llama-server's flags; the default model has one")
    add("--embedder", default="hf.co/sentence-transformers/all-MiniLM-L6-v2:F16", help="likewise")
    add("--reranker", default="hf.co/cross-encoder/ms-marco-MiniLM-L6-v2:F16", help="likewise")
    add("--vision", default="hf.co/HuggingFaceTB/SmolVLM-256M-Instruct", help="a name to pull")
    add("--threads", type=int, default=psutil.cpu_count(logical=False) or 1)
    add("--context", type=int, default=8192, help="in all, over four slots")
    add("--gpu", action="store_true", help="no server may leave layers on the CPU for want of room")
    add("--rounds", type=int, default=31, help="the most for each row")
    add("--min-rounds", type=int, default=1, help="the fewest for each row, however long they take")
    add("--row-seconds", type=float, default=70, help="a row starts no further round after this long")
    add("--rows", nargs="+", choices=[workload.key for workload in _ROWS], help="only these")
    add("--peers", nargs="*", choices=_PEERS, default=_PEERS, help="flags, draft: llama-server, speculating")
    add("--llama-server", type=Path, help="otherwise built from the engine's source")
    add("--other", type=Path, help="a further peer, which takes llama-server's flags and routes")
    add("--ollama", type=Path, help="otherwise the one on the path, or conda-forge's")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a line for Moorage's model table")
    add("--instructions", help="for Moorage's kernels, such as avx2; the engines are as they were built")
    add("--seed", default=secrets.token_hex(4), help="repeats an earlier run's prompts")
    add("--json", type=Path, help="also write every round's figures here")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.threads, arguments.context) < 1:
        parser.error("--rounds, --threads and --context must be at least 1")
    if arguments.draft is None and arguments.model == _HEADLINE:
        arguments.draft = _ITS_DRAFT
    return arguments


def make_servers(arguments: argparse.Namespace, terms: Terms, folder: Path) -> Iterator[Server]:
    draft = str(programs.find_model(arguments.draft)) if arguments.draft else None
    settings = ['overflow = "truncate"', *arguments.set]
    tables = ["[plugins.kernels]", f"instructions = {json.dumps(arguments.instructions)}"] * bool(
        arguments.instructions
    )
    yield Moorage("Moorage", terms, folder / "moorage", [*settings, *tables])
    if draft:
        flags = [f"draft = {json.dumps(draft)}"]
        yield Moorage(report.DRAFTED, terms, folder / "drafted", [*settings, *tables], flags)
    variants: list[Sequence[str]] = [()] if "llama-server" in arguments.peers else []
    variants += _FLAGS if "flags" in arguments.peers else ()
    if draft and "draft" in arguments.peers:
        variants.append(("--spec-type", "draft-simple", "--model-draft", draft))
    if variants:
        program = arguments.llama_server or programs.build_llama_server()
        for index, variant in enumerate(variants):
            yield LlamaServer(terms, folder / f"llama-server-{index}", program, variant)
    if "ollama" in arguments.peers:
        yield Ollama(terms, folder / "ollama", arguments.ollama or programs.find_ollama())
    if arguments.other:
        yield LlamaServer(terms, folder / "other", arguments.other, name=report.OTHER)


def measure(workload: Workload, servers: Sequence[Server], arguments: argparse.Namespace) -> report.Figures:
    """The servers take turns, on the same fresh prompts, and each round starts with a different one."""
    servers = [server for server in servers if workload.generates or not server.flags]
    servers = [server for server in servers if workload.model in server.serves]
    servers = servers if workload.compares else servers[:1]
    if workload.warms_up:
        for server in servers:
            workload.run(server, Prose(f"{arguments.seed} {workload.key}"))
    figures: dict[str, list[float]] = {server.name: [] for server in servers}
    deadline = time.monotonic() + arguments.row_seconds
    for number in range(arguments.rounds if workload.repeats else 1):
        first = number % len(servers)
        for server in (*servers[first:], *servers[:first]):
            time.sleep(_PAUSE_SECONDS)
            figures[server.name].append(
                workload.run(server, Prose(f"{arguments.seed} {workload.key} {number}"))
            )
        if time.monotonic() > deadline and number + 1 >= arguments.min_rounds:
            break
    return figures


def describe_machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.machine()}, {psutil.cpu_count()} CPUs"


def run(arguments: argparse.Namespace) -> bool:
    """Return whether every row was measured."""
    chosen = [workload for workload in _ROWS if not arguments.rows or workload.key in arguments.rows]
    names = sorted({workload.model for workload in chosen} - {CHAT})
    encoders = {name: programs.find_files(getattr(arguments, name)) for name in names}
    terms = Terms(
        programs.find_model(arguments.model), encoders, arguments.threads, arguments.context, arguments.gpu
    )
    results = {}
    with tempfile.TemporaryDirectory(prefix="moorage-peers-") as folder, ExitStack() as running:
        servers = list(make_servers(arguments, terms, Path(folder)))
        for server in servers:
            running.callback(server.stop)
            server.start()
            server.client.chat(chat("Hello."), 8)
        print(f"{arguments.model}; {terms.threads} threads, context {terms.context:,}; {describe_machine()}.")
        print(f"Seed {arguments.seed}.\n\n{report.heading(other=bool(arguments.other))}")
        for workload in chosen:
            try:
                results[workload.key] = measure(workload, servers, arguments)
            except BenchmarkError as error:  # One row's failure must not cost the rest of a long run.
                print(f"{workload.title}: not measured. {error}", file=sys.stderr)
            else:
                print(report.row(workload, results[workload.key]), flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps({"version": 1, "figures": results}, indent=1))
    return len(results) == len(chosen)


if __name__ == "__main__":
    try:
        sys.exit(0 if run(parse_arguments()) else 1)
    except (BenchmarkError, MoorageError, OSError) as error:
        sys.exit(str(error))
