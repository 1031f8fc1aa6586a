"""32 clients behind HAProxy, while members and Valkey stop and die: `pytest -m slow tests/pool -n0 -s`."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
import pytest

from moorage.sdk.testing import wait_until
from tests.pool.cluster import Cluster, parrots

pytestmark = pytest.mark.slow

CLIENTS = 32
TEXT = "twenty characters..."
MODELS = ("a b", "b c", "c a")
KEY = '{ key = "team-key", name = "team", tokens_per_day = "100m", requests_per_minute = 100000 }'
CONFIG = f'[server]\napi_keys = ["admin-key", {KEY}]\n'


@dataclass
class Outcome:
    text: str = ""
    is_done: bool = False
    error: str = ""
    member: str = ""
    ended: float = 0


def ask(http, model):
    outcome, body = Outcome(), {"model": model, "messages": [{"role": "user", "content": TEXT}]}
    try:
        with http.stream("POST", "/api/chat", json=body) as response:
            outcome.member = response.headers.get("x-moorage-member", "")
            for line in response.iter_lines():
                event = json.loads(line)
                outcome.text += event.get("message", {}).get("content", "")
                outcome.is_done, outcome.error = event.get("done", False), event.get("error", "")
    except (httpx.TransportError, ValueError) as error:
        outcome.error = repr(error)
    outcome.ended = time.monotonic()
    return outcome


@pytest.fixture
def pool(tmp_path):
    envs = [parrots(tmp_path, names) | {"PARROT_SECONDS": "0.02"} for names in MODELS]
    with Cluster(tmp_path, CONFIG, envs, balanced=True) as pool:
        yield pool


@contextmanager
def traffic(pool):
    """Clients that never retry. It yields their outcomes, and a function that waits for more of them."""
    outcomes, over = [], threading.Event()

    def client(number):
        with httpx.Client(
            base_url=pool.url, headers={"x-api-key": "team-key"}, timeout=60, verify=False, trust_env=False
        ) as http:
            while not over.is_set():
                outcomes.append(ask(http, "abc"[number % 3]))

    def go_on(requests=3 * CLIENTS):
        wanted = len(outcomes) + requests
        wait_until(lambda: len(outcomes) >= wanted)

    with ThreadPoolExecutor(CLIENTS) as threads:
        clients = [threads.submit(client, number) for number in range(CLIENTS)]
        try:
            go_on()
            yield outcomes, go_on
        finally:
            over.set()
    for each in clients:
        each.result()
    print(f"{len(outcomes)} requests, of which {len(lost(outcomes))} were lost")


def lost(outcomes):
    return [outcome for outcome in outcomes if not (outcome.is_done and outcome.text == TEXT)]


def assert_usage_is_exact(pool, requests):
    for member in pool.members:
        expected = (requests, requests * len(TEXT), requests * len(TEXT))
        wait_until(lambda member=member, expected=expected: pool.usage("team", member) == expected, 20)


def test_haproxy_passes_on_the_last_refusal(pool):
    response = pool.members[0].http.post(f"{pool.url}/api/chat", json={"model": "absent"})
    assert response.status_code == 404 and "absent" in response.json()["error"]


def test_a_rolling_restart_loses_no_request(pool):
    with traffic(pool) as (outcomes, go_on):
        for member in pool.members:
            member.process.terminate()
            assert member.process.wait(60) == 0
            member.start()
            member.wait(ready=True)
            go_on()
    assert lost(outcomes) == []
    assert_usage_is_exact(pool, len(outcomes))


def test_a_killed_member_loses_only_replies_that_had_begun(pool):
    deaths = []
    with traffic(pool) as (outcomes, go_on):
        for member in pool.members:
            member.kill()
            deaths.append((member.name, time.monotonic()))
            go_on()
            member.start()
            member.wait(ready=True)
            go_on()
    # The header that names the member is sent only once there is a first token.
    assert lost(outcomes) and [each for each in lost(outcomes) if not (each.member and each.error)] == []
    # A reply ends before its charge is on the disk, so a killed member's ledger may lack the very last.
    done = [outcome for outcome in outcomes if outcome.is_done]
    recent = sum(
        any(each.member == name and abs(each.ended - at) < 0.5 for name, at in deaths) for each in done
    )
    wait_until(lambda: len(done) - recent <= pool.usage("team")[0] <= len(outcomes), 20)
    print(f"{len(done)} replies ended, and {pool.usage('team')[0]} were charged")


def test_valkey_is_killed_and_comes_back_empty(pool):
    with traffic(pool) as (outcomes, go_on):
        pool.valkey.kill()
        go_on()
        wait_until(lambda: all("pool_degraded" in member.problems() for member in pool.members))
        pool.valkey.start()
        pool.settle()
        go_on()
    assert lost(outcomes) == []
    assert_usage_is_exact(pool, len(outcomes))
