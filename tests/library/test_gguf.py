import json
import os
import re
import shutil
import struct
import subprocess
import sys

import gguf
import pytest

from moorage.plugins.sources.descriptions import describe
from moorage.plugins.sources.translation import layouts
from moorage.sdk import NotFoundError
from moorage.sdk.gguf import TENSOR_TYPES, DamagedError, LongArray, read_header, shards_of
from moorage.sdk.gguf._kinds import QUANTIZATIONS
from tests.library.samples import write_adapter, write_gguf, write_projector, write_shards


def forged(tensors, keys, rest=b""):
    return (b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + rest).ljust(200, b"\0")


def text(value):
    return struct.pack("<Q", len(value)) + value


def test_header_agrees_with_the_formats_own_reader(tmp_path):
    keys = {
        "a.text": "héllo",
        "a.flag": True,
        "a.list": [1, 2],
        "a.tokens": [f"t{n}" * 200 for n in range(999)],
    }
    path = write_gguf(tmp_path / "m.gguf", keys=keys | {"a.last": 0.5}, tensors=["one", "two"], kib=3)
    ours, theirs = read_header(path), gguf.GGUFReader(path)
    assert ours.metadata["a.tokens"] == LongArray(999, of_text=True)
    assert [ours.metadata[key] for key in ("a.text", "a.flag", "a.list", "a.last")] == [
        "héllo",
        True,
        (1, 2),
        0.5,
    ]
    assert [(t.name, t.shape, t.type, ours.data_offset + t.offset, t.size_bytes) for t in ours.tensors] == [
        (t.name, tuple(t.shape), t.tensor_type.name, t.data_offset, t.n_bytes) for t in theirs.tensors
    ]


ENGINE_TYPES = """
import json
from ctypes import c_char_p, c_int64, c_size_t
from llama_cpp._ggml import libggml as ggml
ggml.ggml_type_name.restype = c_char_p
ggml.ggml_blck_size.restype, ggml.ggml_type_size.restype = c_int64, c_size_t
facts = lambda n: [ggml.ggml_type_name(n).decode().upper(), ggml.ggml_blck_size(n), ggml.ggml_type_size(n)]
print(json.dumps({n: facts(n) for n in range(%d) if ggml.ggml_blck_size(n)}))
"""


def test_type_tables_agree_with_the_engines(engine_source):
    count = re.search(r"GGML_TYPE_COUNT += (\d+)", (engine_source / "ggml/include/ggml.h").read_text())[1]
    engines = json.loads(subprocess.check_output([sys.executable, "-c", ENGINE_TYPES % int(count)]))
    assert {str(number): [kind.name.upper(), *kind[1:]] for number, kind in TENSOR_TYPES.items()} == engines
    for kind in gguf.LlamaFileType:
        if kind.value in QUANTIZATIONS:
            assert kind.name.endswith(f"_{QUANTIZATIONS[kind.value]}")


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "not a GGUF"),
        (b"version https://git-lfs.github.com/spec/v1\n", "not a GGUF"),
        (b"GGUF" + struct.pack(">I", 3) + bytes(50), "little-endian"),
        (b"GGUF" + struct.pack("<I", 3), "past the end"),
        (forged(0, 2**40), "1,099,511,627,776 keys"),
        (forged(2**40, 0), "1,099,511,627,776 tensors"),
        (forged(0, 1, struct.pack("<Q", 2**40)), "1,099,511,627,776 bytes of text"),
        (forged(0, 1, text(b"k") + struct.pack("<IIQ", 9, 8, 2**40)), "array items"),
        (forged(0, 1, text(b"k") + struct.pack("<IIQ", 9, 9, 1)), "unknown type 9"),
        (forged(0, 1, text(b"general.alignment") + struct.pack("<II", 4, 0)), "alignment"),
        (forged(1, 0, text(b"t") + struct.pack("<I", 2**31)), "dimensions"),
        (forged(1, 0, text(b"t") + struct.pack("<IQQ", 2, 2**63, 2**63)), "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_header_is_refused_with_its_cause(tmp_path, content, complaint):
    (tmp_path / "m.gguf").write_bytes(content)
    with pytest.raises(DamagedError, match=complaint):
        read_header(tmp_path / "m.gguf")


def test_a_large_file_does_not_license_a_large_allocation(tmp_path):
    path = tmp_path / "m.gguf"
    path.write_bytes(forged(0, 1, struct.pack("<Q", 200 * 2**20)))
    os.truncate(path, 2**30)
    with pytest.raises(DamagedError, match="metadata is over 8 MiB"):
        read_header(path)


def test_weights_that_are_cut_short_are_noticed(tmp_path):
    path = write_gguf(tmp_path / "m.gguf")
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(DamagedError, match="cut short"):
        describe("m", [path])


def test_a_pipe_is_refused_and_not_waited_on(tmp_path):
    os.mkfifo(tmp_path / "m.gguf")
    with pytest.raises(DamagedError, match="not a file"):
        describe("m", [tmp_path / "m.gguf"])


def test_digest_follows_the_content_and_not_the_place(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", kib=2048)
    first = describe("m", [path]).digest
    assert describe("other", [shutil.copy(path, tmp_path / "copy.gguf")]).digest == first
    write_gguf(path, kib=2048, seed=1)
    assert describe("m", [path]).digest != first


def test_a_summary_outlives_the_process_until_the_file_changes(tmp_path):
    path = write_gguf(tmp_path / "m.gguf")
    script = f"""
import sys, pathlib
from moorage.sdk.gguf import describe
opened = []
sys.addaudithook(lambda event, args: event == "open" and opened.append(str(args[0])))
model = describe("m", [pathlib.Path({str(path)!r})], home={str(tmp_path)!r})
print(model.details.family, {str(path)!r} in opened, "numpy" in sys.modules)
"""
    describe("m", [path], home=str(tmp_path))
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == [
        "llama",
        "False",
        "False",
    ]
    write_gguf(path, architecture="qwen2")
    assert describe("m", [path], home=str(tmp_path)).details.family == "qwen2"


@pytest.mark.parametrize(
    ("keys", "template", "capabilities"),
    [
        ({}, None, ("completion", "tools")),
        ({"tokenizer.chat_template": "{% if tools %}<think>"}, None, ("completion", "tools", "thinking")),
        ({"tokenizer.ggml.fim_suf_token_id": 1}, None, ("completion", "tools", "insert")),
        ({}, "{{ if .Suffix }}{{ .Tools }}", ("completion", "tools", "insert")),
        ({"llama.pooling_type": 1}, None, ("embedding",)),
        ({"llama.pooling_type": 2**32 - 1}, None, ("completion", "tools")),
        ({"llama.pooling_type": 4}, None, ("rerank",)),
    ],
)
def test_capabilities_come_from_the_header_and_template(tmp_path, keys, template, capabilities):
    model = describe("m", [write_gguf(tmp_path / "m.gguf", keys=keys)], template=template)
    assert model.details.capabilities == capabilities


def test_shards_are_one_model_from_whichever_is_named(tmp_path):
    shards = write_shards(tmp_path)
    model = describe("m", shards_of(shards[1]))
    assert model.files == tuple(map(str, shards))
    assert model.details.parameters == 3 * 256
    assert model.size_bytes == sum(shard.stat().st_size for shard in shards)


def test_a_missing_or_renamed_shard_is_named(tmp_path):
    shards = write_shards(tmp_path)
    alone = shards[1].rename(tmp_path / "alone.gguf")
    with pytest.raises(NotFoundError, match=r"m-00002-of-00003\.gguf"):
        describe("m", shards_of(shards[0]))
    with pytest.raises(DamagedError, match="shard 2 of 3"):
        describe("m", shards_of(alone))


@pytest.mark.parametrize(("write", "role"), [(write_projector, "projector"), (write_adapter, "adapter")])
def test_a_part_is_not_taken_for_a_model(tmp_path, write, role):
    with pytest.raises(DamagedError, match=f"{role}, not a model"):
        describe("m", [write(tmp_path / "part.gguf")])


EPSILON = {"gemma3.attention.layer_norm_rms_epsilon": 1e-6}


@pytest.mark.parametrize(
    ("architecture", "keys", "tensor", "is_foreign"),
    [
        ("gptoss", {}, "output.weight", True),
        ("gpt-oss", {}, "output.weight", False),
        ("gemma3", EPSILON, "v.blk.0.attn_q.weight", True),
        ("gemma3", EPSILON, "blk.0.attn_v.weight", False),
        ("qwen3vl", {}, "output.weight", True),
        ("qwen3vl", {"qwen3vl.rope.dimension_sections": [1, 2]}, "output.weight", False),
        ("qwen3next", {}, "blk.0.ssm_dt", True),
        ("qwen3next", {}, "blk.0.ssm_dt.bias", False),
        ("lfm2", {}, "output_norm.weight", True),
        ("lfm2", {}, "token_embd_norm.weight", False),
    ],
)
def test_ollamas_own_layouts_are_told_from_the_usual_ones(tmp_path, architecture, keys, tensor, is_foreign):
    path = write_gguf(tmp_path / "m.gguf", architecture=architecture, keys=keys, tensors=[tensor])
    assert layouts.is_foreign(read_header(path)) == is_foreign
