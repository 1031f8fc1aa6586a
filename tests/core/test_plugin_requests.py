"""A plugin's own kind of request, served in a runner by a model that has no tokenizer."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from moorage.sdk.testing import LiveServer, install_plugin
from tests.core import talk
from tests.toy import Toy

LISTENER = """
import hashlib, os, time
from datetime import UTC, datetime
from moorage import sdk


class Heard(sdk.Result, frozen=True, kw_only=True):
    text: str
    pid: int


class Listen(sdk.Request, frozen=True, kw_only=True, tag="listen"):
    audio: bytes
    result_type = Heard


PLACEMENT = sdk.Placement(
    layers=1, gpu_layers=0, context=0, devices=(sdk.DeviceUse(id="cpu", layers=1, weights_bytes=1234),)
)


class Ear(sdk.LoadedModel):
    request_types = (Listen,)

    def placement(self):
        return PLACEMENT

    def serve(self, request):
        while request.audio == b"endless":
            time.sleep(0.01)
            yield sdk.Heartbeat()
        if request.audio == b"bug":
            raise KeyError("no such sound")
        if request.audio == b"exit":
            raise SystemExit(3)
        if request.audio == b"refused":
            raise sdk.BadRequestError("That is no sound.", "Send one.")
        yield sdk.Warned("noisy", "It was noisy.")
        yield sdk.Text("partly")
        if request.audio != b"mute":
            usage = sdk.Usage(completion_tokens=3)
            yield Heard(text=request.audio.decode().upper(), pid=os.getpid(), usage=usage)


class Engine(sdk.Engine):
    def devices(self):
        return [sdk.EngineDevice(handle="ear", name="ear", kind="cpu")]

    def multiply(self, device, weights, inputs, weight_type):
        return inputs @ weights.T

    def supports(self, model):
        return model.details.format == "ear"

    def inspect(self, model):
        return sdk.Shape(layers=1, has_kv_cache=False)

    def measure(self, model, layout, devices):
        return PLACEMENT

    def load(self, model, layout, devices):
        return Ear()


@sdk.hookimpl
def moorage_find_backends():
    return [sdk.Backend(name="ear", engine="ear", kind="cpu", devices=("cpu",))]


@sdk.hookimpl
def moorage_load_backend(backend):
    return Engine() if backend.engine == "ear" else None


@sdk.hookimpl
def moorage_resolve_model(reference):
    if reference == "ear":
        facts = {"digest": "e" * 64, "size_bytes": 1, "modified": datetime.fromtimestamp(0, UTC)}
        return sdk.Model(name="ear", files=(), details=sdk.ModelDetails(format="ear"), **facts)


@sdk.hookimpl
def moorage_register_routes(host):
    from moorage.sdk.web import caller_of, json_response, while_connected

    async def listen(http):
        request = Listen(model=http.path_params["model"], audio=await http.body())
        answer = await while_connected(http.receive, host.ask(request, caller_of(http)))
        return json_response(answer)

    return [sdk.Route(path="/listen/{model}", handler=listen, methods=("POST",))]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    toy = Toy(tmp_path_factory.mktemp("toy"))
    install_plugin(toy.folder, "listener", LISTENER)
    config = talk.LEAN + "max_loaded_models = 1\n" + talk.TOY_ONLY + toy.model("chat")
    with LiveServer(config, tmp_path_factory.mktemp("home"), toy.env) as server:
        yield server


def listen(server, audio, model="ear", **options):
    return server.http.post(f"/listen/{model}", content=audio, **options)


def test_it_is_answered_in_a_runner_with_a_result_of_its_own_type(server):
    heard = listen(server, b"hello").json()
    assert (heard["text"], heard["usage"]["completion_tokens"]) == ("HELLO", 3)
    assert [warning["code"] for warning in heard["warnings"]] == ["noisy"]
    assert heard["pid"] == talk.loaded(server)["ear"]["pid"] != server.process.pid


def test_its_model_is_planned_and_evicted_like_any_other(server):
    plan = server.http.post("/moorage/plan", json={"model": "ear"}).json()
    assert (plan["fits"], plan["devices"][0]["weights_bytes"]) == (True, 1234)
    assert server.cli("plan", "ear").stdout.startswith("ear fits on the CPU: 0 of 1 layers on GPUs\n")
    listen(server, b"hello")
    assert talk.text_of(talk.chat(server, "chat", "hi")) == "hi"
    assert set(talk.loaded(server)) == {"chat"}


@pytest.mark.parametrize(
    ("audio", "status", "words"),
    [
        (b"exit", 500, "SystemExit"),
        (b"bug", 500, "no such sound"),
        (b"refused", 400, "That is no sound."),
        (b"mute", 500, "no result"),
    ],
)
def test_a_failure_costs_only_its_own_request(server, audio, status, words):
    pid = listen(server, b"before").json()["pid"]
    failed = listen(server, audio)
    assert (failed.status_code, words in failed.json()["error"]) == (status, True)
    assert listen(server, b"after").json()["pid"] == pid


def test_a_long_one_takes_turns_and_ends_with_its_client(server):
    listen(server, b"load")
    with ThreadPoolExecutor() as threads:
        endless = threads.submit(listen, server, b"endless", timeout=1)
        talk.wait_for_requests(server, 1)
        assert listen(server, b"short").json()["text"] == "SHORT"
        assert isinstance(endless.exception(), httpx.ReadTimeout)
    talk.wait_for_requests(server, 0)


def test_each_model_refuses_the_kinds_of_the_other(server):
    assert 'does not take "listen" requests' in listen(server, b"hello", "chat").json()["error"]
    for path, body in (
        ("/api/generate", {"prompt": "Hi", "stream": False}),
        ("/api/embed", {"input": "Hi"}),
        ("/tokenize", {"content": "Hi"}),
    ):
        refusal = server.http.post(path, json={"model": "ear", **body})
        assert (refusal.status_code, "cannot" in refusal.text) == (400, True)
