"""An exception at each await that a load or a request passes leaves the server serving, with nothing held."""

from contextlib import suppress
from functools import partial
from pathlib import Path

import httpx
import psutil
import pytest

from moorage.sdk.testing import install_plugin, wait_until
from tests.core import talk
from tests.upstream.support import standin


def post(server, path, **body):
    return server.http.post(path, json=body)


def unload_all(server):
    for name in talk.loaded(server):
        post(server, "/moorage/unload", model=name)


def abandon(server):
    with talk.streaming(server, "a", "endless") as events:
        next(event for event in events if event["type"] in ("text", "failed"))


SCENES = {
    "load": lambda server: talk.chat(server, "a", "hi"),
    "embed": lambda server: post(server, "/api/embed", model="a", input="hi"),
    "abandon": abandon,
    "grow": lambda server: talk.chat(server, "a", "x" * 9000),
    "num_ctx": lambda server: post(
        server, "/api/generate", model="a", prompt="hi", options={"num_ctx": 9000}
    ),
    "evict": lambda server: [talk.chat(server, name, "hi") for name in "ab"],
    "crash": lambda server: talk.chat(server, "a", "crash"),
    "plan": lambda server: post(server, "/moorage/plan", model="a"),
    "upstream": lambda server: [talk.chat(server, "up", "hi"), post(server, "/v1/audio/speech", model="up")],
}


def is_at_rest(server, descriptors):
    status, process = talk.status(server), psutil.Process(server.process.pid)
    held = status["requests"] or status["loading"] or status["models"] or process.children(recursive=True)
    return not held and process.num_fds() <= descriptors


def play(server, scene):
    with suppress(httpx.RemoteProtocolError):  # a passed-through body can only be broken off
        SCENES[scene](server)
    unload_all(server)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_an_exception_at_any_await_leaves_the_server_serving_with_nothing_held(serve, toy):
    install_plugin(toy.folder, "injector", Path(__file__).with_name("injector.py").read_text())
    models = toy.model("a", "parallel = 1") + toy.model("b") + standin("up")

    def start():
        server = serve(talk.LEAN + "max_loaded_models = 1\n" + talk.TOY_ONLY + models, toy.env)
        server.http.timeout = httpx.Timeout(30)
        server.http.get("/health")
        server.http.get("/arm")
        return server

    server, sites, unfired, harmful = start(), {}, [], []
    for scene in SCENES:
        play(server, scene)
        sites = dict.fromkeys(server.http.get("/arm").json()["reached"], scene) | sites
    descriptors = psutil.Process(server.process.pid).num_fds()
    for site, scene in sites.items():
        try:
            server.http.get("/arm", params={"site": site})
            play(server, scene)
            unfired += server.http.get("/arm").json()["unfired"]
            assert talk.chat(server, "up" if scene == "upstream" else "a", "hi")[-1]["type"] == "finished"
            unload_all(server)
            wait_until(partial(is_at_rest, server, descriptors), 20)
        except (AssertionError, TimeoutError, httpx.HTTPError) as error:
            harmful.append((site, scene, repr(error)))
            print(*harmful[-1], flush=True)
            server.stop()
            server = start()
    print(len(sites), "awaits; not reached again:", unfired)
    assert harmful == [] and len(sites) - len(unfired) > 70
