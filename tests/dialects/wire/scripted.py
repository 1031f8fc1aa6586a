"""The dialects' routes on a real HTTP server, over a host that says what a test tells it to.

No small model thinks, calls two tools at once or dies on cue. With this host, the official clients can be
held against each of those, and a test can see the neutral request that a body became.
"""

import asyncio
import contextlib
import json
import socket
import struct
import threading
from collections import deque
from datetime import UTC, datetime
from types import SimpleNamespace

import hypercorn.asyncio
import hypercorn.config
from starlette.applications import Starlette
from starlette.routing import Route

from moorage import sdk
from moorage.plugins.apis import anthropic, llama_server, ollama, openai

PLACEMENT = sdk.Placement(
    layers=31,
    gpu_layers=20,
    context=4096,
    devices=(sdk.DeviceUse(id="cpu", weights_bytes=100), sdk.DeviceUse(id="cuda:0", weights_bytes=300)),
)
USAGE = sdk.Usage(prompt_tokens=12, cached_tokens=5, completion_tokens=3, total_seconds=0.5)
STARTED = sdk.Started(placement=PLACEMENT, prompt_tokens=12)
MODEL = sdk.Model(
    name="team/small:latest",
    files=("small.bin",),
    digest="ab" * 32,
    size_bytes=400,
    modified=datetime(2026, 1, 2, tzinfo=UTC),
    details=sdk.ModelDetails(
        format="other",
        family="llama",
        parameters=134_515_008,
        context_length=8192,
        capabilities=("completion",),
    ),
)
CRASH = sdk.ChildCrashedError("The runner died.", "Try again.").event()
TOO_LONG = sdk.PromptTooLongError("It is too long.", prompt_tokens=5000, limit=4096).event()
HANG = object()
"""In a script: nothing more comes."""


def says(*pieces, reason="stop", **ending):
    """A whole script. A plain string is a piece of text."""
    events = [sdk.Text(piece) if isinstance(piece, str) else piece for piece in pieces]
    return [STARTED, *events, sdk.Finished(reason=reason, usage=USAGE, **ending)]


def call(index, name, arguments):
    """The events of one tool call, with its arguments in two pieces."""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return [
        sdk.ToolCallStarted(index=index, id=f"call_{index}", name=name),
        sdk.ToolArguments(index=index, text=text[:4]),
        sdk.ToolArguments(index=index, text=text[4:]),
    ]


THINKS_AND_CALLS = says(
    sdk.Thinking("Two "),
    sdk.Thinking("cities."),
    "Let me ",
    "look.",
    *call(0, "weather", {"city": "Zürich"}),
    *call(1, "weather", {"city": "Oslo"}),
    reason="tool_calls",
)


def server_events(text):
    """The JSON of each `data:` line."""
    lines = (line.removeprefix("data: ") for line in text.split("\n") if line.startswith("data: "))
    return [line if line == "[DONE]" else json.loads(line) for line in lines]


class ScriptedReply:
    def __init__(self, events):
        self.events = deque(events)
        self.closed = threading.Event()

    def __aiter__(self):
        return self

    async def __anext__(self):
        if self.events[0] is HANG:
            await asyncio.Event().wait()
        return self.events.popleft()

    @property
    def ready(self):
        return bool(self.events) and self.events[0] is not HANG

    def close(self):
        self.closed.set()


class ScriptedHost:
    plugins = SimpleNamespace(request_fields={})
    shared_state = None

    def __init__(self):
        self.reset()

    def reset(self):
        self.config = sdk.Config(home="unused")
        self.script = says("Hello", " there")
        self.model = MODEL
        self.loaded = ()
        self.caller = sdk.Caller(request_id="test", admin=True)
        self.requests, self.replies, self.unloaded = [], [], []
        self.asked = threading.Event()

    def be_strict(self):
        self.config = sdk.Config(home="unused", server=sdk.ServerSettings(strict_requests=True))

    @property
    def request(self):
        return self.requests[-1]

    def generate(self, request, caller):
        self.requests.append(request)
        self.replies.append(ScriptedReply([*request.warnings, *self.script]))
        self.asked.set()
        return self.replies[-1]

    def _result(self, kind, request, **fields):
        self.requests.append(request)
        return kind(placement=PLACEMENT, usage=USAGE, warnings=request.warnings, **fields)

    async def embed(self, request, caller):
        vectors = tuple(struct.pack("<2f", len(text), 0.5) for text in request.inputs)
        return self._result(sdk.Embeddings, request, vectors=vectors)

    async def rerank(self, request, caller):
        return self._result(sdk.Scores, request, scores=tuple(float(len(text)) for text in request.documents))

    async def load(self, request, caller):
        return self._result(sdk.Result, request)

    count_tokens = load

    async def unload(self, model, caller):
        self.unloaded.append(model)
        return ["It is pinned."] if model == "pinned" else []

    async def detokenize(self, model, tokens, caller):
        return "".join(f"<{token}>" for token in tokens)

    async def resolve(self, reference, caller):
        if reference != self.model.name:
            raise sdk.NotFoundError(f'Model "{reference}" was not found.')
        return self.model

    async def models(self, caller=None):
        return [self.model]

    def status(self):
        return sdk.Status(models=self.loaded)


def _application(host):
    by_path = {}
    for plugin in (anthropic, llama_server, ollama, openai):
        for route in plugin.moorage_register_routes(host):
            by_path.setdefault(route.path, []).append(route)

    def endpoint(routes):
        async def dispatch(request):
            fitting = (route for route in routes if request.method in route.methods)
            route = next(route for route in fitting if route.when is None or route.when(request.headers))
            request.state.caller = host.caller
            try:
                return await route.handler(request)
            except sdk.MoorageError as error:
                return route.on_error(error)

        return dispatch

    routes = [
        Route(path, endpoint(shared), methods=[method for route in shared for method in route.methods])
        for path, shared in by_path.items()
    ]
    return Starlette(routes=routes)


@contextlib.contextmanager
def serving(host):
    """Gives the server's URL."""
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    settings = hypercorn.config.Config()
    settings.bind, settings.loglevel, settings.graceful_timeout = f"fd://{listener.detach()}", "warning", 0
    stop = threading.Event()
    serve = hypercorn.asyncio.serve(
        _application(host), settings, shutdown_trigger=lambda: asyncio.to_thread(stop.wait)
    )
    thread = threading.Thread(target=asyncio.run, args=(serve,), daemon=True)
    thread.start()
    try:
        yield url
    finally:
        stop.set()
        thread.join(30)
