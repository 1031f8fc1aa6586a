"""Conversations that outlive their model, and contexts that grow, through a real server."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from moorage.core.serving.parking import ParkedPrefixes
from moorage.plugins.llama.generation.prefix_files import PrefixFiles
from moorage.sdk import adapted_scope
from moorage.sdk.testing import LiveServer
from tests.batcher.paper import Driver, PaperDriver, words
from tests.batcher.tiny import write_tiny
from tests.engine import tiny
from tests.engine.loading import load

KEYS = """api_keys = [
    { name = "a", key = "key-of-a-0123456789", admin = true },
    { name = "b", key = "key-of-b-0123456789" },
]"""
TEXT = "a private conversation " * 10


@pytest.fixture
def serve(tmp_path):
    source = write_tiny(tmp_path / "tiny.gguf", "full")

    def start(settings=""):
        settings += "\nspeculation = false"  # Its history would be one more file.
        model = f"[models.tiny]\nsource = '{source}'\nplacement = 'cpu'\nthreads = 1\n{settings}"
        return LiveServer(f"[server]\ndefault_context = 512\n{KEYS}\n{model}", tmp_path / "home")

    return start


def post(server, key="a", **body):
    headers = {"Authorization": f"Bearer key-of-{key}-0123456789"}
    body = {
        "model": "tiny",
        "prompt": TEXT,
        "max_tokens": 4,
        "temperature": 0,
        "logit_bias": {"2": -100},
    } | body
    if body["prompt"] is None:
        return server.http.post("/moorage/unload", json={"model": "tiny"}, headers=headers).raise_for_status()
    return server.http.post("/v1/completions", json=body, headers=headers).raise_for_status()


def cached(server, key="a", **body):
    return post(server, key, **body).json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def files_in(tmp_path):
    return list((tmp_path / "home").glob("cache/prefixes/*/*"))


def test_a_conversation_waits_in_ram_for_its_own_key_and_never_reaches_the_disk(serve, tmp_path):
    with serve() as server:
        first = post(server).json()
        post(server, prompt=None)
        assert cached(server, "b") == 0
        again = post(server).json()
        assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == again["usage"]["prompt_tokens"] - 1
        assert again["choices"] == first["choices"]
    assert files_in(tmp_path) == []


def test_on_disk_it_survives_a_restart_unless_it_is_damaged_or_no_longer_wanted(serve, tmp_path):
    disk = "prefix_cache_disk = '1GiB'"
    with serve(disk) as server:
        post(server)
    (file,) = files_in(tmp_path)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file, file.parent)] == [0o600, 0o700]
    with serve(disk) as server:
        assert cached(server) > 200
        post(server, prompt=None)
        (file,) = files_in(tmp_path)
        file.write_bytes(file.read_bytes()[:-8] + b"damaged!")
        assert cached(server) == 0
        assert server.wait_for("prefix_dropped")["path"] == str(file)
    with serve() as server:
        assert (cached(server), files_in(tmp_path)) == (0, [])


def test_the_disk_keeps_the_latest_within_its_bound(serve, tmp_path):
    with serve("prefix_cache_disk = '1GiB'") as server:
        post(server)
    bound = files_in(tmp_path)[0].stat().st_size * 5 // 2
    with serve(f"prefix_cache_disk = '{bound}B'") as server:
        for letter in "bcd":
            post(server, prompt=letter + TEXT[1:])
        post(server, prompt=None)
        assert len(files_in(tmp_path)) == 2
        assert cached(server, prompt="d" + TEXT[1:]) > 200


@contextmanager
def lasting(path, memory, *, speculation=False, **options):
    """A load that takes up what the last one left in the file `memory`, and leaves its own there."""
    with closing(load(path, speculation=speculation, kernel_trials=False, **options)) as loaded:
        folder = str(path.with_name("prefixes"))
        loaded.restore_prefixes(str(memory) if memory.exists() else None, folder)
        yield Driver(loaded.generator, loaded.tokenizer)
        memory.with_suffix(".new").touch()
        loaded.save_prefixes(str(memory.with_suffix(".new")), folder)
        memory.with_suffix(".new").replace(memory)


def test_a_prefix_belongs_to_the_adapter_that_was_loaded_and_not_to_the_one_that_replaced_it(tmp_path):
    model, adapter = tiny.write_model(tmp_path / "model.gguf"), tiny.write_adapter(tmp_path / "adapter.gguf")
    counts = []
    for retrained in (False, True, False):
        with lasting(model, tmp_path / "memory", adapters=[adapter]) as driver:
            adapters = driver.batcher.decoder._session.adapters
            call = driver.run(words(5, 100), 1, adapters=adapters, scope=adapted_scope("", adapters))
            counts.append(call.cached)
            if retrained:
                tiny.write_adapter(tmp_path / "new.gguf").replace(adapter)
    assert counts == [0, 99, 0]


@pytest.mark.parametrize("disk", [0, 2**30])
def test_the_text_to_draft_from_outlives_an_unload_for_its_own_scope(tmp_path, disk):
    model, corpora = write_tiny(tmp_path / "tiny.gguf", "full"), []
    for _ in range(2):
        with lasting(
            model, tmp_path / "memory", speculation=True, extra={"prefix_cache_disk": disk}
        ) as driver:
            if not corpora:
                reply = driver.run(words(5, 40), 30, scope="ann", options={"seed": 1, "temperature": 5})
            corpora += [driver.batcher.history.of(scope).corpus for scope in ("ann", "bob")]
    before, _, after, stranger = ([token for token in corpus.tokens if token >= 0] for corpus in corpora)
    assert (before, stranger) == (after, []) and after[40:50] == list(reply.finished.tokens[:10])
    assert list(corpora[0].alternatives.values()) == list(corpora[2].alternatives.values()) != []


def test_the_text_of_a_forgotten_scope_leaves_the_disk(tmp_path, monkeypatch):
    monkeypatch.setattr("moorage.sdk.batcher._history._MOST_SCOPES", 1)
    files = PrefixFiles("identity", tmp_path / "prefixes", 2**30)
    for scope in ("ann", "bob"):
        driver = PaperDriver(prefix_cache_ram=0)
        files.load_into(driver.batcher, None)
        driver.run(words(1, 20), scope=scope)
        files.save_from(driver.batcher, None)
    assert [entry.scope for entry in files.load(None)] == ["bob"]


def saved_prefixes(tmp_path, kind, *prompts):
    with closing(load(write_tiny(tmp_path / "tiny.gguf", kind), speculation=False)) as loaded:
        for prompt in prompts:
            Driver(loaded.generator, loaded.tokenizer).run(prompt, 1)
        return [entry for entry in loaded.generator.swap_out() if entry.whole]


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="Prefixes wait in RAM on Linux only.")
def test_a_prefix_that_waited_in_ram_frees_it_when_it_is_forgotten(tmp_path):
    files, parked = PrefixFiles("identity", tmp_path / "prefixes", 0), ParkedPrefixes()
    with parked.filling("tiny", 2**30) as memory:
        files.save(saved_prefixes(tmp_path, "full", words(5, 200), words(6, 200)), memory)
    with parked.taking("tiny") as memory:
        entries, before = files.load(memory), os.stat(memory).st_blocks  # noqa: PTH116
        del entries[0]
        assert os.stat(memory).st_blocks < 0.6 * before  # noqa: PTH116
        assert entries[0].state.read() is not None


@pytest.mark.parametrize(("kind", "kept"), [("full", 1), ("hybrid", 2)])
def test_on_disk_a_prefix_is_replaced_only_by_one_that_can_stand_for_it(tmp_path, kind, kept):
    files = PrefixFiles("identity", tmp_path / "prefixes", 2**30)
    (tmp_path / "prefixes" / "a stray folder").mkdir(parents=True)
    for seed in (6, 7):
        files.save(saved_prefixes(tmp_path, kind, [*words(5, 100), *words(seed, 20)]), None)
    assert len(files.load(None)) == kept


def test_parked_prefixes_are_bounded_and_give_way_oldest_first():
    parked = ParkedPrefixes()
    for model in "abc":
        with parked.filling(model, room=250) as path, open(path, "wb") as file:  # noqa: PTH123
            file.write(b"x" * 100)
    assert parked.size == 250
    parked.trim(100)
    with parked.taking("b") as gone, parked.taking("c") as kept:
        assert (gone, bool(kept)) == (None, True)
    assert parked.size == 0


def test_replies_outgrow_an_unpinned_context_together_with_no_warning(serve):
    with serve() as server, ThreadPoolExecutor(3) as threads:
        replies = list(threads.map(lambda start: post(server, prompt=start * 40, max_tokens=700), "abc"))
        assert [reply.json()["usage"]["completion_tokens"] for reply in replies] == [700] * 3
        assert [reply.headers.get("X-Moorage-Warning") for reply in replies] == [None] * 3
        assert post(server, max_tokens=9999).json()["usage"]["total_tokens"] == 4096
