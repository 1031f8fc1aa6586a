"""A day's quota holds however many requests run at once, and what was used is never forgotten."""

import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from moorage.sdk.testing import LiveServer, install_plugin, wait_until
from tests.auth.test_limits import key
from tests.core import talk

DAY = 86400
NAMES = ("choices", "embedder", "long", "writer", "dated")
KEYS = ", ".join(f"{{ key = '{name}', name = '{name}', tokens_per_day = 100 }}" for name in NAMES)
WRONG_CLOCK = """
import time
from pathlib import Path

right = time.time
time.time = lambda: right() + float(Path(__file__).with_name("offset").read_text())
"""


@pytest.fixture
def config(toy):
    keys = f"api_keys = [{KEYS}, {{ key = 'rated', name = 'rated', requests_per_minute = 1 }}]"
    return talk.LEAN + keys + talk.TOY_ONLY + toy.model("m")


def ask(server, name, text="hi", **more):
    return server.http.post("/v1/chat/completions", json=talk.body("m", text) | more, headers=key(name))


def used(server, name):
    wait_until(lambda: not talk.status(server, key(name))["requests"])
    usage = talk.status(server, key(name))["usage"][name]
    return usage["prompt_tokens"] + usage["completion_tokens"]


def rows(home):
    with closing(sqlite3.connect(home / "usage.db")) as database:
        return database.execute(
            "SELECT key, model, requests, prompt_tokens, completion_tokens FROM usage"
        ).fetchall()


def test_a_quota_holds_however_much_is_asked_at_once(serve, toy, config):
    server = serve(config, toy.env)

    def embed(_):
        body = {"model": "m", "input": "sixteen bytes..."}
        return server.http.post("/v1/embeddings", json=body, headers=key("embedder")).status_code

    with ThreadPoolExecutor(64) as pool:
        assert set(pool.map(embed, range(256))) == {200, 429}
    assert used(server, "embedder") < 1000, "its tokens are a byte each, four times the estimate"

    assert "has about 1,0" in ask(server, "long", "word" * 1000).json()["error"]["message"]
    assert ask(server, "long").status_code == 200

    cut = ask(server, "writer", "endless")
    assert (
        cut.json()["choices"][0]["finish_reason"] == "length"
        and "cut short" in cut.headers["x-moorage-warning"]
    )
    assert cut.json()["usage"]["total_tokens"] == 100 + 64 and ask(server, "writer").status_code == 429


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/completions", {"prompt": "data: " + "word" * 500}, "has about 50"),
        ("/v1/completions", {"prompt": "word" * 100}, "has 400 tokens"),
        ("/v1/completions", {"prompt": ["word" * 20] * 20}, "has about"),
        ("/v1/embeddings", {"input": ["a"] * 700}, "has about"),
        ("/v1/embeddings", {"input": ["word" * 3] * 20}, "has 240 tokens"),
        ("/v1/completions", {"prompt": "hi", "n": 128}, "`n` = 128"),
        ("/v1/completions", {"prompt": "hi", "n": 40}, "`n` = 40"),
        ("/completion", {"prompt": "hi", "n_cmpl": 8}, "`n` = 8"),
    ],
)
def test_a_request_for_more_than_is_left_is_refused_and_costs_nothing(serve, toy, config, path, body, words):
    server = serve(config, toy.env)
    reply = server.http.post(path, json={"model": "m"} | body, headers=key("long"))
    assert reply.status_code == 429 and words in reply.text and "midnight" in reply.text
    assert used(server, "long") == 0


def test_choices_are_charged_as_their_reply_says_and_are_answered_once_admitted(serve, toy, config):
    server = serve(config + "parallel = 1", toy.env)
    usage = ask(server, "choices", "a prompt of thirty letters....", n=40, max_tokens=1).json()["usage"]
    assert usage["total_tokens"] == used(server, "choices") == 30 + 40

    cut = ask(server, "writer", "count 300", n=5)
    assert [choice["finish_reason"] for choice in cut.json()["choices"]] == ["length"] * 5
    assert cut.json()["usage"]["total_tokens"] == used(server, "writer") == 100 + 64


def test_a_locked_ledger_holds_up_no_request_and_loses_no_count(serve, toy, config, tmp_path):
    server = serve(config, toy.env | {"MOORAGE_HOME": str(tmp_path / "home")})
    ask(server, "writer")
    wait_until(lambda: rows(tmp_path / "home"))
    with closing(sqlite3.connect(tmp_path / "home/usage.db")) as database, ThreadPoolExecutor(64) as pool:
        database.execute("BEGIN EXCLUSIVE")
        began = time.monotonic()
        assert set(pool.map(lambda _: ask(server, "writer", "a").status_code, range(16))) == {200}
        assert ask(server, "rated").status_code == 200 and time.monotonic() - began < 4
    wait_until(lambda: ("writer", "m", 17, 18, 17) in rows(tmp_path / "home"), 30)


def test_servers_that_share_a_home_share_its_quotas_and_lose_nothing(toy, config, tmp_path):
    with ExitStack() as stack:
        homes = {"MOORAGE_HOME": str(tmp_path)}
        servers = [stack.enter_context(LiveServer(config, tmp_path / n, toy.env | homes)) for n in "abc"]
        assert [ask(server, "writer", "count 30").status_code for server in servers] == [200] * 3
        wait_until(lambda: [row[:4] for row in rows(tmp_path)] == [("writer", "m", 3, 24)])
        assert [ask(server, "writer").status_code for server in servers] == [429] * 3
        for server in servers:
            server.process.send_signal(signal.SIGKILL)
    with LiveServer(config, tmp_path, toy.env) as server:
        assert ask(server, "writer").status_code == 429


def test_a_wrong_clock_costs_no_count_and_no_wait(serve, toy, config):
    install_plugin(toy.folder, "clock", WRONG_CLOCK)
    (offset := toy.folder / "offset").write_text("0")
    server = serve(config, toy.env)
    assert [ask(server, name, "count 200").status_code for name in ("dated", "rated")] == [200, 200]
    refused = ask(server, "dated")
    assert refused.status_code == 429 and 0 < int(refused.headers["retry-after"]) <= DAY

    offset.write_text("-3600")
    assert 0 < int(ask(server, "rated").headers["retry-after"]) <= 60
    offset.write_text(str(DAY))
    assert ask(server, "dated").status_code == 200, "a new day has a new quota"
    offset.write_text("0")
    assert ask(server, "dated").status_code == 429


@pytest.mark.parametrize("damage", ["garbage", "a later version"])
def test_a_key_whose_usage_cannot_be_read_is_refused(toy, config, tmp_path, damage):
    if damage == "garbage":
        (tmp_path / "usage.db").write_text("garbage" * 100)
    else:
        with closing(sqlite3.connect(tmp_path / "usage.db")) as database:
            database.execute("PRAGMA user_version = 2")
    with LiveServer(config, tmp_path, toy.env) as server:
        assert [ask(server, name).status_code for name in ("writer", "rated")] == [503, 200]
        assert server.wait_for("usage_unavailable")["path"] == str(tmp_path / "usage.db")
        assert "usage_unavailable" in server.http.get("/health", headers=key("writer")).text

        (tmp_path / "usage.db").unlink()
        wait_until(lambda: "usage_unavailable" not in server.http.get("/health", headers=key("writer")).text)
        assert rows(tmp_path) == [("rated", "m", 1, 2, 1)]


def test_the_usage_command_reads_one_machines_record_with_or_without_its_server(serve, toy, config):
    server = serve(config, toy.env)
    usage = ask(server, "writer").json()["usage"]
    wait_until(lambda: server.http.get("/moorage/usage", headers=key("writer")).json()["usage"])
    assert server.http.get("/moorage/usage", headers=key("long")).json()["usage"] == []
    assert server.http.get("/moorage/usage?days=0", headers=key("long")).status_code == 400
    server.stop()
    name, _, model, requests, prompt, _, reply = server.cli("usage").stdout.splitlines()[1].split()
    assert (name, model, requests) == ("writer", "m", "1")
    assert (int(prompt), int(reply)) == (usage["prompt_tokens"], usage["completion_tokens"])
