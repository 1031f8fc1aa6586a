"""Pulls from a registry on loopback, sound and faulty. The hub shares the downloader that these exercise."""

import asyncio
import contextlib
import json
import threading
import time

import pytest

from moorage.sdk import BadRequestError, ForbiddenError, MoorageError, NotFoundError
from moorage.sdk.download import SourceError
from moorage.sdk.gguf import DamagedError
from moorage.sdk.store import DiskError
from tests.library.machine import CLIENT, LOCAL, Machine
from tests.library.samples import content, snapshot, write_gguf
from tests.library.sources import Reply, Server, ranged, sha256

HEADER_LOOK = 256 * 1024


def is_weights(reply):
    return len(reply.body) > HEADER_LOOK


async def test_a_pull_brings_every_layer(machine, registry, weights):
    reference = registry.publish(
        "m:7b",
        ("model", weights),
        ("template", b"{{ .Prompt }}"),
        ("system", "Sé breve.".encode()),
        ("params", b'{"temperature": 0.2, "stop": ["END"], "num_ctx": 4096.0}'),
        ("messages", b'[{"role": "user", "content": "hi"}]'),
        ("license", b"MIT"),
    )
    steps = await machine.pull(reference)
    model = await machine.find(reference.upper())
    assert content(model) == weights
    assert (model.template, model.system, model.license) == ("{{ .Prompt }}", "Sé breve.", "MIT")
    assert (model.options.temperature, model.options.stop, model.options.num_ctx) == (0.2, ("END",), 4096)
    assert [(message.role, message.text) for message in model.messages] == [("user", "hi")]
    assert model.digest == sha256(json.dumps(registry.manifests["m:7b"]).encode())
    last = [step for step in steps if step.digest == f"sha256:{sha256(weights)}"][-1]
    assert last.completed == last.total == len(weights)


async def test_pieces_are_fetched_at_the_same_time(machine, registry, cdn, weights):
    together = threading.Barrier(3, timeout=60)

    def meet(seen, reply):
        if is_weights(reply):
            together.wait()
        return reply

    cdn.fault = meet
    await machine.pull(registry.publish("m:latest", ("model", weights)))
    assert not together.broken


async def test_a_second_pull_fetches_no_blob(machine, registry, cdn, small):
    await machine.pull(registry.publish("m:latest", ("model", small)))
    before = len(cdn.requests)
    await machine.pull(registry.publish("m:other", ("model", small)))
    assert len(cdn.requests) == before


async def test_two_pulls_share_one_download(machine, registry, cdn, weights):
    first, second = (registry.publish(f"m:{tag}", ("model", weights)) for tag in "ab")
    await asyncio.gather(machine.pull(first), Machine(machine.home).pull(second))
    assert len(await machine.listed()) == 2
    assert cdn.sent < len(weights) + 3 * HEADER_LOOK


async def test_dropped_connections_cost_no_bytes_twice(machine, registry, cdn, weights):
    machine.configure("[plugins.library]\nretries = 1")  # a try that gains ground is not counted

    def drop(seen, reply):
        reply.stop_at = 700_000
        return reply

    cdn.fault = drop
    await machine.pull(reference := registry.publish("m:latest", ("model", weights)))
    assert content(await machine.find(reference)) == weights
    assert cdn.sent < len(weights) + 2 * HEADER_LOOK


async def test_a_stalled_connection_is_dropped_and_resumed(machine, registry, cdn, weights):
    machine.configure('[plugins.library]\nstall_timeout = "0.5s"\nretries = 50')
    stalls = [over := threading.Event()]

    def stall(seen, reply):
        if is_weights(reply) and stalls:
            reply.stop_at, reply.hold = 1000, stalls.pop()
        return reply

    cdn.fault = stall
    await asyncio.wait_for(machine.pull(reference := registry.publish("m:latest", ("model", weights))), 100)
    over.set()
    assert content(await machine.find(reference)) == weights


async def interrupt(machine, reference, cdn):
    """Stop a pull when 60% of each piece has arrived."""
    over = threading.Event()

    def hold(seen, reply):
        if is_weights(reply):
            reply.stop_at, reply.hold = len(reply.body) * 6 // 10, over
        return reply

    cdn.fault = hold
    async with contextlib.aclosing(machine.host.fetch(reference, LOCAL)) as steps:
        async for step in steps:
            if step.completed >= 4 * 2**20:
                break
    over.set()
    cdn.fault = lambda seen, reply: reply
    cdn.requests.clear()


async def test_an_interrupted_pull_is_resumed_after_a_restart(machine, registry, cdn, weights):
    await interrupt(machine, reference := registry.publish("m:latest", ("model", weights)), cdn)
    assert await machine.listed() == {}
    await Machine(machine.home).pull(reference)
    assert content(await machine.find(reference)) == weights
    assert cdn.sent < len(weights) - 4 * 2**20 + 2 * HEADER_LOOK


async def test_an_ignored_range_starts_the_file_cleanly_again(machine, registry, cdn, weights):
    await interrupt(machine, reference := registry.publish("m:latest", ("model", weights)), cdn)
    cdn.honours_ranges = False
    await machine.pull(reference)
    assert content(await machine.find(reference)) == weights


async def test_a_damaged_note_starts_the_file_cleanly_again(machine, registry, cdn, weights):
    await interrupt(machine, reference := registry.publish("m:latest", ("model", weights)), cdn)
    (note,) = machine.store.glob("partial/*.json")
    note.with_suffix("").write_bytes(b"shorter than the note says")
    await machine.pull(reference)
    assert content(await machine.find(reference)) == weights


async def test_retry_after_is_obeyed(machine, registry, small):
    asked = []

    def busy(seen, reply):
        asked.append(time.monotonic())
        return Reply(429, headers={"Retry-After": 1}) if len(asked) == 1 else reply

    registry.fault = busy
    await machine.pull(registry.publish("m:latest", ("model", small)))
    assert asked[1] - asked[0] >= 1


def flip(seen, reply):
    return Reply(reply.status, reply.body[:-1] + bytes([reply.body[-1] ^ 1]), reply.headers)


FAULTS = {
    "wrong hash": (flip, "arrived damaged"),
    "always busy": (lambda seen, reply: Reply(429), "429 Too Many Requests"),
    "busy for a day": (lambda seen, reply: Reply(429, headers={"Retry-After": 86400}), "wait of 86400 s"),
    "always dropped": (
        lambda seen, reply: Reply(reply.status, reply.body, reply.headers, 0),
        "Cannot download",
    ),
    "too long": (lambda seen, reply: Reply(reply.status, reply.body + b"more", reply.headers), "not the"),
    "another file": (lambda seen, reply: ranged(seen, bytes(20 * 2**20)), "not the"),
    "gone": (lambda seen, reply: Reply(404), "404 Not Found"),
    "endless redirect": (lambda seen, reply: Reply(302, headers={"Location": seen.path}), "without end"),
}


@pytest.mark.parametrize(("fault", "complaint"), FAULTS.values(), ids=FAULTS)
async def test_a_failed_pull_loses_nothing_and_the_next_finishes(
    machine, registry, cdn, weights, small, fault, complaint
):
    await machine.pull(reference := registry.publish("m:latest", ("model", small)))
    registry.publish("m:latest", ("model", weights))
    cdn.fault = lambda seen, reply: fault(seen, reply) if is_weights(reply) else reply
    with pytest.raises(SourceError, match=complaint) as failure:
        await machine.pull(reference)
    assert "secret" not in str(failure.value)
    assert [content(model) for model in (await machine.listed()).values()] == [small]

    cdn.fault = lambda seen, reply: reply
    await machine.pull(reference)
    assert content(await machine.find(reference)) == weights
    assert f"sha256-{sha256(small)}" not in machine.blobs()


async def test_a_pull_mends_weights_that_were_damaged_on_disk(machine, registry, small):
    await machine.pull(reference := registry.publish("m:latest", ("model", small)))
    (machine.store / "blobs" / f"sha256-{sha256(small)}").write_bytes(bytes(len(small)))
    assert (await machine.find(reference)).problems[0].code == "model_damaged"
    await machine.pull(reference)
    assert content(await machine.find(reference)) == small


async def test_a_manifest_that_calls_a_text_weights_costs_no_model_that_text(machine, registry, small):
    await machine.pull(
        reference := registry.publish("m:latest", ("model", small), ("system", b"Be very brief."))
    )
    with pytest.raises(DamagedError, match="not a GGUF"):
        await machine.pull(registry.publish("odd:latest", ("model", b"Be very brief.")))
    assert (await machine.find(reference)).system == "Be very brief."


async def test_free_disk_is_checked_before_the_weights_are_fetched(machine, registry, cdn, small):
    reference = registry.publish("m:latest", ("model", small), ("projector", b"huge"))
    registry.manifests["m:latest"]["layers"][1]["size"] = 2**55
    with pytest.raises(DiskError, match="is free"):
        await machine.pull(reference)
    assert machine.blobs() == set()


async def test_the_rate_limit_holds_over_all_connections_and_is_no_stall(machine, registry, cdn, weights):
    machine.configure('[plugins.library]\nrate_limit = "4MiB"\nstall_timeout = "2s"')
    started = time.monotonic()
    await machine.pull(registry.publish("m:latest", ("model", weights)))
    assert time.monotonic() - started > 2.1
    assert cdn.sent < len(weights) + 2 * HEADER_LOOK


async def test_a_token_is_fetched_and_never_follows_a_redirect(machine, registry, cdn, small):
    registry.token = "anonymous"
    await machine.pull(registry.publish("m:latest", ("model", small)))
    assert any("scope=repository" in seen.path for seen in registry.requests)
    assert cdn.requests
    assert not any("authorization" in seen.headers for seen in cdn.requests)


async def test_a_token_is_not_asked_of_another_host(machine, registry, cdn, small):
    challenge = {"WWW-Authenticate": f'Bearer realm="{cdn.url}/token"'}
    registry.fault = lambda seen, reply: Reply(401, headers=challenge)
    with pytest.raises(ForbiddenError, match="private"):
        await machine.pull(registry.publish("m:latest", ("model", small)))
    assert cdn.requests == []


async def test_a_proxy_is_honoured(machine, registry, small, monkeypatch):
    with contextlib.closing(Server()) as proxy:
        proxy.answer = lambda seen: Reply(404)
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        with pytest.raises(NotFoundError):
            await machine.pull(registry.publish("m:latest", ("model", small)))
    assert [seen.path for seen in proxy.requests] == [f"{registry.url}/v2/library/m/manifests/latest"]
    assert registry.requests == []


@pytest.mark.parametrize(
    "change",
    [
        {"digest": "sha256:../../x"},
        {"digest": f"sha256:{'a' * 64}\n"},
        {"size": -1},
        {"path": "models/x.gguf"},
    ],
    ids=str,
)
async def test_a_bad_manifest_is_rejected_before_any_request_or_write(machine, registry, small, change):
    reference = registry.publish("m:latest", ("model", small), ("system", b"s"))
    registry.manifests["m:latest"]["layers"][1] |= change
    with pytest.raises(DamagedError, match="manifest"):
        await machine.pull(reference)
    assert len(registry.requests) == 1
    assert not machine.store.exists()


async def test_a_model_that_cannot_be_read_does_not_replace_one_that_can(machine, registry, small):
    await machine.pull(reference := registry.publish("m:latest", ("model", small)))
    registry.publish("m:latest", ("model", small), ("params", b"{"))
    with pytest.raises(DamagedError):
        await machine.pull(reference)
    assert (await machine.find(reference)).problems == ()


@pytest.mark.parametrize(
    "body",
    [
        b'{"errors": [{"code": "UNSUPPORTED", "message": "It needs\\na newer client"}]}',
        b"It needs a newer client\x1b\n",
    ],
)
async def test_a_registrys_reason_is_shown(machine, registry, body):
    registry.fault = lambda *_: Reply(412, body)
    with pytest.raises(SourceError, match=r'412 Precondition Failed: "It needs a newer client"\. Upgrade'):
        await machine.pull(f"{registry.host}/library/m")


@pytest.mark.parametrize("place", ["blob", "manifest", "inline"])
async def test_of_a_manifest_list_llama_cpps_is_chosen(machine, registry, cdn, small, place):
    def entry(runner, file_format, weights):
        registry.publish("m:one", ("model", weights))
        manifest = registry.manifests["m:one"]
        data = json.dumps(manifest).encode()
        digest = f"sha256:{cdn.add(data) if place == 'blob' else sha256(data)}"
        registry.manifests[f"m:{digest}"] = manifest
        return (manifest if place == "inline" else {"digest": digest}) | {
            "runner": runner,
            "format": file_format,
        }

    entries = [
        entry("mlx", "safetensors", b"a"),
        entry("ggml", "gguf", b"b"),
        entry("llamacpp", "gguf", small),
    ]
    registry.manifests["m:latest"] = {"schemaVersion": 2, "manifests": entries}
    await machine.pull(reference := f"{registry.host}/library/m")
    assert content(await machine.find(reference)) == small
    del entries[1:]
    with pytest.raises(BadRequestError, match="only for other engines"):
        await machine.pull(reference)


async def test_a_cloud_model_is_refused(machine, registry):
    with pytest.raises(BadRequestError, match="cloud"):
        await machine.pull(registry.publish("m:cloud"))


async def test_what_is_not_honoured_is_said(machine, registry, small):
    layers = ("model", small), ("template", b"{{ .Prompt }}"), ("params", b'{"main_gpu": 1, "top_k": 5}')
    steps = await machine.pull(
        reference := registry.publish("m:latest", *layers, config={"renderer": "qwen"})
    )
    model = await machine.find(reference)
    assert (model.template, model.options.top_k) == (None, 5)
    assert [problem.code for problem in model.problems] == ["template_missing", "parameter_unused"]
    assert sum(step.status.startswith("warning: ") for step in steps) == 2


@pytest.mark.parametrize("is_sound", [True, False])
async def test_a_blob_in_ollamas_store_is_used_if_it_is_sound(
    machine, registry, cdn, weights, tmp_path, is_sound
):
    theirs = tmp_path / "ollama" / "blobs" / f"sha256-{sha256(weights)}"
    theirs.parent.mkdir(parents=True)
    theirs.write_bytes(weights if is_sound else bytes(len(weights)))
    before = snapshot(tmp_path / "ollama")
    await machine.pull(reference := registry.publish("m:latest", ("model", weights)))
    assert (cdn.sent < len(weights)) == is_sound
    assert snapshot(tmp_path / "ollama") == before
    theirs.unlink()
    assert content(await machine.find(reference)) == weights


async def test_a_bare_name_goes_to_the_mirror(machine, registry, small):
    machine.configure(f'[plugins.registry]\nmirror = "{registry.url}"')
    registry.publish("m:latest", ("model", small))
    await machine.pull("m", CLIENT)
    assert list(await machine.listed()) == ["m:latest"]
    with pytest.raises(NotFoundError, match='no model "typo:latest"'):
        await machine.pull("typo")


@pytest.mark.parametrize("reference", ["missing.gguf", "models/missing.gguf", "../m", "hf.co/m", "a b"])
async def test_what_is_no_registry_name_is_not_sent_to_one(machine, registry, reference):
    machine.configure(f'[plugins.registry]\nmirror = "{registry.url}"')
    with pytest.raises(MoorageError):
        await machine.pull(reference)
    assert registry.requests == []


async def test_a_client_may_pull_only_from_the_allowed_hosts(machine, registry, small):
    reference = registry.publish("m:latest", ("model", small))
    with pytest.raises(ForbiddenError, match="pull_hosts"):
        await machine.pull(reference, CLIENT)
    assert registry.requests == []
    machine.configure(f'[server]\npull_hosts = ["{registry.host}"]')
    await machine.pull(reference, CLIENT)


@pytest.mark.parametrize("honours_ranges", [True, False])
async def test_a_preview_needs_only_the_header(machine, registry, cdn, tmp_path, honours_ranges):
    vocabulary = {"tokenizer.ggml.tokens": [f"token{n}" for n in range(30_000)]}
    data = write_gguf(tmp_path / "m.gguf", keys=vocabulary, kib=4096).read_bytes()
    cdn.honours_ranges = honours_ranges
    model = await machine.preview(registry.publish("m:latest", ("model", data)), tmp_path / "preview")
    assert (model.size_bytes, model.details.parameters) == (len(data), 4096 * 256)
    assert content(model) == data[: -4096 * 1024] + bytes(4096 * 1024)
    assert cdn.sent <= 2**20 or not honours_ranges
    assert await machine.listed() == {}
