"""What is timed. Replies are short, so that the time is the interface's more than the model's."""

import base64
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.interfaces.servers import Reader
from benchmarks.peers.client import CHAT, EMBEDDER, Messages
from benchmarks.peers.prose import Prose
from benchmarks.peers.servers import Server
from benchmarks.store import MODELS, large_checkpoint
from moorage.sdk import KIB
from tests.engine.test_vision import picture
from tests.library.samples import write_gguf
from tests.library.sources import Registry

EVERY = ("Moorage", "llama-server", "Ollama")
NOT_OLLAMA, NOT_LLAMA_SERVER, OURS = EVERY[:2], EVERY[::2], EVERY[:1]
_TOKENS = 8
_FILE_MIB = 256

Step = Callable[[Any, Prose], object]
"""Takes a server, and prose that is new in each round."""


@dataclass(frozen=True)
class Row:
    title: str
    timed: Step
    servers: tuple[str, ...] = EVERY
    """Those that have the feature."""
    before: Step | None = None
    after: Step | None = None


def _post(path: str, body: Callable[[Prose], dict[str, object]]) -> Step:
    return lambda server, prose: Reader(server.client.port).read(path, {"model": CHAT} | body(prose))


def _openai(messages: Any, tokens: int) -> dict[str, object]:
    return {"messages": messages, "max_tokens": tokens, "temperature": 0}


def _responses(messages: Messages, tokens: int) -> dict[str, object]:
    items = [{"type": "message", **message} for message in messages]
    return {"input": items, "max_output_tokens": tokens, "temperature": 0}


def _ollama(messages: Messages, tokens: int) -> dict[str, object]:
    return {"messages": messages, "options": {"num_predict": tokens, "temperature": 0}}


def _completion(messages: Messages, tokens: int) -> dict[str, object]:
    turns = "".join(f"<|im_start|>{turn['role']}\n{turn['content']}<|im_end|>\n" for turn in messages)
    return {"prompt": f"{turns}<|im_start|>assistant\n", "n_predict": tokens, "temperature": 0}


_APIS = (
    ("/v1/chat/completions", _openai, EVERY),
    ("/v1/responses", _responses, EVERY),
    ("/v1/messages", _openai, EVERY),
    ("/api/chat", _ollama, NOT_LLAMA_SERVER),
    ("/completion", _completion, NOT_OLLAMA),
)


def _user(content: Any) -> list[dict[str, Any]]:
    return [{"role": "user", "content": content}]


def _chat(tokens: int = _TOKENS, **fields: object) -> Step:
    return _post("/v1/chat/completions", lambda prose: _openai(_user(prose.story_request()), tokens) | fields)


def apis() -> Iterator[Row]:
    past, history = Prose("history"), []
    for _ in range(150):
        history += [*_user(past.question()), {"role": "assistant", "content": f"{past.person()}."}]

    def body(make: Any, earlier: Messages, tokens: int, stream: bool, prose: Prose) -> dict[str, object]:
        return {**make([*earlier, *_user(prose.story_request())], tokens), "stream": stream}

    for path, make, servers in _APIS:
        for stream in (False, True):
            title = f"`{path}`{', streamed' * stream}"
            yield Row(title, _post(path, partial(body, make, [], _TOKENS, stream)), servers)
    for path, make, servers in _APIS:
        title = f"`{path}`, first token behind {len(history)} cached messages"
        yield Row(title, _post(path, partial(body, make, history, 1, True)), servers)


def _schema(properties: int, prose: Prose) -> dict[str, object]:
    fields = {f"{prose.thing().replace(' ', '_')}_{n}": {"type": "string"} for n in range(properties)}
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def features() -> Iterator[Row]:
    for count in (1, 100):
        parameters = {"type": "object", "properties": {"key": {"type": "string"}}}
        functions = [
            {"name": f"get{n}", "description": "Gets", "parameters": parameters} for n in range(count)
        ]
        tools = [{"type": "function", "function": function} for function in functions]
        yield Row(f"tools, {count}, cached", _chat(tools=tools))

    def under_schema(properties: int, prose: Prose) -> dict[str, object]:
        form = {"type": "json_schema", "json_schema": {"name": "it", "schema": _schema(properties, prose)}}
        return _openai(_user(f"Describe {prose.person()} in JSON."), _TOKENS) | {"response_format": form}

    for count in (2, 200):
        title = f"a new schema of {count} properties"
        yield Row(title, _post("/v1/chat/completions", partial(under_schema, count)))
    for count in (1, 20):
        yield Row(f"logprobs, top {count}, 32 tokens", _chat(32, logprobs=True, top_logprobs=count))
    yield Row("`/tokenize`, a sentence", _post("/tokenize", lambda p: {"content": p.sentence()}), NOT_OLLAMA)
    book = _post("/tokenize", lambda prose: {"content": " ".join(prose.paragraph() for _ in range(500))})
    yield Row("`/tokenize`, 500 paragraphs", book, NOT_OLLAMA)
    yield Row("an embedding", lambda server, prose: server.client_for(EMBEDDER).embed([prose.sentence()]))


def image() -> Iterator[Row]:
    def body(prose: Prose) -> dict[str, object]:
        data = base64.b64encode(picture(sum(prose.passage(50).encode()), (512, 512)).data).decode()
        part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
        return _openai(_user([part, {"type": "text", "text": "What is this?"}]), 1)

    yield Row("a new image of 512 pixels square", _post("/v1/chat/completions", body), NOT_OLLAMA)


def rerank() -> Iterator[Row]:
    def body(prose: Prose) -> dict[str, object]:
        return {"query": prose.question(), "documents": [prose.paragraph() for _ in range(16)]}

    yield Row("reranking 16 paragraphs", _post("/v1/rerank", body), NOT_OLLAMA)


def _command(*words: object) -> Step:
    return lambda server, _: server.command(*words)


def commands() -> Iterator[Row]:
    def make_brief(server: Server, _: Prose) -> None:
        body = {"model": "brief", "from": CHAT, "parameters": {"num_predict": _TOKENS}, "stream": False}
        server.client.call("/api/create", body)

    def copy_models(server: Server, _: Prose) -> None:
        for number in range(len(server.client.call("/api/tags")["models"]), MODELS):
            Reader(server.client.port).read("/api/copy", {"source": EMBEDDER, "destination": f"m{number}"})

    def run(server: Any, prose: Prose) -> None:
        server.command("run", "brief", prose.story_request())

    yield Row("`run`, the model loaded", run, NOT_LLAMA_SERVER, make_brief)
    yield Row("`doctor`", _command("doctor"), OURS)
    for size, before in (("a few", None), (MODELS, copy_models)):
        yield Row(f"`list`, {size} models", _command("list"), NOT_LLAMA_SERVER, before)
        yield Row(f"`plan`, {size} models", _command("plan", CHAT), OURS, before)


def files(folder: Path, registry: Registry) -> Iterator[Row]:
    gguf = write_gguf(folder / "large.gguf", kib=_FILE_MIB * KIB)
    reference = registry.publish("large:latest", ("model", gguf.read_bytes()))
    row = partial(Row, servers=NOT_LLAMA_SERVER)
    yield row(f"`pull`, {_FILE_MIB} MiB", _command("pull", reference), after=_command("rm", reference))
    weights = large_checkpoint(checkpoint := folder / "checkpoint", layers=1)["model.safetensors"]
    (checkpoint / "model.safetensors").write_bytes(weights)
    sizes = f"a GGUF of {_FILE_MIB} MiB", f"safetensors of {len(weights) // KIB**2} MiB, as Q8_0"
    for source, what in zip((gguf, checkpoint), sizes, strict=True):
        (modelfile := folder / f"{source.stem}.Modelfile").write_text(f"FROM {source}")
        create = _command("create", "new", "-f", modelfile, *["--quantize", "q8_0"] * source.is_dir())
        yield row(f"`create` from {what}", create, after=_command("rm", "new"))


def starts() -> Iterator[Row]:
    def stop(server: Server, _: Prose) -> None:
        server.stop()

    def first_token(server: Server, prose: Prose) -> None:
        server.start()
        _chat(1)(server, prose)

    yield Row(
        "a cold start, until it answers", lambda server, _: server.start(), NOT_LLAMA_SERVER, stop, stop
    )
    yield Row("a cold start, until the first token", first_token, EVERY, stop, stop)
