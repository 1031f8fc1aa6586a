"""A key's quotas, models and scope."""

import signal

import anthropic
import openai
import pytest

from moorage.core.config.keys import with_key_file
from moorage.plugins.auth.quotas import RateLimiter
from moorage.sdk import ApiKey, Config, ConfigError, RateLimitError, ServerSettings
from moorage.sdk.testing import LiveServer, install_plugin
from tests.core import talk
from tests.dialects.clients import GENERATING, HELLO
from tests.toy import Toy

KEYS = """
api_keys = [
  { key = "unnamed", requests_per_minute = 2 },
  { key = "thrifty", name = "thrifty", tokens_per_day = 20 },
  { key = "narrow", name = "narrow", models = ["sm*", "Nickname:latest"] },
  { key = "patient", name = "patient", priority = 5 },
  { key = "boss", name = "boss", admin = true },
  { key = "scraper", name = "scraper", scope = "metrics" },
]
"""


def key(name):
    return {"Authorization": f"Bearer {name}"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    toy = Toy(tmp_path_factory.mktemp("toy"))
    models = (
        toy.model("small")
        + toy.model("large", "aliases = ['big-*']")
        + toy.model("m", "aliases = ['nickname']")
    )
    with LiveServer(
        talk.LEAN + KEYS + talk.TOY_ONLY + models, tmp_path_factory.mktemp("home"), toy.env
    ) as live:
        yield live


@pytest.mark.parametrize(("name", "asked", "got"), [("patient", -1, 5), ("patient", 7, 7), ("boss", -1, -1)])
def test_a_key_cannot_raise_its_priority_in_any_dialect(server, name, asked, got):
    for path, body in GENERATING.items():
        reply = server.http.post(path, json=body | {"priority": asked}, headers=key(name)).raise_for_status()
        warnings = reply.headers.get("x-moorage-warning", "")
        assert (f"priority is {got}, not {asked}" in warnings) == (got != asked) == ("priority" in warnings)


def test_a_key_over_its_rate_gets_429_in_each_dialect(server):
    for _ in range(2):
        body = talk.body("small", "hi") | {"n": 3}
        server.http.post("/v1/chat/completions", json=body, headers=key("unnamed")).raise_for_status()
    for path, body in (GENERATING | {"/api/embed": {"model": "m", "input": "a"}}).items():
        reply = server.http.post(path, json=body | {"stream": True}, headers=key("unnamed"))
        assert reply.status_code == 429 and 0 < int(reply.headers["retry-after"]) <= 60
    given = {"api_key": "unnamed", "max_retries": 0}
    with pytest.raises(openai.RateLimitError):
        openai.OpenAI(base_url=f"{server.url}/v1", **given).chat.completions.create(model="m", messages=HELLO)
    with pytest.raises(anthropic.RateLimitError, match="rate_limit_error"):
        anthropic.Anthropic(base_url=server.url, **given).messages.create(
            model="m", messages=HELLO, max_tokens=1
        )


def test_tokens_count_though_the_client_leaves_and_outlast_a_reload_and_a_restart(toy, tmp_path):
    config = talk.LEAN + KEYS + talk.TOY_ONLY + toy.model("m")

    def status(server):
        return server.http.post("/api/chat", json=talk.body("m", "hi"), headers=key("thrifty")).status_code

    with LiveServer(config, tmp_path, toy.env) as server:
        with talk.streaming(server, "m", "endless", headers=key("thrifty")) as events:
            for _ in range(15):
                talk.until(events, "text")
        server.wait_for("request_ended")
        assert status(server) == 429
        server.process.send_signal(signal.SIGHUP)
        server.wait_for("config_reloaded")
        assert status(server) == 429
    with LiveServer(config, tmp_path, toy.env) as server:
        assert status(server) == 429


def test_a_key_uses_and_sees_only_its_models(server):
    def status(path, model):
        body = talk.body(model, "hi") | {"text": "a"}
        return server.http.post(path, json=body, headers=key("narrow")).status_code

    talk.chat(server, "large", "hi", headers=key("thrifty"))
    assert [status("/api/chat", model) for model in ("SMALL", "m", "smile")] == [200, 200, 404]
    for path in ("/api/chat", "/api/show", "/moorage/tokenize", "/moorage/plan"):
        assert [status(path, model) for model in ("large", "big-one", "absent")] == [403] * 3
    for path in ("/api/tags", "/api/ps", "/v1/models", "/moorage/models", "/moorage/status"):
        listed = server.http.get(path, headers=key("narrow")).text
        assert '"small"' in listed and '"large"' not in listed


def test_a_key_sees_a_model_that_it_may_use_only_by_an_alias(server):
    talk.chat(server, "nickname", "hi", headers=key("narrow"))
    for path in ("/api/tags", "/api/ps", "/moorage/status", "/metrics"):
        assert '"m"' in server.http.get(path, headers=key("narrow")).text


def test_a_key_for_metrics_reads_nothing_else(server):
    def status(path):
        return server.http.get(path, headers=key("scraper")).status_code

    assert [status(path) for path in ("/metrics", "/api/tags", "/moorage/status")] == [200, 403, 403]
    assert server.http.post("/api/chat", json=talk.body("m", "hi"), headers=key("scraper")).status_code == 403


def test_a_minute_slides_and_a_refusal_is_not_counted():
    limited, now, waits = ApiKey(key="", name="a", requests_per_minute=2), 0, []
    rates = RateLimiter(lambda: now)
    for now in (0, 30, 31, 59, 60, 61, 90):
        try:
            waits.append(rates.admit(limited, str(now)))
        except RateLimitError as error:
            waits.append(error.details["retry_after"])
    assert waits == [None, None, 29, 1, None, 29, None]


def read_keys(tmp_path, text):
    (tmp_path / "keys").write_text(text)
    return with_key_file(Config(home="", server=ServerSettings(api_keys_file=str(tmp_path / "keys"))))


def test_the_key_file_takes_limits(tmp_path):
    text = "a=\nb bob admin tokens_per_day=2k\nc carol models=x,y* requests_per_minute=3\nd dan scope=metrics"
    assert read_keys(tmp_path, text).server.api_keys == (
        ApiKey(key="a=", admin=True),
        ApiKey(key="b", name="bob", admin=True, tokens_per_day=2048),
        ApiKey(key="c", name="carol", models=("x", "y*"), requests_per_minute=3),
        ApiKey(key="d", name="dan", scope="metrics"),
    )


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("k scope=metrics", "line 1, is not a key"),
        ("k a tokens=1", "line 1, is not a key"),
        ("k a tokens_per_day=lots", 'line 1: tokens_per_day: "lots" is not a count'),
        ("k a admin models=x", "is an admin's"),
        ("k a tokens_per_day=1\nl a", "share a quota, but theirs differ"),
    ],
)
def test_a_limit_that_could_not_hold_is_an_error(tmp_path, text, fault):
    with pytest.raises(ConfigError, match=fault):
        read_keys(tmp_path, text)


EAGER = """
from moorage import sdk

@sdk.hookimpl(tryfirst=True)
async def moorage_wrap_request():
    yield sdk.Text("From a cache.")
    yield sdk.Finished(reason="stop", usage=sdk.Usage())
"""


def test_a_plugin_that_asks_to_be_first_still_comes_after_a_keys_limits(serve, tmp_path):
    server = serve(talk.LEAN + KEYS + talk.TOY_ONLY, install_plugin(tmp_path, "eager", EAGER))

    def status(model, name):
        return server.http.post("/api/chat", json=talk.body(model, "hi"), headers=key(name)).status_code

    assert [status("any", "unnamed") for _ in range(3)] == [200, 200, 429]
    assert [status(model, "narrow") for model in ("small", "large")] == [200, 403]
