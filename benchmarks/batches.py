"""A batch against llama-server's time for its lines, and a chat beside it: `python -m benchmarks.batches`."""

import argparse
import json
import random
import secrets
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import httpx
import psutil

from benchmarks.peers import programs
from benchmarks.peers.__main__ import describe_machine
from benchmarks.peers.client import CHAT, BenchmarkError
from benchmarks.peers.prose import Prose
from benchmarks.peers.servers import LlamaServer, Moorage, Server, Terms
from benchmarks.peers.workloads import chat
from moorage.sdk import MoorageError

Body = dict[str, Any]

_ENDPOINT = "/v1/chat/completions"
_SLOT_CONTEXT = 1024
_POLL_SECONDS = 0.1
_TOPICS = {
    "syntax": "how statements and expressions are written",
    "types": "built-in types, their values and their methods",
    "classes": "classes, attributes, descriptors and special methods",
    "errors": "exceptions, and how they are raised and handled",
    "modules": "imports, names and scopes",
    "tools": "the debugger and other tools",
}
_TAGGER = (
    "You tag passages of a programming manual for its search index. Choose the one topic that fits best:\n"
    + "".join(f"- {name}: {meaning}\n" for name, meaning in _TOPICS.items())
    + 'Also say if a beginner could follow it. Reply in JSON, as in {"topic": "types", "beginner": true}.'
)
_TAGS = {
    "type": "object",
    "properties": {"topic": {"enum": list(_TOPICS)}, "beginner": {"type": "boolean"}},
    "required": ["topic", "beginner"],
    "additionalProperties": False,
}


@cache
def passages() -> list[str]:
    """From the language reference that comes with Python, of 40 to 130 words each."""
    blocks = (block for topic in topics.values() for block in topic.split("\n\n") if block[:1].isalpha())
    return sorted({" ".join(words) for block in blocks if 40 <= len(words := block.split()) <= 130})


def request(system: str, user: str, max_tokens: int, **fields: object) -> Body:
    messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
    return {"model": CHAT, "messages": messages, "max_tokens": max_tokens, "temperature": 0, **fields}


def tag(seed: str, count: int) -> list[Body]:
    schema = {"type": "json_schema", "json_schema": {"name": "tags", "schema": _TAGS, "strict": True}}
    texts = random.Random(seed).sample(passages(), count)
    return [request(_TAGGER, text, 40, response_format=schema) for text in texts]


def summarize(seed: str, count: int) -> list[Body]:
    texts = random.Random(seed).sample(passages(), count)
    return [request("Summarize the user's text in one or two sentences.", text, 64) for text in texts]


def write(seed: str, count: int) -> list[Body]:
    prose, system = Prose(seed), "You write example data for a reading app."
    asks = (f"Write a short story about {prose.person()} and {prose.thing()}." for _ in range(count))
    return [request(system, ask, 96, temperature=0.8, top_p=0.9) for ask in asks]


WORKLOADS: dict[str, Callable[[str, int], list[Body]]] = {"tag": tag, "summarize": summarize, "write": write}


@contextmanager
def running(server: Server) -> Iterator[Server]:
    try:
        server.start()
        server.client.chat(chat("Hello."), 8)
        yield server
    finally:
        server.stop()


def submit(http: httpx.Client, bodies: Sequence[Body]) -> str:
    """Return the batch's path."""
    lines = (
        json.dumps({"custom_id": str(number), "method": "POST", "url": _ENDPOINT, "body": body})
        for number, body in enumerate(bodies)
    )
    file = http.post("/v1/files", data={"purpose": "batch"}, files={"file": "\n".join(lines).encode()})
    asked = {"input_file_id": file.raise_for_status().json()["id"], "endpoint": _ENDPOINT}
    return f"/v1/batches/{http.post('/v1/batches', json=asked).raise_for_status().json()['id']}"


def as_batch(http: httpx.Client, bodies: Sequence[Body]) -> list[Body]:
    path = submit(http, bodies)
    while (batch := http.get(path).json())["status"] == "in_progress":
        time.sleep(_POLL_SECONDS)
    if batch["request_counts"]["completed"] != len(bodies):
        raise BenchmarkError(f"Not every line was answered: {batch}")
    output = http.get(f"/v1/files/{batch['output_file_id']}/content")
    return [json.loads(line)["response"]["body"] for line in output.content.splitlines()]


def as_requests(server: Server, concurrency: int, bodies: Sequence[Body]) -> list[Body]:
    with ThreadPoolExecutor(concurrency) as threads:
        return list(threads.map(partial(server.client.call, _ENDPOINT), bodies))


def timed(row: str, name: str, run: Callable[[], list[Body]]) -> float:
    began = time.perf_counter()
    usages = [reply["usage"] for reply in run()]
    seconds = time.perf_counter() - began
    prompt, written = (sum(usage[f"{kind}_tokens"] for usage in usages) for kind in ("prompt", "completion"))
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    print(f"| {row} | {name} | {seconds:.1f} | {prompt:,} | {cached:,} | {written:,} |", flush=True)
    return seconds


def first_tokens(server: Server, prose: Prose, count: int) -> list[float]:
    """In milliseconds. The pauses vary, so that a chat may arrive at any point of a step."""
    waits = []
    for _ in range(count):
        time.sleep(random.uniform(0.1, 0.2))
        waits.append(1000 * server.client.chat(chat(prose.story_request()), 4).first_token)
    return waits


def beside(server: Server, http: httpx.Client, bodies: Sequence[Body], seed: str, count: int) -> str:
    alone = first_tokens(server, Prose(f"{seed} alone"), count)
    path = submit(http, bodies)
    time.sleep(1)
    busy = first_tokens(server, Prose(f"{seed} beside"), count)
    if http.post(f"{path}/cancel").json()["status"] != "cancelled":
        raise BenchmarkError("The batch ended before the chats did. Lower --chats.")
    medians = [statistics.median(waits) for waits in (alone, busy)]
    return (
        f"a chat's first token takes {medians[0]:.0f} ms alone (at worst {max(alone):.0f}) and "
        f"{medians[1]:.0f} ms beside it (at worst {max(busy):.0f}): {medians[1] / medians[0]:.2f} times"
    )


def run(arguments: argparse.Namespace, folder: Path) -> Iterator[str]:
    """Prints the table, and yields the conclusions. Each server is started afresh for each row."""
    model, seed = programs.find_model(arguments.model), arguments.seed
    terms = partial(Terms, model, {}, arguments.threads)
    print(f"{arguments.model}; {arguments.lines} lines; {describe_machine()}. Seed {seed}.\n")
    print("| Lines | Server | Seconds | Prompt tokens | Cached | Reply tokens |\n|---|---|---|---|---|---|")
    for row in arguments.rows:
        bodies = WORKLOADS[row](seed, arguments.lines)
        settings = [*arguments.set, "[plugins.batches]", f"database = {json.dumps(f'{folder}/{row}.db')}"]
        with (
            running(Moorage("Moorage", terms(arguments.context), folder / row, settings)) as server,
            httpx.Client(base_url=f"http://{server.process.address}", trust_env=False) as http,
        ):
            ours = timed(row, "Moorage, as a batch", partial(as_batch, http, bodies))
            if arguments.chats:
                more = WORKLOADS[row](f"{seed} more", len(passages()))
                yield f"{row}: {beside(server, http, more, seed, arguments.chats)}."
        theirs = []
        for choice in arguments.concurrency:
            slots, is_unified = int(choice.rstrip("u")), choice.endswith("u")
            flags = ["--parallel", str(slots), *["--kv-unified"] * is_unified]
            context = arguments.context if is_unified else max(arguments.context, slots * _SLOT_CONTEXT)
            program = arguments.llama_server = arguments.llama_server or programs.build_llama_server()
            with running(LlamaServer(terms(context), folder / f"{row}-{choice}", program, flags)) as peer:
                name = f"llama-server {' '.join(flags)}"
                theirs.append(timed(row, name, partial(as_requests, peer, slots, bodies)))
        if theirs:
            yield f"{row}: the batch ends {min(theirs) / ours:.2f} times sooner than llama-server's best."


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.batches", description=__doc__)
    add = parser.add_argument
    add("--model", default="hf.co/HuggingFaceTB/SmolLM2-135M-Instruct", help="a GGUF file, or a name to pull")
    add("--rows", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--lines", type=int, default=64, help=f"at most {len(passages())}")
    choices = ["4", "4u", "8", "16", "32", "32u", "64"]
    add("--concurrency", nargs="*", default=choices, help="llama-server's slots and clients; u: --kv-unified")
    add("--chats", type=int, default=25, help="how many first tokens to time, alone and beside a batch")
    add("--threads", type=int, default=psutil.cpu_count(logical=False) or 1)
    add("--context", type=int, default=8192)
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a line for Moorage's model table")
    add("--llama-server", type=Path, help="otherwise built from the engine's source")
    add("--seed", default=secrets.token_hex(4), help="repeats an earlier run's lines")
    with tempfile.TemporaryDirectory(prefix="moorage-batches-") as folder:
        print("", *list(run(parser.parse_args(), Path(folder))), sep="\n")


if __name__ == "__main__":
    try:
        main()
    except (BenchmarkError, MoorageError, OSError, httpx.HTTPError) as error:
        sys.exit(str(error))
