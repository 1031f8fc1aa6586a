"""Three members and a real Valkey. The first has no model of its own."""

import asyncio
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

import httpx
import psutil
import pytest
import trustme
from playwright.sync_api import expect
from valkey import Valkey

from moorage.plugins.pool.secret import Secret
from moorage.plugins.pool.store import ValkeyStore
from moorage.sdk.testing import run_cli, wait_until
from tests.browser.conftest import browser  # noqa: F401
from tests.browser.steps import opened, turn_to, unlock
from tests.pool.cluster import EXAMPLE, PATH, SECRET, Cluster, Member, accepts, free_port, parrots, program

LIMITS = {
    "ann": "",
    "bob": "",
    "narrow": ', models = ["left"]',
    "daily": ", tokens_per_day = 100",
    "runner": ", tokens_per_day = 100",
    "hasty": ", requests_per_minute = 4",
    "offline": "",
    "counted": "",
    "late": "",
    "moved": "",
    "idle": "",
}
KEYS = ", ".join(f'{{ key = "{name}-key", name = "{name}"{more} }}' for name, more in LIMITS.items())
CONFIG = (
    f'[server]\nspare_child = false\napi_keys = ["admin-key", {KEYS}]\n[plugins.openai]\nstore = "64KiB"\n'
)
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pool")
    with Cluster(
        folder, CONFIG, [parrots(folder, names) for names in ("", "both left", "both right")]
    ) as pool:
        yield pool


@pytest.fixture
def front(pool):
    return pool.members[0]


def as_key(name):
    return {"x-api-key": f"{name}-key"}


def chat(member, text="hello", model="both", key="ann", history=(), **more):
    body = {"model": model, "messages": [*history, {"role": "user", "content": text}], **more}
    return member.http.post("/v1/chat/completions", json=body, headers=as_key(key))


def said(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


def busy(pool):
    """The member that is running a request."""
    running = (
        m
        for m in pool.members[1:]
        if any(r["running"] for r in m.http.get("/moorage/requests").json()["requests"])
    )
    return next(running, None)


@contextmanager
def restarted_afterwards(pool):
    try:
        yield
    finally:
        for member in pool.members:
            if member.process.poll() is not None:
                member.start()
                member.wait()
        pool.settle()


@pytest.mark.parametrize(
    ("path", "body", "expected"),
    [
        ("/v1/chat/completions", {"messages": HELLO}, '"content":"hello"'),
        ("/v1/chat/completions", {"messages": HELLO, "stream": True}, "data: [DONE]"),
        ("/v1/responses", {"input": "hello"}, '"text":"hello"'),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 9}, '"text":"hello"'),
        ("/api/chat", {"messages": HELLO, "stream": False}, '"content":"hello"'),
        ("/completion", {"prompt": "hello"}, '"content":"hello"'),
        ("/v1/embeddings", {"input": "hello"}, '"embedding":['),
    ],
)
def test_any_member_answers_on_every_api_and_says_where(pool, front, path, body, expected):
    response = front.http.post(path, json=body | {"model": "Right:latest"})
    assert expected in response.text
    assert response.headers["x-moorage-member"] == pool.members[2].name


@pytest.mark.parametrize("path", ["/api/chat", "/v1/chat/completions", "/v1/responses", "/v1/messages"])
def test_headers_arrive_together_with_the_first_token(pool, path):
    prompt = {"input": "§"} if "responses" in path else {"messages": [{"role": "user", "content": "§"}]}
    body = json.dumps({"model": "right", "stream": True, "max_tokens": 9, **prompt})
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nX-Api-Key: admin-key\r\nContent-Length: {len(body)}"
    for member in pool.members * 3:
        with socket.create_connection(("127.0.0.1", member.http.base_url.port)) as client:
            client.sendall(f"{head}\r\nContent-Type: application/json\r\n\r\n{body}".encode())
            assert "§" in client.recv(2**16).decode()


def test_every_member_lists_the_pools_models(pool, front):
    for member in pool.members:
        assert sorted(model["id"] for model in member.http.get("/v1/models").json()["data"]) == [
            "both",
            "left",
            "right",
        ]
    assert "completion" in front.http.post("/api/show", json={"model": "left"}).json()["capabilities"]
    assert 'Did you mean "left"' in chat(front, model="lefts").json()["error"]["message"]
    assert pool.members[1].name in front.http.post("/moorage/plan", json={"model": "left"}).json()["error"]


def test_the_caller_travels_along_and_plugins_see_a_request_once(front):
    assert said(chat(front, "caller?", key="bob", priority=7)) == "bob 7 False"
    assert (
        front.http.post("/completion", json={"model": "left", "prompt": "mark"}).json()["content"] == "mark!"
    )


def test_a_batch_runs_on_other_members_as_background_work(front):
    params = {"model": "right", "max_tokens": 99, "messages": [{"role": "user", "content": "caller?"}]}
    lines = [{"custom_id": f"line-{number}", "params": params} for number in range(20)]
    name = front.http.post("/v1/messages/batches", json={"requests": lines}, headers=as_key("bob")).json()[
        "id"
    ]
    get = partial(front.http.get, headers=as_key("bob"))
    wait_until(lambda: get(f"/v1/messages/batches/{name}").json()["processing_status"] == "ended", 30)
    assert get(f"/v1/messages/batches/{name}/results").text.count("bob 100 True") == 20


def test_a_key_sees_only_its_own_models(front):
    said(chat(front, model="left", key="narrow"))
    assert chat(front, model="right", key="narrow").status_code == 403
    for path in ("/moorage/pool", "/v1/models", "/api/tags"):
        text = front.http.get(path, headers=as_key("narrow")).text
        assert "left" in text and "right" not in text and "both" not in text


def test_a_conversation_follows_its_prefix_but_not_another_keys(pool):
    _, left, right = pool.members
    for member in (left, right):
        wait_until(lambda member=member: loaded_on(member))
    history = [{"role": "user", "content": "word " * 2000}, {"role": "assistant", "content": "yes"}]
    home = chat(left, history=history).headers["x-moorage-member"]
    away = right if home == left.name else left
    history += [*HELLO, {"role": "assistant", "content": "hello"}]
    assert chat(away, "more", history=history).headers["x-moorage-member"] == home
    wait_until(
        lambda: (
            not any(
                model["requests"]
                for m in away.http.get("/moorage/pool").json()["members"]
                for model in m["models"]
            )
        )
    )
    assert chat(away, "more", history=history, key="bob").headers["x-moorage-member"] == away.name


def loaded_on(member):
    """Keeps the other members busy with this model until the member loads it too."""
    with ThreadPoolExecutor(12) as threads:
        list(threads.map(lambda number: chat(member, f"{number}" * 200), range(12)))
    return any(model["name"] == "both" for model in member.http.get("/moorage/status").json()["models"])


def test_one_daily_quota_holds_across_members(pool):
    said(chat(pool.members[0], "x" * 25, "left", "daily"))
    said(chat(pool.members[1], "x" * 25, "right", "daily"))
    wait_until(lambda: pool.usage("daily") == (2, 50, 50), 20)
    assert [chat(member, "x", key="daily").status_code for member in pool.members] == [429] * 3


def test_a_reply_that_is_running_elsewhere_counts(pool, front):
    _, left, right = pool.members
    with ThreadPoolExecutor() as threads, left.holding("rest"):
        first = threads.submit(chat, front, "x" * 99, "left", "runner")
        probe = {"model": "right", "input": "x"}
        wait_until(
            lambda: (
                right.http.post("/v1/embeddings", json=probe, headers=as_key("runner")).status_code == 429
            ),
            20,
        )
    assert first.result().json()["choices"][0]["finish_reason"] == "length"


def test_one_rate_holds_across_members(pool):
    with ThreadPoolExecutor(9) as threads:
        responses = list(threads.map(lambda member: chat(member, key="hasty", n=2), pool.members * 3))
    assert sorted(response.status_code for response in responses) == [200] * 4 + [429] * 5
    assert all(0 < int(r.headers["retry-after"]) <= 60 for r in responses if r.status_code == 429)


def test_usage_adds_up_on_every_member_and_a_key_sees_only_its_own(pool, front):
    for member in pool.members:
        said(chat(member, key="counted", n=2))
    for member in pool.members:
        wait_until(lambda member=member: pool.usage("counted", member)[0] == 6, 20)
        assert pool.usage("counted", member) == (6, 15, 30)
    assert front.http.get("/moorage/usage", headers=as_key("idle")).json()["usage"] == []
    rows = [line.split() for line in front.cli("usage", "--days", "2").stdout.splitlines()]
    assert [row[2:] for row in rows if row[0] == "counted"] == [["both", "6", "15", "0", "30"]]


def test_a_choice_that_arrives_after_another_has_ended_is_not_charged_for_the_prompt_again(pool, front):
    body = {"model": "both", "prompt": "in turn", "n": 6}
    usage = front.http.post("/v1/completions", json=body, headers=as_key("late")).json()["usage"]
    wait_until(lambda: pool.usage("late")[0] == 6, 20)
    assert pool.usage("late")[1:] == (usage["prompt_tokens"], usage["completion_tokens"]) == (7, 42)


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_continues_on_any_member_for_its_own_key(pool, front, stream):
    _, left, right = pool.members
    text = front.http.post("/v1/responses", json={"model": "left", "input": "one", "stream": stream}).text
    name = (json.loads(text.rpartition("data: ")[2])["response"] if stream else json.loads(text))["id"]
    body = {"model": "right", "input": "history?", "previous_response_id": name}
    assert (
        left.http.post("/v1/responses", json=body).json()["output"][0]["content"][0]["text"]
        == "one|one|history?"
    )
    assert left.http.post("/v1/responses", json=body, headers=as_key("bob")).status_code == 400
    assert right.http.delete(f"/v1/responses/{name}").status_code == 200
    assert front.http.get(f"/v1/responses/{name}").status_code == 404


def test_valkey_holds_no_more_responses_than_the_members_store(pool, front):
    def respond(key, padding):
        body = {"model": "left", "input": [{"role": "user", "content": padding}, *HELLO]}
        return front.http.post("/v1/responses", json=body, headers=as_key(key)).json()["id"]

    def status(key, name):
        return pool.members[2].http.get(f"/v1/responses/{name}", headers=as_key(key)).status_code

    quiet, busy = respond("bob", "short"), [respond("ann", "x" * 20_000) for _ in range(12)]
    assert (status("bob", quiet), status("ann", busy[0]), status("ann", busy[-1])) == (200, 404, 200)
    with Valkey(port=pool.valkey.port, host="127.0.0.1") as valkey:
        assert (
            sum(len(value) > 20_000 for key in valkey.scan_iter(_type="hash") for value in valkey.hvals(key))
            <= 3
        )


def test_valkey_holds_nothing_readable_and_everything_expires(pool, front):
    valkey = Valkey(port=pool.valkey.port, host="127.0.0.1")
    with valkey, valkey.monitor() as monitor:
        front.http.post(
            "/v1/responses", json={"model": "right", "input": "confidential"}, headers=as_key("offline")
        )
        valkey.echo("the end")
        heard = []
        while b"the end" not in (line := monitor.connection.read_response()):
            heard.append(line)
        assert any(b"HSET" in line for line in heard)
        for word in (b"confidential", b"offline", b"right", b"system prompt", SECRET.encode()):
            assert not any(word in line for line in heard)
        assert all(valkey.ttl(key) != -1 for key in valkey.scan_iter())


def test_a_call_to_valkey_can_be_cancelled_at_any_moment_so_that_a_member_can_stop(pool):
    async def cancel_at_every_turn():
        store = ValkeyStore(f"redis://127.0.0.1:{pool.valkey.port}", Secret(SECRET))
        for turns in range(12):
            await store.read("table")
            call = asyncio.create_task(store.read("table"))
            for _ in range(turns):
                await asyncio.sleep(0)
            if call.cancel():
                with pytest.raises(asyncio.CancelledError):
                    await call
        await store.leave("nobody")

    asyncio.run(cancel_at_every_turn())


@pytest.mark.parametrize("ticket", ["", "zz", "00", "00" * 40])
def test_only_a_member_may_hand_a_request_on(front, ticket):
    assert front.http.post("/moorage/pool/requests", headers={"x-moorage-ticket": ticket}).status_code == 403


def test_the_command_shows_every_member(pool, front):
    rows = [line.split() for line in front.cli("pool").stdout.splitlines()]
    assert {row[0] for row in rows[1:4]} == {member.name for member in pool.members}
    assert ["right", pool.members[2].name] in [row[:2] for row in rows]


def test_a_configured_model_that_only_another_member_has_is_described_on_every_api(pool, tmp_path):
    config = f'{CONFIG}{pool.table}[models.right]\nsource = "absent.gguf"\naliases = ["starboard"]'
    with ExitStack() as members:
        (lacking := Member(config, tmp_path, {})).start()
        members.push(lacking)
        lacking.wait()
        wait_until(lambda: "right" in lacking.http.get("/v1/models").text)
        for name in ("right", "starboard"):
            assert "completion" in lacking.http.post("/api/show", json={"model": name}).json()["capabilities"]
            assert lacking.http.get(f"/v1/models/{name}").json()["id"] == "right"
            assert said(chat(lacking, model=name)) == "hello"
        assert lacking.http.get("/v1/models/right", headers=as_key("narrow")).status_code == 403
        assert "model_missing" in lacking.problems()


def test_a_member_that_dies_is_replaced_before_the_first_token_and_reported_after(pool, front):
    _, left, right = pool.members
    with restarted_afterwards(pool), ThreadPoolExecutor() as threads:
        with left.holding("start"), right.holding("start"):
            waiting = threads.submit(chat, front, stream=True)
            victim = wait_until(lambda: busy(pool))
            (victim.home / "hold-rest").touch()
            victim.kill()
        (victim.home / "hold-rest").unlink()
        response = waiting.result()
        survivor = right if victim is left else left
        assert response.headers["x-moorage-member"] == survivor.name and "[DONE]" in response.text
        assert victim.name in response.headers["x-moorage-warning"]

        body = {"model": "both", "messages": HELLO}
        with survivor.holding("rest"), front.http.stream("POST", "/api/chat", json=body) as begun:
            lines = begun.iter_lines()
            assert json.loads(next(lines))["message"]["content"] == "h"
            survivor.kill()
            assert f"Member {survivor.name} of the pool stopped answering" in json.loads(next(lines))["error"]
        assert chat(front).status_code == 503


@pytest.mark.slow
def test_the_choices_of_a_member_that_dies_stay_together(pool, front, tmp_path):
    third = Member(CONFIG + pool.table, tmp_path / "home", parrots(tmp_path, "both"))
    body, holders = {"model": "both", "prompt": "hello", "n": 6}, [*pool.members[1:], third]

    def running(member):
        return sum(each["running"] for each in member.http.get("/moorage/requests").json()["requests"])

    with restarted_afterwards(pool), ExitStack() as members, ThreadPoolExecutor() as threads:
        third.start()
        members.push(third)
        third.wait()
        wait_until(lambda: front.states().get(third.name) == "up")
        with ExitStack() as holds:
            for member in holders:
                holds.enter_context(member.holding("start"))
            reply = threads.submit(front.http.post, "/v1/completions", json=body, headers=as_key("moved"))
            victim = wait_until(lambda: next(filter(running, holders), None))
            victim.kill()
            holders.remove(victim)
            wait_until(lambda: any(map(running, holders)))
        assert reply.result().json()["usage"]["prompt_tokens"] == 5
        wait_until(lambda: pool.usage("moved")[0] == 6, 20)
        assert pool.usage("moved") == (6, 5, 30)


@pytest.mark.slow
def test_without_valkey_members_serve_say_so_and_settle_afterwards(pool, front):
    said(chat(front, model="left", key="offline"))
    pool.valkey.kill()
    try:
        for member in pool.members:
            response = chat(member, model="right", key="offline")
            assert said(response) == "hello"
        wait_until(lambda: "pool_degraded" in front.problems())
        assert "Valkey" in chat(front).headers["x-moorage-warning"]
        assert front.http.get("/ready").status_code == 200
        assert "Only this server's" in front.http.get("/moorage/usage").json()["warnings"][0]
    finally:
        pool.valkey.start()
        pool.settle()

    def served():
        return sum(
            line["key"] == "offline" and bool(line["model"])
            for m in pool.members
            for line in m.log("request_ended")
        )

    wait_until(
        lambda: pool.usage("offline")[0] >= served() >= 4 and "pool_degraded" not in front.problems(), 20
    )


@pytest.mark.slow
def test_a_draining_member_finishes_its_reply_and_takes_no_more(pool, front):
    with restarted_afterwards(pool), ThreadPoolExecutor() as threads:
        with pool.members[1].holding("rest"), pool.members[2].holding("rest"):
            first = threads.submit(chat, front)
            leaving = wait_until(lambda: busy(pool))
            leaving.process.terminate()
            leaving.wait_for("draining")
            second = threads.submit(chat, front)
            wait_until(lambda: front.states()[leaving.name] == "draining")
        assert first.result().headers["x-moorage-member"] == leaving.name
        assert second.result().headers["x-moorage-member"] != leaving.name
        leaving.process.wait()
        wait_until(lambda: front.states()[leaving.name] == "down")


@pytest.mark.slow
def test_a_client_that_leaves_cancels_the_work_on_the_other_member(pool, front):
    with pool.members[1].holding("rest"):
        with front.http.stream("POST", "/api/chat", json={"model": "left", "messages": HELLO}):
            assert busy(pool)
        wait_until(lambda: not busy(pool), 10)


@pytest.mark.slow
def test_a_frozen_member_or_valkey_only_delays_a_request(pool, front):
    frozen = next(m for m in pool.members if m.name == chat(front).headers["x-moorage-member"])
    for process in (frozen.process, pool.valkey.process):
        process.send_signal(signal.SIGSTOP)
        try:
            assert said(chat(front)) == "hello"
        finally:
            process.send_signal(signal.SIGCONT)
        pool.settle()


@pytest.mark.slow
def test_a_member_with_another_secret_is_left_out_and_one_without_keys_is_refused(pool, front, tmp_path):
    stranger = Member(pool.table.replace(SECRET, "short"), tmp_path / "stranger", parrots(tmp_path, "odd"))
    unlocked = Member(pool.table, tmp_path / "unlocked", {})
    for member in (stranger, unlocked):
        member.start()
        pool.push(member)
        member.wait()
    wait_until(lambda: "pool_member_unreadable" in front.problems())
    assert front.states()[stranger.name] == "unreadable"
    assert chat(front, model="odd").status_code == chat(stranger).status_code == 404
    assert "pool_secret_weak" in stranger.problems()
    assert "Give every member the same keys" in chat(unlocked).json()["error"]["message"]
    for member in (stranger, unlocked):
        member.stop()


@pytest.mark.slow
def test_a_member_under_tls_is_reached_and_mistakes_in_the_set_up_are_named(pool, front, tmp_path):
    trustme.CA().issue_cert("elsewhere.test").private_key_and_cert_chain_pem.write_to_path(
        pem := tmp_path / "pem"
    )
    tls = f'[server]\ntls_certificate = "{pem}"\ntls_key = "{pem}"\n{pool.table}'
    secure = Member(tls, tmp_path / "secure", parrots(tmp_path, "secure left") | {"PARROT_BYTES": "1"})
    twin = Member(f'{pool.table}advertise = "{front.name}"', tmp_path / "twin", {})
    with ExitStack() as members:
        for member in (secure, twin):
            member.start()
            members.push(member)
            member.wait()
        assert said(chat(front, model="secure")) == "hello"
        wait_until(lambda: "pool_models_differ" in pool.members[1].problems(), 20)
        wait_until(lambda: "pool_address_shared" in front.problems() + twin.problems(), 20)


@pytest.mark.slow
def test_a_wrong_advertise_is_reported_on_both_sides_before_any_request(pool, front, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    hidden = Member(f'{pool.table}advertise = "{address}"', tmp_path / "home", parrots(tmp_path, "hidden"))
    with ExitStack() as members:
        hidden.start()
        members.push(hidden)
        hidden.wait()
        wait_until(
            lambda: f"This member does not answer at http://{address}" in hidden.http.get("/health").text
        )
        wait_until(lambda: front.states().get(address) == "unreachable")
        assert "`advertise`" in chat(front, model="hidden").json()["error"]["message"]
    wait_until(lambda: "pool_member_unreachable" not in front.problems())


@pytest.mark.slow
def test_a_name_keeps_its_meaning_where_two_members_differ_and_aliases_work_anywhere(pool, front, tmp_path):
    config = f'{pool.table}[models.left]\naliases = ["port"]\n[server]\npull_models = false'
    odd = Member(config, tmp_path / "home", parrots(tmp_path, "left") | {"PARROT_FAMILY": "crow"})
    with ExitStack() as members:
        odd.start()
        members.push(odd)
        odd.wait()
        for member in (odd, pool.members[1]):
            response = chat(member, model="port")
            assert said(response) == "hello" and response.headers["x-moorage-member"] == member.name
            assert "names different models" in response.headers["x-moorage-warning"]
        refusal = front.http.post("/api/embed", json={"model": "left", "input": "x"})
        assert "cannot be compared" in refusal.json()["error"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        ('valkey = "redis://127.0.0.1:1"', "needs a `secret`"),
        ('valkey = "127.0.0.1:1"\nsecret = "s"', "is not a URL"),
        ('valkey = "redis://127.0.0.1:1"\nsecret = "s"\nadvertise = "a:b"', "is not an address"),
        ('valkey = "redis://127.0.0.1:1"\nsecret = "no extra"', "needs the package valkey"),
    ],
)
def test_a_server_that_cannot_join_does_not_start(tmp_path, table, complaint):
    (tmp_path / "valkey.py").write_text("raise ModuleNotFoundError(name='valkey')")
    env = {"PYTHONPATH": str(tmp_path)} if "no extra" in table else {}
    result = run_cli(
        "serve", "--listen", "127.0.0.1:0", home=tmp_path, config=f"[plugins.pool]\n{table}", env=env
    )
    assert result.returncode == 1 and complaint in result.stderr


@pytest.mark.slow
def test_a_real_model_answers_through_a_member_that_lacks_it(pool, front, tmp_path, chat_model):
    with ExitStack() as members:
        member = Member(
            f'{pool.table}[models.real]\nsource = "{chat_model}"\naliases = ["gpt-*"]', tmp_path, {}
        )
        member.start()
        members.push(member)
        member.wait()
        options = {"max_tokens": 20, "temperature": 0, "logprobs": True, "top_logprobs": 2}
        direct, handed = (chat(each, "Tell a long story.", "gpt-4", **options) for each in (member, front))
        assert said(handed) == said(direct) and handed.json()["choices"][0]["logprobs"]["content"]
        assert handed.json()["usage"]["prompt_tokens"] == direct.json()["usage"]["prompt_tokens"]
        offers = (model for m in member.http.get("/moorage/pool").json()["members"] for model in m["models"])
        assert next(model for model in offers if model["name"] == "real")["tokens_per_second"] > 0
        assert front.http.post("/tokenize", json={"model": "real", "content": "hi"}).json()["tokens"]
        assert f"ran on CPU at {member.name}" in front.cli("run", "real", "Say only yes.").stderr


@pytest.mark.slow
def test_the_dashboard_shows_every_member(pool, front, browser):  # noqa: F811
    with opened(browser, front.url) as page:
        unlock(page, "narrow-key")
        turn_to(page, "Pool")
        card = page.locator("li.card", has_text=pool.members[1].name)
        expect(card).to_contain_text("left")
        expect(card).not_to_contain_text("both")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
@pytest.mark.parametrize("name", ["moorage-valkey.service", "moorage-haproxy.service"])
def test_systemd_has_no_complaint_about_the_units(tmp_path, name):
    (path := tmp_path / name).write_text(
        re.sub(r"(?<=ExecStart=)\S+", sys.executable, (EXAMPLE / name).read_text())
    )
    verified = subprocess.run(
        ["systemd-analyze", "verify", path], capture_output=True, text=True, check=False
    )
    assert verified.returncode == 0 and name not in verified.stderr


@pytest.mark.slow
def test_the_example_starts_a_pool_on_loopback_and_stops_it(tmp_path):
    program("haproxy")
    port = wait_until(lambda: (port := free_port()) and not any(map(accepts, range(port, port + 5))) and port)
    env = os.environ | parrots(tmp_path, "both") | {"PATH": PATH}
    with subprocess.Popen([EXAMPLE / "start", tmp_path, str(port)], env=env) as script:
        try:
            wait_until(lambda: all(map(accepts, range(port, port + 5))))
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http:
                wait_until(lambda: http.get("/moorage/pool").text.count('"up"') == 3, 30)
                wait_until(lambda: "hello" in http.post("/completion", json={"prompt": "hello"}).text, 30)
            children = psutil.Process(script.pid).children()
            listening = {
                c.laddr.ip for child in children for c in child.net_connections() if c.status == "LISTEN"
            }
            assert listening == {"127.0.0.1"}
        finally:
            script.terminate()
    assert not any(map(accepts, range(port, port + 5)))
