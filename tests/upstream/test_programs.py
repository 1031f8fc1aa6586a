"""A program's life: started, shown its cards, measured, evicted, and ended with all of its processes."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from moorage.sdk import GIB
from moorage.sdk.testing import run_cli, wait_until
from moorage.sdk.testing.rig import Card
from tests.core import talk
from tests.upstream.support import is_gone, sent, standin

PLAIN = talk.LEAN + talk.TOY_ONLY
ENDINGS = {
    "stop": lambda server, _: server.cli("stop", "m"),
    "crash": lambda server, _: talk.chat(server, "m", "crash"),
    "SIGTERM": lambda server, _: server.process.terminate(),
    "kill -9": lambda server, _: server.process.kill(),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_no_process_is_left(serve, ending):
    server = serve(PLAIN + standin("m", "brood-stubborn" if ending == "kill -9" else "brood"))
    detached, program = sent(server, "m")["brood"], talk.loaded(server)["m"]["pid"]
    processes = [detached, program, psutil.Process(program).ppid()]
    assert not any(map(is_gone, processes))
    ENDINGS[ending](server, program)
    assert wait_until(lambda: all(map(is_gone, processes)), 30)


def test_a_crash_is_told_and_the_next_request_starts_it_again(serve):
    server = serve(PLAIN + standin("m"))
    events = talk.chat(server, "m", "crash")
    assert (talk.text_of(events), events[-1]["type"]) == ("one", "failed")
    assert "the last words" in server.wait_for("runner_lost")["log"]
    assert sent(server, "m")

    program = talk.loaded(server)["m"]["pid"]
    os.kill(psutil.Process(program).ppid(), signal.SIGKILL)
    wait_until(lambda: is_gone(program), 30)
    assert sent(server, "m")


def test_requests_that_wait_while_it_is_killed_are_served_by_the_next(serve):
    server = serve(talk.LEAN + talk.TOY_ONLY + standin("m", keys="parallel = 1"))
    talk.chat(server, "m", "hi")
    with ThreadPoolExecutor() as threads:
        with talk.streaming(server, "m", "ponder"):
            wait_until(lambda: talk.loaded(server)["m"]["running"])
            waiting = [threads.submit(talk.chat, server, "m", "hi") for _ in range(3)]
            talk.wait_for_requests(server, 4)
            os.kill(talk.loaded(server)["m"]["pid"], signal.SIGKILL)
            server.wait_for("model_unloaded")
        assert [each.result()[-1]["type"] for each in waiting] == ["finished"] * 3
    assert not server.log("request_raised")


def test_one_that_does_not_start_says_why_and_is_ended(serve):
    absent = '[models.absent]\ncommand = "no-such-program --port {port}"\n'
    slow = standin("slow", "loading", keys="ready_timeout = 1")
    server = serve(PLAIN + absent + slow + standin("broken", "take=nonsense"))
    causes = {name: talk.chat(server, name, "hi")[-1]["cause"] for name in ("absent", "slow", "broken")}
    assert "no-such-program: No such file" in causes["absent"]
    assert "not ready after 1 s" in causes["slow"]
    assert "exited with status 1" in causes["broken"] and "KeyError" in causes["broken"]
    assert psutil.Process(server.process.pid).children(recursive=True) == []


def test_it_is_shown_only_its_simulated_cards_and_is_measured_on_them(serve, rig):
    cards = rig.plug(Card(), Card())
    tables = standin("first", f"take={3 * GIB}", keys='devices = "cuda:0"\nplacement = "gpu"')
    tables += standin("lazy", keys='devices = "cuda:1"\nenv = { AT = "{port}" }')
    tables += standin("strict", keys='devices = "cuda:1"\nplacement = "gpu"') + standin(
        "cpu", keys='placement = "cpu"'
    )
    config = talk.LEAN + "[plugins]\ndisable = ['llama']\n" + rig.config + tables
    server = serve(config, rig.environment | {"MOORAGE_API_KEY": "secret"})

    shown = {name: sent(server, name)["environment"] for name in ("first", "lazy", "cpu")}
    assert [each["CUDA_VISIBLE_DEVICES"] for each in shown.values()] == [cards[0].uuid, cards[1].uuid, ""]
    assert shown["lazy"]["AT"].isdecimal() and "MOORAGE_API_KEY" not in shown["lazy"]
    ram, card = talk.loaded(server)["first"]["placement"]["devices"]
    assert (card["id"], card["other_bytes"]) == ("cuda:0", 3 * GIB) and ram["other_bytes"] > 2**20
    assert talk.chat(server, "lazy", "hi")[0]["code"] == "cpu_fallback"
    refusal = talk.chat(server, "strict", "hi")[-1]
    assert 'under placement = "gpu"' in refusal["cause"] and "took 0 KiB on cuda:1" in refusal["remedy"]
    assert set(talk.loaded(server)) == {"first", "cpu"}


@pytest.mark.slow
def test_programs_share_a_simulated_card_only_if_their_size_is_known(serve, rig):
    rig.plug(Card(total=10 * GIB))
    tables = "".join(standin(name, f"take={4 * GIB}", keys='memory = "4GiB"') for name in "abc")
    tables += standin("unknown", f"take={GIB}") + standin("huge", keys='memory = "11GiB"')
    server = serve(talk.LEAN + "[plugins]\ndisable = ['llama']\n" + rig.config + tables, rig.environment)

    def after(name):
        talk.chat(server, name, "hi")
        return sorted(talk.loaded(server))

    assert [after(name) for name in ("a", "b", "c", "huge", "unknown")] == [
        ["a"],
        ["a", "b"],
        ["b", "c"],
        ["b", "c"],
        ["unknown"],
    ]


@pytest.mark.parametrize(
    ("keys", "fault"),
    [
        ("command = ['serve']", "`command` has no {port}"),
        ("command = 'serve \"{port}'", "No closing quotation"),
        ("command = 'a {port}'\nurl = 'http://a'", "both `command` and `url`"),
        ("url = 'box:8000'", "`url` is not like"),
        ("url = 'http://ann:hunter2@box'", "Put any key in `upstream_key`"),
        ("upstream_key = 20002", "upstream_key: this will not do"),
    ],
)
def test_a_table_that_cannot_work_is_refused_and_shows_no_secret(tmp_path, keys, fault):
    message = run_cli("config", "check", home=tmp_path, config=f"[models.a]\n{keys}").stderr
    assert fault in message and "hunter2" not in message and "20002" not in message


def test_one_that_is_never_ready_shows_and_holds_up_only_those_that_need_its_simulated_card(serve, rig):
    rig.plug(Card(), Card())
    tables = standin("stuck", "loading", keys='devices = "cuda:0"') + standin(
        "rival", keys='devices = "cuda:0"'
    )
    tables += standin("beside", keys='devices = "cuda:1"')
    server = serve(talk.LEAN + "[plugins]\ndisable = ['llama']\n" + rig.config + tables, rig.environment)
    with ExitStack() as patience:
        patience.enter_context(talk.streaming(server, "stuck", "hi"))
        server.wait_for("model_loading")
        assert sent(server, "beside")
        (loading,) = talk.status(server)["loading"]
        assert (loading["name"], loading["stage"], loading["waiting"]) == ("stuck", "starting", 1)
        with talk.streaming(server, "rival", "hi") as events:
            assert server.wait_for("load_deferred")["behind"] == "stuck"
            patience.close()
            assert list(events)[-1]["type"] == "finished"
    assert len(psutil.Process(server.process.pid).children()) == 2


@pytest.mark.slow
def test_one_that_is_only_partly_on_its_simulated_card_is_caught_where_that_can_be_known(serve, rig):
    rig.plug(Card())
    words = {
        "logged": "say=load_tensors: offloaded 20/33 layers to GPU",
        "large": f"weights={8 * GIB}",
        "whole": "say=load_tensors: offloaded 33/33 layers to GPU",
        "silent": f"weights={2 * GIB}",
    }
    tables = (
        standin(name, f"take={3 * GIB}", word, keys='placement = "gpu"') for name, word in words.items()
    )
    server = serve(
        talk.LEAN + "[plugins]\ndisable = ['llama']\n" + rig.config + "".join(tables), rig.environment
    )
    first = {name: talk.chat(server, name, "hi")[0] for name in words}
    assert "20 of its 33 layers" in first["logged"]["remedy"]
    assert "Its weights alone are 8.0 GiB" in first["large"]["remedy"]
    assert first["whole"]["type"] == "started" and first["silent"]["code"] == "placement_unknown"
