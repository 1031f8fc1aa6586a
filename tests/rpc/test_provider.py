"""What the provider makes of each kind of answer, from stand-in workers on loopback."""

import socket
import threading
from contextlib import ExitStack, suppress

import msgspec
import pytest

from moorage.plugins.llama.backends.rpc.provider import discover
from moorage.plugins.llama.backends.rpc.settings import RpcSettings
from moorage.plugins.llama.backends.rpc.status import STATUS_VERSION, WorkerStatus
from moorage.plugins.llama.bindings.workers import ENDPOINTS_VARIABLE
from moorage.sdk import GIB, Device, Problem
from moorage.sdk.backends import engine_version

CARD = Device(id="cuda:0", name="card", kind="discrete", total_bytes=8 * GIB, free_bytes=GIB, usable=True)


def status(**changes):
    fields = {
        "version": STATUS_VERSION,
        "engine_version": engine_version(),
        "instance": "first",
        "connections": 0,
        "max_connections": 4,
        "devices": (CARD,),
    }
    return b"HTTP/1.0 200 OK\r\n\r\n" + msgspec.json.encode(WorkerStatus(**fields | changes))


@pytest.fixture
def peer():
    """Makes a port that gives one answer; that says nothing, for None; or that refuses, for "dead"."""

    def answer_once(listener, answer):
        with suppress(OSError), listener.accept()[0] as connection:
            connection.recv(4096)
            connection.sendall(answer)

    def start(answer):
        listener = stack.enter_context(socket.socket())
        listener.bind(("127.0.0.1", 0))
        if answer != "dead":
            listener.listen()
        if isinstance(answer, bytes):
            threading.Thread(target=answer_once, args=(listener, answer), daemon=True).start()
        return f"127.0.0.1:{listener.getsockname()[1]}"

    with ExitStack() as stack:
        yield start


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        ("dead", "worker_unreachable"),
        (b"", "worker_unreachable"),
        (None, "worker_silent"),
        (b"SSH-2.0-OpenSSH\r\n", "worker_incompatible"),
        (b"HTTP/1.0 200 OK\r\n\r\nOllama is running", "worker_incompatible"),
        (status(engine_version="0.3.1"), "worker_incompatible"),
        (status(version=STATUS_VERSION + 1), "worker_incompatible"),
        (status(connections=4), "worker_busy"),
    ],
    ids=["dead", "hangs up", "silent", "not HTTP", "not a worker", "other engine", "other protocol", "busy"],
)
def test_a_bad_worker_is_reported_and_costs_a_good_one_nothing(peer, answer, code):
    workers = peer(answer), peer(status(instance="second"))
    bad, good = discover(RpcSettings(workers=workers, timeout=2 if answer is None else 60)).devices
    assert [problem.code for problem in bad.problems] == [code]
    assert workers[0] in bad.problems[0].message
    assert (good.id, good.kind, good.free_bytes, good.problems) == ("rpc:1", "remote", GIB, ())
    assert good.visibility == {ENDPOINTS_VARIABLE: workers[1]}


def test_a_workers_number_is_its_place_in_the_config(peer):
    first, second = peer(status(devices=(CARD, CARD))), peer(status(instance="second"))
    devices = discover(RpcSettings(workers=(first, second))).devices
    assert {d.id: d.uuid for d in devices} == {
        "rpc:0": f"{first}/0",
        "rpc:1": f"{second}/0",
        "rpc:2": f"{first}/1",
    }


def test_one_worker_at_two_addresses_counts_once(peer):
    found = discover(RpcSettings(workers=(peer(status()), peer(status()))))
    assert [device.id for device in found.devices] == ["rpc:0"]
    assert [problem.code for problem in found.problems] == ["worker_repeated"]


def test_a_card_that_the_worker_has_lost_says_why(peer):
    cause = Problem(code="driver_unusable", message="The driver is gone.", remedy="Reboot.")
    worker = peer(status(devices=(msgspec.structs.replace(CARD, usable=False, problems=(cause,)),)))
    [device] = discover(RpcSettings(workers=(worker,))).devices
    assert [problem.message for problem in device.problems] == [
        f"On the worker at {worker}: The driver is gone."
    ]


@pytest.mark.parametrize("address", ["[::1]:50052", "host:99999", "50052", "", "a,b:1", "http://host:1"])
def test_a_bad_address_is_a_config_error(address):
    with pytest.raises(msgspec.ValidationError, match="is not a worker's address"):
        msgspec.convert({"workers": [address]}, RpcSettings)
