"""The life of a translated copy, and the repairs that need none. `test_families.py` has every family."""

import base64
import io
import itertools
import shutil
import sys

import gguf
import numpy as np
import pytest
from PIL import Image

from moorage.plugins.sources.descriptions import describe
from moorage.plugins.sources.translation import families, writer
from moorage.plugins.sources.translation.layouts import layout_of
from moorage.sdk import BadRequestError, ForbiddenError
from moorage.sdk.gguf import read_header
from moorage.sdk.store import DiskError
from moorage.sdk.testing import LiveServer, install_plugin, run_cli
from tests.engine import tiny
from tests.library.machine import LOCAL
from tests.library.ollama_files import (
    as_ollama_has_gemma3,
    keys_of,
    put_in_store,
    rewritten,
    write,
    write_gemma3_pair,
)
from tests.library.samples import snapshot
from tests.library.sources import sha256

# With kernel trials, each load takes the kernel that it timed the quicker, and the two round differently.
QUICK = "[defaults]\nthreads = 1\ncontext = 256\nkernel_trials = false\n"
QUICK += '[plugins]\ndisable = ["cuda", "rocm", "rpc", "registry"]\n'
BPE = {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.merges": ["a b"]}
BPE |= {"tokenizer.ggml.add_bos_token": True}


def gemma3(folder, seed=0):
    return as_ollama_has_gemma3(folder / "theirs.gguf", *write_gemma3_pair(folder, seed))


def image():
    Image.linear_gradient("L").save(png := io.BytesIO(), "png")
    return base64.b64encode(png.getvalue()).decode()


def ask(server, model, **fields):
    body = {"model": model, "prompt": "a b", "template": "{{ .Prompt }}", "stream": False, "logprobs": True}
    options = {"num_predict": 3, "temperature": 0}
    return server.http.post("/api/generate", json=body | {"options": options} | fields)


async def prepare(machine, name):
    return [step.status async for step in machine.host.prepare(name, LOCAL)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    model, projector = write_gemma3_pair(folder)
    put_in_store(folder / "ollama", "gemma3", as_ollama_has_gemma3(folder / "theirs.gguf", model, projector))
    (folder / "junk.gguf").write_bytes(b"GGUF, it says")
    untyped = {"clip.projector_type": None}
    models = {
        "twin": (model, projector),
        "junk": (model, folder / "junk.gguf"),
        "stranger": (model, tiny.write_projector(folder / "wide.gguf", text_width=96)),
        "untyped": (model, rewritten(projector, folder / "untyped.gguf", untyped)),
        "no-pre": (rewritten(model, folder / "no-pre.gguf", BPE), projector),
    }
    tables = [
        f"[models.{name}]\nsource = '{one}'\nprojector = '{two}'\n" for name, (one, two) in models.items()
    ]
    with LiveServer(
        QUICK + "".join(tables), folder / "home", {"OLLAMA_MODELS": str(folder / "ollama")}
    ) as live:
        yield live


def test_a_model_in_ollamas_store_answers_as_its_twin_from_a_copy_that_is_listed_and_freed(server):
    before = snapshot(theirs := server.home.parent / "ollama")
    assert "vision" in server.http.post("/api/show", json={"model": "gemma3"}).json()["capabilities"]
    assert server.http.post("/moorage/plan", json={"model": "gemma3"}).json()["fits"]
    assert "translated on first use" in server.cli("list", "gemma3").stdout

    steps = server.http.post("/moorage/prepare", json={"model": "gemma3"}).text
    assert "translating Gemma 3 from Ollama's layout" in steps
    for fields in ({}, {"images": [image()]}):
        ours, twin = (ask(server, name, **fields).json() for name in ("gemma3", "twin"))
        assert ours["logprobs"] == twin["logprobs"] and not ours.get("warnings")
    assert " KiB translated copy" in server.cli("list", "gemma3").stdout

    refused = server.http.request("DELETE", "/api/delete", json={"model": "gemma3"})
    assert refused.status_code == 403 and "`moorage rm gemma3:latest` frees" in refused.text
    removed = server.cli("rm", "gemma3").stdout
    assert "Removed the translated copy" in removed and "`ollama rm gemma3:latest`" in removed
    assert "blobs" not in removed and snapshot(theirs) == before
    assert "translated on first use" in server.cli("list", "gemma3").stdout


def test_a_client_that_asks_for_it_frees_the_copy(server):
    server.http.post("/moorage/prepare", json={"model": "gemma3"}).raise_for_status()
    freed = server.http.request("DELETE", "/api/delete", json={"model": "gemma3", "translation": True})
    assert "Removed the translated copy" in freed.json()["status"]
    assert not list(server.home.glob("models/translations/*"))


@pytest.mark.parametrize("name", ["junk", "stranger", "untyped"])
def test_a_bad_projector_costs_only_vision(server, name):
    assert "runs as text only" in str(ask(server, name).json()["warnings"])
    assert ask(server, name, images=[image()]).status_code == 400


def test_the_engines_doubts_reach_every_reply(server):
    for _ in range(2):
        assert "names no pre-tokenizer" in ask(server, "no-pre").text


def test_embeddinggemma_embeds_as_its_twin(server):
    folder, random = server.home.parent, np.random.default_rng(0)
    reader = gguf.GGUFReader(folder / "gemma3.gguf")
    keys = keys_of(reader) | {"gemma3.pooling_type": 1, "gemma3.attention.sliding_window": 2}
    tensors = {tensor.name: tensor.data for tensor in reader.tensors}
    keys["gemma3.block_count"] = 6  # only every sixth block attends to all, and the engine needs one
    for old, new in (("blk.0.", "blk.4."), ("blk.1.", "blk.5.")):
        tensors |= {name.replace(old, new): data for name, data in tensors.items()}
    wide, narrow = (random.normal(size=shape).astype("f4") for shape in ((96, tiny.WIDTH), (tiny.WIDTH, 96)))

    sizes = {"2_feat_in": tiny.WIDTH, "2_feat_out": 96, "3_feat_in": 96, "3_feat_out": tiny.WIDTH}
    usual = keys | {f"gemma3.dense_{key}": size for key, size in sizes.items()}
    usual = {key.replace("gemma3", "gemma-embedding"): value for key, value in usual.items()}
    dense = {"dense_2.weight": wide, "dense_3.weight": narrow}
    twin = write(folder / "e.gguf", "gemma-embedding", usual, tensors | dense)
    put_in_store(folder / "ollama", "embedding-twin", twin)

    keys["gemma3.attention.sliding_window_pattern"] = [False] * 6
    tensors["norm.weight"] = tensors.pop("output_norm.weight")
    dense = {"dense.0.weight": wide, "dense.1.weight": narrow}
    put_in_store(folder / "ollama", "embedding", write(folder / "e.gguf", "gemma3", keys, tensors | dense))

    ours, theirs = (
        server.http.post("/api/embed", json={"model": name, "input": "a b c d e f"}).json()["embeddings"]
        for name in ("embedding", "embedding-twin")
    )
    assert ours == theirs


def test_arctic_embeds_character_map_becomes_bytes(tmp_path):
    key, charsmap = "tokenizer.ggml.precompiled_charsmap", bytes(range(256))
    theirs = write(tmp_path / "theirs.gguf", "bert", {key: list(base64.b64encode(charsmap).decode())}, {})
    writer.write_whole(
        families.translate(theirs, read_header(theirs)).main, tmp_path / "ours.gguf", lambda _: None
    )
    assert bytes(gguf.GGUFReader(tmp_path / "ours.gguf").fields[key].contents()) == charsmap


def test_a_projector_with_no_type_is_llavas(tmp_path):
    untyped = write(
        tmp_path / "p.gguf", "clip", {"clip.has_vision_encoder": True}, {"mm.0.bias": np.ones(4, "f4")}
    )
    (editor,) = filter(None, families.translate(untyped, read_header(untyped))[1:3])
    writer.write_whole(editor, tmp_path / "typed.gguf", lambda _: None)
    assert read_header(tmp_path / "typed.gguf").text("clip.projector_type") == "mlp"


def test_a_tower_under_unknown_names_makes_no_projector_and_is_reported(tmp_path):
    names = ("model.vision_tower.encoder.layers.0.mlp.up_proj.weight", "mm.input_projection.weight")
    tensors = dict.fromkeys(names, np.ones((4, 4), "f4"))
    model = describe("m", [write(tmp_path / "m.gguf", "gemma4", {"gemma4.embedding_length": 4}, tensors)])
    assert "vision" not in model.details.capabilities
    assert [problem.code for problem in model.problems] == ["layout_translated", "vision_unavailable"]


def test_an_old_llama3_is_repaired_as_it_loads_with_no_copy(tmp_path):
    tokens = ["a"] * 128009 + ["<|eot_id|>"] + ["b"] * 246
    keys = BPE | {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.eos_token_id": 128001}
    old = write(tmp_path / "old.gguf", "llama", keys, {})
    assert describe("old", [old]).problems == ()
    assert layout_of(old, None).overrides == {
        "tokenizer.ggml.pre": "llama-bpe",
        "tokenizer.ggml.eos_token_id": 128009,
        "tokenizer.ggml.eot_token_id": 128009,
    }


def test_overrides_reach_the_engine(server):
    folder = server.home.parent
    assumed = dict.fromkeys(("gemma3.attention.layer_norm_rms_epsilon", "tokenizer.ggml.add_space_prefix"))
    put_in_store(
        folder / "ollama", "small", rewritten(folder / "gemma3.gguf", folder / "small.gguf", assumed)
    )
    assert ask(server, "small").json()["logprobs"] == ask(server, "twin").json()["logprobs"]
    assert "translated" not in server.cli("list", "small").stdout


def test_a_reply_stops_at_each_end_token_that_ollama_lists(server):
    """As Laguna's turns end with a token that only this list names."""
    folder = server.home.parent
    ends = {"tokenizer.ggml.eos_token_id": 2, "tokenizer.ggml.eos_token_ids": [2, 3, 4]}
    put_in_store(folder / "ollama", "ending", rewritten(folder / "gemma3.gguf", folder / "ending.gguf", ends))

    def finish(model, token):
        body = {"model": model, "prompt": "a", "max_tokens": 2, "logit_bias": {token: 100}}
        return server.http.post("/v1/completions", json=body).json()["choices"][0]["finish_reason"]

    assert [finish("ending", token) for token in (2, 3, 4, 5)] == ["stop", "stop", "stop", "length"]


async def test_a_copy_is_made_once_and_again_when_its_original_changes(machine, tmp_path):
    path = str(gemma3(tmp_path))
    assert await prepare(machine, path) and not await prepare(machine, path)
    first = machine.blobs()
    gemma3(tmp_path, seed=1)
    assert await prepare(machine, path)
    assert len(machine.blobs()) == 2 and machine.blobs() != first
    assert "Removed the translated copy" in await machine.remove(path) and not machine.blobs()
    with pytest.raises(ForbiddenError):
        await machine.remove(path)


async def test_a_disk_that_is_too_small_is_refused_first(machine, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    with pytest.raises(DiskError, match=r"needs \d+ KiB .* only 1 KiB is free"):
        await prepare(machine, str(gemma3(tmp_path)))


async def test_a_pull_keeps_only_the_translation_and_fetches_the_weights_once(
    machine, registry, cdn, tmp_path
):
    theirs = gemma3(tmp_path).read_bytes()
    await machine.pull(reference := registry.publish("m:latest", ("model", theirs), ("system", b"old")))
    model = await machine.find(reference)
    assert (model.problems, read_header(model.projector).architecture) == ((), "clip")
    assert f"sha256-{sha256(theirs)}" not in machine.blobs()
    cdn.requests.clear()
    await machine.pull(registry.publish("m:latest", ("model", theirs), ("system", b"new")))
    again = await machine.find(reference)
    assert (again.system, again.files, again.projector, cdn.sent) == ("new", model.files, model.projector, 3)
    await machine.remove(reference)
    assert not machine.blobs()


async def test_what_fits_no_layout_is_refused_with_the_reason(machine, registry, tmp_path):
    odd = write(tmp_path / "odd.gguf", "glm4moelite", {}, {}).read_bytes()
    with pytest.raises(BadRequestError, match=r"cannot be translated: it has no .*kv_lora_rank"):
        await machine.pull(registry.publish("m:latest", ("model", odd)))


def test_the_first_gpt_oss_files_get_their_experts_split_and_repacked(tmp_path):
    """They have type 4, OpenAI's order of nibbles, and the rows of gate and up in turns."""
    codes = np.random.default_rng(0).integers(0, 16, (2, 6, 32), np.uint8)
    blocks = np.dstack([np.full((2, 6, 1), 127, np.uint8), codes[..., ::2] | codes[..., 1::2] << 4])
    bias, fused = np.arange(12, dtype="f4").reshape(2, 6), b"blk.0.ffn_gate_up_exps.weight"
    source = gguf.GGUFWriter(path := tmp_path / "old.gguf", "gptoss")
    source.add_tensor(fused.decode(), blocks, raw_dtype=gguf.GGMLQuantizationType.MXFP4)
    source.add_tensor("blk.0.ffn_gate_up_exps.bias", bias.astype("f2"))
    source.write_header_to_file(), source.write_kv_data_to_file(), source.write_tensors_to_file()
    data = bytearray(path.read_bytes())
    data[data.index(fused) + len(fused) + 4 + 3 * 8] = 4
    path.write_bytes(data)

    writer.write_whole(
        families.translate(path, read_header(path)).main, tmp_path / "new.gguf", lambda _: None
    )
    tensors = {
        t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(tmp_path / "new.gguf").tensors
    }
    values = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes & 7] * np.where(codes & 8, -1, 1)
    for first, part in enumerate(("gate", "up")):
        assert np.array_equal(tensors[f"blk.0.ffn_{part}_exps.weight"], values[:, first::2])
        assert np.array_equal(tensors[f"blk.0.ffn_{part}_exps.bias"], bias[:, first::2])


def test_weights_keep_their_place_in_a_block_so_that_a_disk_can_share_them(tmp_path):
    source = read_header(path := gemma3(tmp_path))
    digest = writer.write_whole(
        families.translate(path, source).main, copy := tmp_path / "c.gguf", lambda _: None
    )
    assert (read_header(copy).data_offset - source.data_offset) % 4096 == 0
    assert digest == f"sha256:{sha256(copy.read_bytes())}"


SABOTEUR = """
import itertools, os, signal, sys
moments, is_child = itertools.count(), "moorage.core.process" in sys.orig_argv

def on_event(event, arguments):
    is_writing = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    is_change = is_writing or event in ("os.rename", "os.remove")
    if is_change and "/models/" in str(arguments[0]) and next(moments) == int(os.environ["MOMENT"]):
        os.kill(os.getppid() if is_child else os.getpid(), signal.SIGKILL)

if os.environ["VICTIM"] == ("child" if is_child else "parent"):
    sys.addaudithook(on_event)
if os.environ["VICTIM"] == "disk" and is_child:
    import resource
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(os.environ["MOMENT"]),) * 2)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals and resource limits")
@pytest.mark.parametrize(
    ("victim", "moments"),
    [
        ("child", [1]),
        ("disk", [300_000]),
        pytest.param("parent", itertools.count(), marks=pytest.mark.slow),
        pytest.param("child", itertools.count(), marks=pytest.mark.slow),
        pytest.param("disk", range(1, 10**6, 150_000), marks=pytest.mark.slow),
    ],
)
async def test_a_kill_or_a_full_disk_leaves_every_model_whole(machine, tmp_path, victim, moments):
    put_in_store(tmp_path / "ollama", "gemma3", gemma3(tmp_path))
    before, failures = snapshot(tmp_path / "ollama"), 0
    env = install_plugin(tmp_path, "saboteur", SABOTEUR) | {"OLLAMA_MODELS": str(tmp_path / "ollama")}
    for moment in moments:
        shutil.rmtree(machine.store, ignore_errors=True)
        misfortune = env | {"VICTIM": victim, "MOMENT": str(moment)}
        done = run_cli("run", "gemma3", "a", home=machine.home, config=QUICK, env=misfortune)
        if done.returncode == 0:
            break
        failures += 1
        assert "Free some space" in done.stderr if victim == "disk" else done.returncode == -9
        await prepare(machine, "gemma3")
        blobs = list(machine.store.glob("blobs/*"))
        assert len(blobs) == 2 and all(blob.name == f"sha256-{sha256(blob.read_bytes())}" for blob in blobs)
        assert "Removed the translated copy" in await machine.remove("gemma3")
        assert snapshot(tmp_path / "ollama") == before and not list(machine.store.glob("work/*"))
    assert failures
