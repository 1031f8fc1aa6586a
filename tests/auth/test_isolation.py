"""A key learns and affects only what is its own."""

import math
import signal
import sys

import pytest

from moorage.sdk.testing import LiveServer, install_plugin
from tests.auth.test_limits import key
from tests.core import talk
from tests.engine import tiny
from tests.toy import Toy
from tests.upstream.support import standin

KEYS = """max_loaded_models = 9
api_keys = [
  { key = "admin", name = "secret-admin", admin = true },
  { key = "other", name = "secret-team" },
  { key = "narrow", name = "narrow", models = ["pub", "shared", "gone", "cut"] },
  { key = "scraper", name = "scraper", scope = "metrics" },
]
"""
HEEDLESS = """
import msgspec
from starlette.responses import Response
from moorage import sdk

@sdk.hookimpl
def moorage_discover_devices():
    remedy = "Run /opt/secret/bin/python -m pip install it."
    problem = sdk.Problem(code="old", message="Old.", remedy=remedy, severity="notice")
    return sdk.Discovery(problems=(problem,))

@sdk.hookimpl
def moorage_register_routes(host):
    async def everything(request):
        return Response(msgspec.json.encode([host.status(), [model.name for model in await host.models()]]))
    return [sdk.Route(path="/everything", handler=everything)]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """All that the narrow key must not learn of has `secret` in its name, and has left its traces."""
    toy, home = Toy(tmp_path_factory.mktemp("toy")), tmp_path_factory.mktemp("secret-home")
    install_plugin(toy.folder, "heedless", HEEDLESS)
    (home / "cut.gguf").write_bytes(b"GGUF")
    config = f"""{talk.LEAN}{KEYS}
[models.pub]\nsource = "{tiny.write_model(home / "pub.gguf")}"\nthreads = 1\noptions.num_predict = 2
[models.gone]\nsource = "/srv/top secret/secret.d/gone.gguf"\npreload = true
[models.cut]\nsource = "{home / "cut.gguf"}"
[models.secret-missing]\nsource = "/secret/path.gguf"\npreload = true
{toy.model("shared")}{toy.model("secret-loaded", "aliases = 'secret-alias'")}
{toy.model("secret-crashing", load="crash")}{standin("secret-program")}"""
    with LiveServer(config, home, toy.env) as live:
        for model in ("secret-loaded", "secret-crashing", "secret-program", "pub"):
            body = talk.body(model, "hi") | {"secret-field": 1}
            live.http.post("/api/chat", json=body, headers=key("other"))
        live.config_path.write_text(config + "\n[models.secret-typo]\ncontext = 'secret'")
        live.process.send_signal(signal.SIGHUP)
        live.wait_for("reload_failed")
        yield live


def walk(server, name):
    """The headers and the body of every route's answer, with each method and a few bodies."""
    paths = server.http.get("/openapi.json", headers=key("admin")).json()["paths"]
    assert {"/health", "/metrics", "/everything", "/moorage/devices", "/v1/messages"} <= paths.keys()
    bare = [{}, {"model": "pub"}, {"model": "secre"}]
    bodies = [
        *bare,
        talk.body("pub", "hi"),
        *({"model": model, "prompt": "hi"} for model in ("pub", "gone", "cut")),
        talk.body("gone", "hi"),
        {"model": "pub", "input": "hi"},
    ]
    for path, methods in paths.items():
        target = path.partition("{")[0] + ("pub" if "{" in path else "")
        for method, body in ((method, body) for method in methods for body in bodies):
            query = {"model": body["model"], "name": body["model"]} if body else {}
            given = {"params": query} if method == "get" else {"json": body}
            reply = server.http.request(method, target, headers=key(name), **given)
            yield f"{method} {path}", f"{reply.headers}{reply.text}"


def test_no_route_tells_a_restricted_key_of_another_key_model_or_path(server):
    with talk.streaming(server, "secret-loaded", "endless", headers=key("other")) as events:
        talk.until(events, "text")
        leaks = {
            route: text for route, text in walk(server, "narrow") if "secret" in text or sys.prefix in text
        }
        assert leaks == {}
        for path in ("/health", "/metrics", "/everything", "/moorage/status", "/moorage/devices"):
            assert "secret" in server.http.get(path, headers=key("admin")).text


def test_a_key_is_told_the_name_of_its_models_missing_file(server):
    refused = server.http.post("/api/generate", json={"model": "gone"}, headers=key("narrow"))
    assert refused.status_code == 404 and " gone.gguf" in refused.text
    assert " gone.gguf" in server.http.get("/health", headers=key("narrow")).text


def test_a_key_sees_its_own_counts_and_that_there_are_problems(server):
    talk.chat(server, "shared", "hi", headers=key("narrow"))
    assert 'key="narrow"' in server.http.get("/metrics", headers=key("narrow")).text
    assert 'key="secret-team"' in server.http.get("/metrics", headers=key("scraper")).text
    assert 'key="narrow"' not in server.http.get("/metrics", headers=key("other")).text
    health = server.http.get("/health", headers=key("narrow")).json()
    assert health["status"] == "degraded" and "reload_failed" in {p["code"] for p in health["problems"]}
    assert "secret-crashing" in server.http.get("/health", headers=key("other")).text


def test_a_key_neither_shortens_anothers_keep_alive_nor_outstays_the_default(server):
    def ask(name, keep_alive, *texts):
        body = talk.body("shared", *texts) | {"keep_alive": keep_alive, "stream": False}
        return str(server.http.post("/api/chat", json=body, headers=key(name)).json().get("warnings", ""))

    def expiry():
        loaded = {model["name"]: model for model in talk.status(server, key("admin"))["models"]}
        return loaded["shared"]["expires_at"] or math.inf if "shared" in loaded else None

    server.http.post("/moorage/unload", json={"model": "shared"}, headers=key("admin"))
    assert "keep_alive is 300 s, not forever" in ask("narrow", -1, "hi") and expiry() != math.inf
    assert ask("narrow", 0) == "" and expiry() is None, "alone on a model, a key may unload it"

    assert ask("other", 60, "hi") == ""
    assert "keep_alive is 60 s, not 0 s" in ask("narrow", 0, "hi")
    assert "stays loaded" in ask("narrow", 0) and expiry()

    assert ask("admin", -1, "hi") == ""
    assert "keep_alive is forever" in ask("narrow", 0, "hi") and expiry() == math.inf
    assert ask("admin", 0) == "" and expiry() is None


def test_a_key_does_not_choose_the_threads_of_a_shared_model(server):
    body = talk.body("shared", "hi") | {"options": {"num_thread": 1}}
    reply = server.http.post("/api/chat", json=body, headers=key("narrow"))
    assert "only an admin key" in reply.headers["x-moorage-warning"]
