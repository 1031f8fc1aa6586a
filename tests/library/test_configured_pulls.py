"""A server that pulls what its config names, into a store with a path of its own."""

import signal
import threading

from moorage.sdk.testing import wait_until
from tests.core import talk
from tests.engine import tiny
from tests.library.samples import content
from tests.library.sources import Reply


def config(registry, models, server=""):
    library = "[plugins.library]\nollama_stores = []\nretries = 0"
    mirror = f"[plugins.registry]\nmirror = '{registry.url}'"
    return f"{talk.LEAN}{server}\n{library}\n{mirror}\n[defaults]\nthreads = 1\n[models]\n{models}"


def problems(server):
    return {(each["code"], each["model"]): each for each in server.http.get("/health").json()["problems"]}


def asked_for(registry):
    return [seen.path.split("/")[3] for seen in registry.requests if "/manifests/" in seen.path]


def test_a_server_pulls_and_then_preloads_and_a_failure_harms_no_other_model(
    serve, registry, small, tmp_path
):
    registry.publish("chat:latest", ("model", tiny.write_model(tmp_path / "m.gguf").read_bytes()))
    registry.publish("flaky:latest", ("model", small))
    released = threading.Event()

    def fault(seen, reply):
        released.wait(60)
        return Reply(503) if asked_for(registry) == ["chat", "flaky"] else reply

    registry.fault = fault
    models = "flaky = {}\ntypo = {}\nfile.source = 'gone.gguf'\nown = { source = 'chat', preload = true }\n"
    server = serve(config(registry, models, "pull_hosts = []"))
    assert server.wait_for("pull_started")["models"] == ["own"]
    early = server.http.post("/api/generate", json={"model": "own"})
    assert (early.status_code, early.headers["retry-after"]) == (503, "10") and "being pulled" in early.text
    assert server.http.get("/ready").json() == {"status": "preloading"}
    assert ("pulling", "own") in problems(server)
    released.set()

    assert server.wait_for("pull_ended", 2)["source"] == "flaky"
    wait_until(lambda: server.http.get("/ready").status_code == 200)
    assert list(talk.loaded(server)) == ["own"]
    wait_until(lambda: ("pulling", "flaky") not in problems(server))
    left = {each for each in problems(server) if each[1]}
    assert left == {("pull_failed", "typo"), ("model_missing", "typo"), ("model_missing", "file")}
    assert asked_for(registry) == ["chat", "flaky", "typo", "flaky"]

    registry.publish("typo:latest", ("model", small))
    server.process.send_signal(signal.SIGHUP)
    wait_until(lambda: {each for each in problems(server) if each[1]} == {("model_missing", "file")})
    assert asked_for(registry)[4:] == ["typo"]


async def test_a_damaged_model_is_not_replaced_and_pulls_can_be_turned_off(serve, machine, registry, small):
    registry.publish("mine:latest", ("model", small))
    (file := machine.home / "mine.gguf").write_bytes(small)
    await machine.create("mine", f"FROM {file}")
    file.unlink()

    def stored(server):
        text = config(registry, "mine = {}\nother = {}", server)
        return text.replace("retries = 0", f"store = '{machine.store}'")

    server = serve(stored("pull_models = false"))
    server.wait_for("problem")
    server.config_path.write_text(stored(""))
    server.process.send_signal(signal.SIGHUP)
    server.wait_for("pull_failed")
    events = [line["event"] for line in server.log()]
    assert asked_for(registry) == ["other"] and events.index("config_reloaded") < events.index("pull_started")


async def test_a_store_may_be_in_any_folder_and_deletes_nothing_else_there(
    machine, registry, small, tmp_path
):
    theirs = [tmp_path / "disk" / name for name in ("work/project/notes", "translations/letter.json")]
    for path in theirs:
        path.parent.mkdir(parents=True)
        path.write_text("precious")
    machine.configure("plugins.library.store = '../disk'")
    await machine.pull(reference := registry.publish("m:latest", ("model", small)))
    assert content(await machine.find(reference)) == small and not machine.store.exists()
    assert len(list(tmp_path.glob("disk/blobs/*"))) == 2
    await machine.remove(reference)
    assert not list(tmp_path.glob("disk/blobs/*")) and all(path.exists() for path in theirs)
