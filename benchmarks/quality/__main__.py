"""Run with `python -m benchmarks.quality`. Every server is asked the same, greedily, one at a time."""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from http.client import HTTPException
from pathlib import Path

import psutil

from benchmarks.peers import programs
from benchmarks.peers.client import CHAT, BenchmarkError
from benchmarks.peers.servers import LlamaServer, Moorage, Ollama, Server, Terms
from benchmarks.quality import calls, facts, schemas
from benchmarks.quality.cases import Case, Json
from moorage.sdk import MoorageError

_SERVERS = ("moorage", "llama-server", "ollama")
_CONTEXT = 8192


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    add = parser.add_argument
    add("--model", default="hf.co/ibm-granite/granite-4.0-350m", help="a GGUF file, or a name to pull")
    add("--gorilla", type=Path, help="a checkout of ShishirPatil/gorilla, for the tool calls")
    add("--jsonschemabench", type=Path, help="a checkout of guidance-ai/jsonschemabench, for the schemas")
    add("--calls", type=int, default=48, help="how many questions call for tools")
    add("--schemas", type=int, default=300, help="how many are offered; a fifteenth as many are answered")
    add("--servers", nargs="+", choices=_SERVERS, default=_SERVERS)
    add("--threads", type=int, default=psutil.cpu_count(logical=False) or 1)
    add("--llama-server", type=Path, help="otherwise built from the engine's source")
    add("--ollama", type=Path, help="otherwise the one on the path, or conda-forge's")
    add("--ollama-template", type=Path, help="a file with the model's Go template")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a line for Moorage's model table")
    add("--json", type=Path, help="also write every reply here")
    return parser.parse_args()


def make_rows(arguments: argparse.Namespace) -> dict[str, list[Case]]:
    rows = {
        "short facts under a JSON Schema": facts.facts(mention_json=True, with_schema=True),
        "the same as any JSON object": facts.facts(mention_json=True, with_schema=False),
        "a schema, and a prompt that does not mention JSON": facts.facts(
            mention_json=False, with_schema=True
        ),
    }
    if arguments.gorilla:
        rows["tool calls"] = calls.calls(arguments.gorilla, arguments.calls)
    if checkout := arguments.jsonschemabench:
        rows["valid replies to real-world schemas"] = schemas.satisfied(checkout, arguments.schemas // 15)
        rows["real-world schemas accepted"] = schemas.accepted(checkout, arguments.schemas)
    return {title: list(cases) for title, cases in rows.items()}


def make_servers(arguments: argparse.Namespace, folder: Path) -> Iterator[Server]:
    terms = Terms(programs.find_model(arguments.model), {}, arguments.threads, _CONTEXT)
    if "moorage" in arguments.servers:
        yield Moorage("Moorage", terms, folder / "moorage", arguments.set)
    if "llama-server" in arguments.servers:
        yield LlamaServer(terms, folder / "llama", arguments.llama_server or programs.build_llama_server())
    if "ollama" in arguments.servers:
        template = arguments.ollama_template.read_text("utf-8") if arguments.ollama_template else ""
        yield Ollama(terms, folder / "ollama", arguments.ollama or programs.find_ollama(), template)


def ask(server: Server, case: Case) -> Json:
    """A refusal is a wrong answer. So is a crash, after which the server is started again."""
    try:
        reply = server.client.call("/v1/chat/completions", {"model": CHAT, "temperature": 0, **case.body})
    except (BenchmarkError, HTTPException, OSError) as error:
        if not isinstance(error, BenchmarkError):
            server.stop()
            server.start()
        return {"case": case.name, "right": False, "error": str(error)[:500]}
    message = reply["choices"][0]["message"]
    return {"case": case.name, "right": case.is_right(message), "message": message}


def run(arguments: argparse.Namespace) -> None:
    rows = make_rows(arguments)
    results: dict[str, dict[str, list[Json]]] = {title: {} for title in rows}
    with tempfile.TemporaryDirectory(prefix="moorage-quality-") as folder:
        servers = list(make_servers(arguments, Path(folder)))
        for server in servers:
            try:
                server.start()
                for title, cases in rows.items():
                    results[title][server.name] = replies = [ask(server, case) for case in cases]
                    print(f"{server.name}, {title}: {_right(replies)} of {len(cases)}", file=sys.stderr)
                    if arguments.json:
                        arguments.json.write_text(json.dumps({"version": 1, "replies": results}, indent=1))
            finally:
                server.stop()
    print(f"| right answers | of | {' | '.join(server.name for server in servers)} |")
    print("|---" * (2 + len(servers)) + "|")
    for title, by_server in results.items():
        print(
            f"| {title} | {len(rows[title])} | {' | '.join(str(_right(one)) for one in by_server.values())} |"
        )


def _right(replies: list[Json]) -> int:
    return sum(reply["right"] for reply in replies)


if __name__ == "__main__":
    try:
        run(parse_arguments())
    except (BenchmarkError, MoorageError, OSError) as error:
        sys.exit(str(error))
