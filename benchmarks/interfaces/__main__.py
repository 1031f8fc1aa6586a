"""Run with `python -m benchmarks.interfaces`. The table goes to standard output, a row at a time."""

import argparse
import json
import os
import secrets
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import psutil

from benchmarks.interfaces import rows
from benchmarks.interfaces.rows import EVERY, Row
from benchmarks.interfaces.servers import LlamaServer, Moorage, Ollama
from benchmarks.peers import programs
from benchmarks.peers.__main__ import describe_machine
from benchmarks.peers.client import EMBEDDER, BenchmarkError
from benchmarks.peers.prose import Prose
from benchmarks.peers.servers import SLOTS, Server, Terms
from moorage.sdk import MoorageError
from tests.library.sources import Cdn, Registry

_GROUPS = ("apis", "features", "commands", "files", "starts")
_CONTEXT = 8192
_LEAST_ROUNDS = 3
_PAUSE_SECONDS = 0.03
"""For the threads of the server whose turn it was to stop spinning."""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.interfaces", description=__doc__)
    add = parser.add_argument
    add("--model", default="hf.co/HuggingFaceTB/SmolLM2-135M-Instruct", help="a GGUF file, or a name to pull")
    add("--embedder", default="hf.co/sentence-transformers/all-MiniLM-L6-v2:F16", help="likewise")
    add("--reranker", help="likewise; it adds a row")
    add("--vision", nargs=2, type=Path, metavar=("MODEL", "PROJECTOR"), help="GGUF files; they add a row")
    add("--threads", type=int, default=psutil.cpu_count(logical=False) or 1)
    add("--rounds", type=int, default=7, help="the most for each row")
    add("--row-seconds", type=float, default=1, help="after this long, a row ends at three rounds")
    add("--groups", nargs="*", choices=_GROUPS, default=_GROUPS, help="only these rows")
    add("--peers", nargs="*", choices=EVERY[1:], default=EVERY[1:], help="only these other servers")
    add("--llama-server", type=Path, help="otherwise built from the engine's source")
    add("--ollama", type=Path, help="otherwise the one on the path, or conda-forge's")
    add("--seed", default=secrets.token_hex(4), help="repeats an earlier run's prompts")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")
    if "llama-server" in arguments.peers:
        arguments.llama_server = arguments.llama_server or programs.build_llama_server()
    return arguments


def suites(
    arguments: argparse.Namespace, folder: Path, registry: Registry
) -> Iterator[tuple[list[Server], Iterator[Row]]]:
    """Servers, and the rows to time on them. A model for images or reranking has servers of its own."""

    def servers(terms: Terms, settings: Sequence[str] = (), flags: Sequence[str] = ()) -> list[Server]:
        place = Path(tempfile.mkdtemp(dir=folder))
        made: list[Server] = [Moorage(terms, place / "moorage", settings)]
        if "llama-server" in arguments.peers:
            made.append(LlamaServer(terms, place / "llama-server", arguments.llama_server, flags))
        if "Ollama" in arguments.peers and not flags:  # It divides its context among its slots.
            program = arguments.ollama or programs.find_ollama()
            made.append(Ollama(replace(terms, context=terms.context * SLOTS), place / "ollama", program))
        return made

    encoders = {EMBEDDER: programs.find_files(arguments.embedder)}
    terms = Terms(programs.find_model(arguments.model), encoders, arguments.threads, _CONTEXT)
    groups = rows.apis(), rows.features(), rows.commands(), rows.files(folder, registry), rows.starts()
    if chosen := [group for name, group in zip(_GROUPS, groups, strict=True) if name in arguments.groups]:
        yield servers(terms), (row for group in chosen for row in group)
    if arguments.vision:
        model, projector = (path.resolve() for path in arguments.vision)
        own = [f"projector = {json.dumps(str(projector))}"], ["--mmproj", str(projector)]
        yield servers(replace(terms, model=model), *own), rows.image()
    if arguments.reranker:
        terms = replace(terms, model=programs.find_model(arguments.reranker), context=512)
        yield servers(terms, ['overflow = "truncate"'], ["--reranking"]), rows.rerank()


def once(row: Row, server: Server, seed: str) -> float:
    """In milliseconds."""
    if row.before:
        row.before(server, Prose(seed))
    time.sleep(_PAUSE_SECONDS)
    started = time.perf_counter()
    row.timed(server, Prose(seed))
    taken = 1000 * (time.perf_counter() - started)
    if row.after:
        row.after(server, Prose(seed))
    return taken


def measure(row: Row, servers: Sequence[Server], arguments: argparse.Namespace) -> dict[str, list[float]]:
    """After a round that warms their caches, the servers take turns. One that fails has no figures."""
    times: dict[str, list[float]] = {server.name: [] for server in servers if server.name in row.servers}
    deadline = 0.0
    for number in range(arguments.rounds + 1):
        first = number % len(servers)
        for server in (*servers[first:], *servers[:first]):
            try:
                if server.name in row.servers and (not number or times[server.name]):
                    times[server.name].append(once(row, server, f"{arguments.seed} {row.title} {number}"))
            except BenchmarkError as error:
                print(f"{row.title}: {server.name} failed. {error}", file=sys.stderr)
                times[server.name].clear()
        deadline = deadline or time.monotonic() + arguments.row_seconds
        if number >= _LEAST_ROUNDS and time.monotonic() > deadline:
            break
    return {name: figures[1:] for name, figures in times.items()}


def table_row(row: Row, times: dict[str, list[float]]) -> str:
    medians = {name: statistics.median(figures) for name, figures in times.items() if figures}
    shown = {name: f"{median:,.{int(median < 10)}f}" for name, median in medians.items()}
    cells = [row.title, str(len(times["Moorage"]))]
    cells += [shown.get(name, "failed" if name in times else "") for name in EVERY]
    ours = medians.pop("Moorage", None)
    ratio = min(medians.values()) / ours if ours and medians else None
    cells.append("" if ratio is None else f"{ratio:.2f}" if ratio >= 1 else f"**{ratio:.2f}**")
    return f"| {' | '.join(cells)} |"


def run(arguments: argparse.Namespace) -> bool:
    """Return whether Moorage was measured in every row."""
    # A home of its own, which keeps only what a machine's first run has proved and timed.
    home = programs.CACHE / "interfaces"
    shutil.rmtree(home / "models", ignore_errors=True)
    os.environ["MOORAGE_HOME"], complete = str(home), True
    print(f"{arguments.model}; {arguments.threads} threads; {describe_machine()}. Seed {arguments.seed}.\n")
    print(f"| Milliseconds | Rounds | {' | '.join(EVERY)} | vs the faster peer |\n{'|---' * 6}|")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="moorage-interfaces-")))
        cdn = stack.enter_context(closing(Cdn()))
        cdn.url = cdn.url.replace("127.0.0.1", "localhost")  # Ollama needs a redirect to another host name.
        for servers, chosen in suites(arguments, folder, stack.enter_context(closing(Registry(cdn)))):
            with ExitStack() as running:
                for server in servers:
                    running.callback(server.stop)
                    server.start()
                for row in chosen:
                    times = measure(row, servers, arguments)
                    complete &= bool(times["Moorage"])
                    print(table_row(row, times), flush=True)
    return complete


if __name__ == "__main__":
    try:
        sys.exit(0 if run(parse_arguments()) else 1)
    except (BenchmarkError, MoorageError, OSError) as error:
        sys.exit(str(error))
