"""When lines run, and what a batch survives."""

import signal
import sqlite3
import time
from contextlib import closing

import openai
import pytest

from moorage.sdk.testing import LiveServer, install_plugin, wait_until
from tests.batches.support import User, body, line, text_of

SLOW_ECHO = """
import asyncio
from moorage import sdk

@sdk.hookimpl
async def moorage_wrap_request(host, request, call_next):
    with open(f"{host.config.home}/asked", "a") as asked:
        print(request.input.messages[-1].text, file=asked)
    await asyncio.sleep(DELAY)
    return call_next(request)
"""


def keys(*names):
    return f"[server]\napi_keys = [{', '.join(f'{{ key = {name!r}, name = {name!r} }}' for name in names)}]\n"


@pytest.fixture
def slowed(echo, tmp_path):
    """The `env` of a server whose `echo` takes its time, and notes each prompt in the file `asked`."""

    def install(seconds):
        install_plugin(tmp_path / "echo", "slow", SLOW_ECHO.replace("DELAY", str(seconds)))
        return echo

    return install


@pytest.mark.parametrize(("count", "seconds"), [(80, 0.1), pytest.param(5000, 0.01, marks=pytest.mark.slow)])
def test_each_line_is_answered_once_through_a_kill_and_a_restart(slowed, tmp_path, count, seconds):
    env, home, texts = slowed(seconds), tmp_path / "home", {f"n{n}": f"text {n}" for n in range(count)}
    answered = 0
    for stop in (signal.SIGKILL, signal.SIGTERM):
        with LiveServer(keys("ann", "bob"), home, env) as server:
            ann, bob = User(server, "ann"), User(server, "bob")
            if stop == signal.SIGKILL:
                messages = bob.start_messages(texts, model="echo")
                batch = ann.start([line(name, text, "echo") for name, text in texts.items()])
            assert ann.batches.retrieve(batch.id).request_counts.completed >= answered
            least = answered + count // 5
            answered = ann.wait(batch, lambda b, least=least: b.request_counts.completed >= least)
            answered = answered.request_counts.completed
            assert answered < count and bob.message_batches.retrieve(messages.id).request_counts.processing
            server.process.send_signal(stop)
            server.process.wait()
    with LiveServer(keys("ann", "bob"), home, env) as server:
        batch, results, failures = User(server, "ann").finish(batch)
        replies = User(server, "bob").finish_messages(messages)
    assert [(each["custom_id"], text_of(each)) for each in results] == list(texts.items()) and not failures
    assert [(each.custom_id, each.result.message.content[0].text) for each in replies] == list(texts.items())
    assert batch.usage.input_tokens == sum(map(len, texts.values()))
    assert len((home / "asked").read_text().splitlines()) <= 2 * count + 64


def test_a_server_opens_nothing_until_it_has_batches_and_a_revoked_key_ends_its_own(serve, slowed):
    server = serve(keys("ann", "bob"), slowed(0.2))
    ann = User(server, "ann")
    ann.openai.chat.completions.create(**body("hi", "echo"))
    assert not list(server.home.glob("batches*"))

    documents = [f"{name} " * 30 for name in ("first", "second", "third")]
    lines = [
        line(f"{n} {text[:5]}", f"{text} question {n}", "echo") for n in range(100) for text in documents
    ]
    batch = ann.wait(ann.start(lines), lambda batch: batch.request_counts.completed)
    for reloads, config in enumerate((keys("bob"), keys("ann", "bob")), 1):
        server.config_path.write_text(config)
        server.process.send_signal(signal.SIGHUP)
        server.wait_for("config_reloaded", reloads)
        server.wait_for("batch_ended")
    batch, results, failures = ann.finish(batch)
    assert batch.status == "failed" and "revoked" in batch.errors.data[0].message
    assert len(results) + len(failures) == 300 and failures[0]["response"]["status_code"] == 401
    asked = (server.home / "asked").read_text().splitlines()[1:]
    assert len(asked) < 100 and len({text.split()[0] for text in asked}) == 1, "shared prefixes run together"


def test_lines_outlast_a_stopped_load_and_their_choices_do_not_fill_the_queue(serve, toy):
    gate = toy.folder / "gate"
    server = serve(f"[server]\nmax_queue = 32\n{toy.model('toy', gate=str(gate))}", toy.env)
    user = User(server)
    batch = user.start([line(str(n), "hi", n=4) for n in range(40)])
    server.wait_for("model_loading")
    server.http.post("/api/generate", json={"model": "toy", "keep_alive": 0})
    server.wait_for("load_stopped")
    gate.touch()
    assert user.wait(batch).request_counts.completed == 40
    assert not [each for each in server.log("request_ended") if each["outcome"] == "overloaded"]


@pytest.mark.slow
def test_an_outage_costs_few_lines(serve, echo, tmp_path):
    source = """
import time
from moorage import sdk
asked = []

@sdk.hookimpl
def moorage_wrap_request(request, call_next):
    asked.append(time.monotonic())
    if asked[-1] < asked[0] + 3:
        raise sdk.UnavailableError("It is down.")
    return call_next(request)
"""
    install_plugin(tmp_path / "echo", "outage", source)
    user = User(serve("", echo))
    assert user.wait(user.start([line(str(n), "hi", "echo") for n in range(30)])).request_counts.failed <= 2


@pytest.mark.slow
def test_lines_are_grouped_by_model_and_give_way_to_a_model_that_is_in_use(serve, toy):
    models = toy.model("a", "aliases = ['z']", bytes=1) + toy.model("b", bytes=2) + toy.model("chat", bytes=3)
    server = serve(f"[server]\nmax_loaded_models = 1\n{models}", toy.env)
    user = User(server)

    def loads():
        return [each["model"] for each in server.log("model_loaded")]

    batch = user.wait(user.start([line(str(n), "hi", "abz"[n % 3]) for n in range(30)]))
    assert batch.request_counts.completed == 30 and loads() == ["a", "b"]

    batch = user.start([line("hi", "hi", "a"), line("slow", "endless", "b", max_tokens=300)])
    wait_until(lambda: any(each["running"] for each in server.http.get("/moorage/status").json()["requests"]))
    user.openai.chat.completions.create(**body("hi", "chat"))
    server.wait_for("load_stopped", 2)
    batch = user.batches.retrieve(batch.id)
    assert "in use" in batch.waiting and batch.request_counts.completed == 0
    assert loads() == ["a", "b", "chat"] and len(server.log("model_evicting")) == 2
    server.http.post("/api/generate", json={"model": "chat", "keep_alive": 0})
    assert user.wait(batch).request_counts.completed == 2
    assert sorted(loads()[3:]) == ["a", "b"]


@pytest.mark.slow
def test_a_database_serves_one_server_at_a_time_and_no_older_one(serve, slowed, tmp_path):
    config, env = f"[plugins.batches]\ndatabase = '{tmp_path / 'shared.db'}'", slowed(0.5)
    first = serve(config, env)
    batch = User(first).start([line(str(n), "hi", "echo") for n in range(100)])
    second = serve(config, env)
    with pytest.raises(openai.InternalServerError, match="Another server holds"):
        User(second).batches.list()
    first.stop()
    assert User(second).wait(batch).request_counts.completed == 100
    second.stop()
    with closing(sqlite3.connect(tmp_path / "shared.db")) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(openai.InternalServerError, match="from a later Moorage"):
        User(serve(config, env)).batches.list()


@pytest.mark.slow
def test_a_caller_that_no_plugin_can_find_again_gets_no_batch(serve, echo, tmp_path):
    source = (
        "from moorage import sdk\n@sdk.hookimpl\ndef moorage_authenticate(): return sdk.Caller(key='guest')"
    )
    install_plugin(tmp_path / "echo", "guests", source)
    with pytest.raises(openai.PermissionDeniedError, match="moorage_find_caller"):
        User(serve("", echo)).start([line("a", "hi", "echo")])


@pytest.mark.slow
def test_chats_that_interrupt_a_batch_change_none_of_its_replies(serve, chat_model):
    server = serve(f"[models.toy]\nsource = '{chat_model}'")
    user = User(server)
    lines = [line(str(n), f"Write about the number {n}.", temperature=0, max_tokens=40) for n in range(32)]
    _, alone, _ = user.finish(user.start(lines))
    batch, chats = user.start(lines), 0
    while chats < 30 and user.batches.retrieve(batch.id).status == "in_progress":
        time.sleep(0.02)
        chats += len(user.openai.chat.completions.create(**body(f"Hello {chats}", max_tokens=2)).choices)
    _, beside, _ = user.finish(batch)
    kernels = server.http.get("/moorage/status").json()["models"][0]["placement"]["kernels"]
    if not kernels or any(kernel["by"] != "moorage" for kernel in kernels):
        pytest.skip("the engine's own kernels round differently in each batch")
    assert chats > 5 and list(map(text_of, beside)) == list(map(text_of, alone))
