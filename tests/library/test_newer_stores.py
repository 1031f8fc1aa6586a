"""Stores in Ollama's second layout, in which a name is a link to a manifest or to a list of them."""

import json
import os

import pytest

from moorage.sdk.store import Store, blob_name, digest_of
from tests.library.samples import content, snapshot, write_gguf
from tests.library.sources import LAYER


class NewerStore:
    def __init__(self, root):
        self.root = root
        (root / "blobs").mkdir(parents=True, exist_ok=True)

    def blob(self, data, **fields):
        (self.root / "blobs" / blob_name(digest_of(data))).write_bytes(data)
        return {"digest": digest_of(data), "size": len(data), **fields}

    def manifest(self, weights):
        config, model = self.blob(b"{}", mediaType="config"), self.blob(weights, mediaType=f"{LAYER}model")
        return json.dumps({"schemaVersion": 2, "config": config, "layers": [model]}).encode()

    def listing(self, **children):
        formats = {"mlx": "safetensors"}
        entries = [
            self.blob(data, runner=key, format=formats.get(key, "gguf")) for key, data in children.items()
        ]
        return json.dumps({"schemaVersion": 2, "manifests": entries}).encode()

    def link(self, name, data):
        path = self.root / "manifests-v2" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.symlink_to(f"../../../../blobs/{blob_name(self.blob(data)['digest'])}")

    def write_older(self, name, data):
        path = self.root / "manifests/registry.ollama.ai/library" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)

    def lose(self, data):
        (self.root / "blobs" / blob_name(digest_of(data))).unlink()


@pytest.fixture
def store(tmp_path):
    return NewerStore(tmp_path / "ollama")


@pytest.fixture
def other(tmp_path):
    return write_gguf(tmp_path / "other.gguf", seed=7).read_bytes()


async def test_the_newer_layout_is_read_first_and_its_shadows_are_hidden(machine, store, small, other):
    best, older = store.manifest(small), store.manifest(other)
    store.link("ollama.com/library/both/latest", store.listing(mlx=b"{}", ggml=older, llamacpp=best))
    store.link("ollama.com/team/plain/7b", best)
    store.link("box%3A5000/team/far/latest", best)
    for name in ("both/latest", "old/latest", "llamacpp/latest", f"llamacpp/{digest_of(best)[7:]}"):
        store.write_older(name, older)
    before = snapshot(store.root)
    assert {name: content(model) for name, model in (await machine.listed()).items()} == {
        **dict.fromkeys(("both:latest", "team/plain:7b", "box:5000/team/far:latest"), small),
        **dict.fromkeys(("old:latest", "llamacpp:latest"), other),
    }
    await machine.copy("BOTH", "mine")
    assert content(await machine.find("mine")) == small
    assert snapshot(store.root).keys() == before.keys()


@pytest.mark.parametrize("lost", ["manifest", "weights"])
async def test_the_best_child_that_is_here_is_taken(machine, store, small, other, lost):
    best = store.manifest(small)
    store.link("ollama.com/library/m/latest", store.listing(ggml=store.manifest(other), llamacpp=best))
    store.lose(absent := best if lost == "manifest" else small)
    assert content(await machine.find("m")) == other
    store.blob(absent)
    assert content(await machine.find("m")) == small


async def test_a_list_with_no_child_for_the_engine_says_so(machine, store):
    store.link("ollama.com/library/m/latest", store.listing(mlx=b"{}"))
    assert "only for other engines" in (await machine.find("m")).problems[0].message


async def test_a_sweep_keeps_what_ollama_has_put_in_a_shared_store(machine, small):
    shared = NewerStore(machine.store)
    shared.link("ollama.com/library/m/latest", shared.listing(llamacpp=shared.manifest(small)))
    used = machine.blobs()
    shared.blob(b"a leftover")
    for blob in machine.store.glob("blobs/*"):
        os.utime(blob, (0, 0))
    Store(machine.host.config).release(())
    assert machine.blobs() == used
