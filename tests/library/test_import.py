"""The importer, judged by the engine that must run its output and by the libraries that it stands in for."""

import itertools
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import gguf
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from moorage.plugins.sources.convert import Checkpoint, UnsupportedError
from moorage.plugins.sources.convert.writer import write_gguf
from moorage.sdk.gguf import DamagedError, read_header
from tests.library.samples import (
    CORPUS,
    TEXTS,
    byte_tokenizer,
    llama_tensors,
    write_checkpoint,
    write_safetensors,
)

_ENGINE = """
import json, sys
from llama_cpp import Llama
def answer(path, task):
    if isinstance(task[0], str):
        model = Llama(path, vocab_only=True, verbose=False)
        return [model.tokenize(text.encode()) for text in task]
    model = Llama(path, n_ctx=256, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False)
    model.eval(task)
    return model.scores[len(task) - 1].tolist()
print(json.dumps([answer(*job) for job in json.load(sys.stdin)]))
"""


def ask_engine(jobs):
    """For each file and its task: the tokens of some texts, or the logits after some tokens."""
    given = json.dumps([(str(path), task) for path, task in jobs])
    return json.loads(subprocess.check_output([sys.executable, "-c", _ENGINE], input=given, text=True))


def convert(folder, precision="F32"):
    files = {path.relative_to(folder).as_posix(): str(path) for path in folder.rglob("*")}
    write_gguf(Checkpoint("sample", files), folder.with_suffix(".gguf"), precision, lambda done, total: None)
    return folder.with_suffix(".gguf")


def reference_logits(weights, tokens, frequencies):
    """Llama as its checkpoints assume it: each head rotates its first half against its second."""

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * weights[f"{name}.weight"]

    def project(x, name):
        return x @ weights[f"{name}.weight"].T

    def heads(x, name):
        split = project(x, name).reshape(len(tokens), -1, 16).swapaxes(0, 1)
        return split.repeat(4 // len(split), axis=0)

    def rotate(x):
        angles = np.tile(np.outer(np.arange(len(tokens)), frequencies), 2)
        return x * np.cos(angles) + np.concatenate([-x[..., 8:], x[..., :8]], -1) * np.sin(angles)

    x = weights["model.embed_tokens.weight"][tokens]
    for layer in ("model.layers.0", "model.layers.1"):
        q, k, v = (heads(norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn.{n}_proj") for n in "qkv")
        attention = np.tril(np.exp(rotate(q) @ rotate(k).swapaxes(1, 2) / 4))
        mixed = (attention / attention.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(len(tokens), -1)
        x = x + project(mixed, f"{layer}.self_attn.o_proj")
        normed = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (project(normed, f"{layer}.mlp.{n}_proj") for n in ("gate", "up"))
        x = x + project(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
    return project(norm(x, "model.norm"), "lm_head")[-1]


def test_an_imported_llama_computes_what_its_checkpoint_means(tmp_path):
    plain = 10_000.0 ** -(np.arange(8) / 8)
    llama3 = {
        "rope_type": "llama3",
        "factor": 8,
        "original_max_position_embeddings": 32,
        "rope_theta": 10_000,
    }
    # The wavelength 6.3 is kept, 19.9 is blended, and the longer ones are slowed.
    blend = (32 / (2 * np.pi / plain[1]) - 1) / 3
    cases = [
        ({}, plain),
        ({"rope_scaling": {"type": "linear", "factor": 4}}, plain / 4),
        ({"rope_parameters": llama3}, plain * [1, blend + (1 - blend) / 8, *[1 / 8] * 6]),
    ]
    tokens = list(range(5, 205, 4))
    files = [convert(write_checkpoint(tmp_path / str(n), **changes)) for n, (changes, _) in enumerate(cases)]
    for logits, (_, frequencies) in zip(ask_engine([(file, tokens) for file in files]), cases, strict=True):
        np.testing.assert_allclose(
            logits, reference_logits(llama_tensors(288), tokens, frequencies), atol=0.02
        )


@pytest.mark.parametrize("dtype", ["F16", "BF16"])
def test_sixteen_bit_shards_are_read_in_blocks(tmp_path, monkeypatch, dtype):
    whole = gguf.GGUFReader(convert(write_checkpoint(tmp_path / "whole")))
    folder, tensors = write_checkpoint(tmp_path / "shards"), list(llama_tensors(288).items())
    (folder / "model.safetensors").unlink()
    for n in (1, 2):
        write_safetensors(folder / f"model-0000{n}-of-00002.safetensors", dict(tensors[n - 1 :: 2]), dtype)
    monkeypatch.setattr("moorage.plugins.sources.convert.writer._BLOCK_VALUES", 1500)
    found = {tensor.name: tensor.data for tensor in gguf.GGUFReader(convert(folder, "F16")).tensors}
    assert len(found) == len(whole.tensors)
    for tensor in whole.tensors:
        np.testing.assert_allclose(found[tensor.name], tensor.data, rtol=0.01, atol=1e-6)


def learn_merges(words, count=150):
    """Byte-pair merges: each time, the commonest pair of neighbours."""
    words, merges = [" ".join(word) for word in words], []
    for _ in range(count):
        pairs = Counter(pair for word in words for pair in itertools.pairwise(word.split(" ")))
        merges.append(pair := max(pairs, key=pairs.get))
        words = [f" {word} ".replace(f" {pair[0]} {pair[1]} ", f" {''.join(pair)} ")[1:-1] for word in words]
    return merges


def described(alphabet, words, *, start, model=None, **stages):
    merges, special = learn_merges(words), ["<unk>", "<s>", "<|end|>"]
    tokens = dict.fromkeys([*special, *alphabet, *map("".join, merges)])
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    frame = {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
    }
    vocabulary = {token: number for number, token in enumerate(tokens)}
    return {
        "version": "1.0",
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, **(model or {})},
        "added_tokens": [
            {"id": n, "content": text, "special": True, **flags} for n, text in enumerate(special)
        ],
        "post_processor": frame if start else None,
        **stages,
    }


def byte_level(*splits, use_regex, start=False):
    """Its merges cross every kind of boundary, so that splitting in the wrong places gives other tokens."""
    letters = gguf.vocab.bytes_to_unicode()
    words = ["".join(letters[byte] for byte in text.encode()) for text in CORPUS]
    last = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": use_regex}
    steps = {"type": "Sequence", "pretokenizers": [*splits, last]}
    return described(letters.values(), words, start=start, pre_tokenizer=steps)


def split_by(pattern):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def sentence_piece():
    """As Llama 2's: spaces become a mark, and what has no token falls back to bytes."""
    words = [f"▁{word}" for text in CORPUS for word in text.split()]
    alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), *sorted(set("".join(words)))]
    steps = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    model = {"byte_fallback": True, "unk_token": "<unk>", "fuse_unk": True}
    return described(
        alphabet, words, start=True, model=model, normalizer={"type": "Sequence", "normalizers": steps}
    )


def expected_tokens(tokenizer_json, path):
    path.write_text(json.dumps(tokenizer_json | {"padding": None, "truncation": None}))
    reference = Tokenizer.from_file(str(path)).compile()
    return [list(reference.encode(text).ids) for text in TEXTS]


def test_each_kind_of_tokenizer_matches_the_tokenizers_library(tmp_path):
    llama3 = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    tekken = (
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
        r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
        r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    kinds = [
        byte_level(use_regex=True),
        byte_level({"type": "Digits", "individual_digits": True}, use_regex=True),
        byte_level(split_by(llama3), use_regex=False, start=True),
        byte_level(split_by(llama3.replace("{1,3}", "")), use_regex=False),
        byte_level(split_by(tekken), use_regex=False, start=True),
        sentence_piece(),
    ]
    files = [
        convert(write_checkpoint(tmp_path / str(n), tokenizer=kind, vocabulary=512))
        for n, kind in enumerate(kinds)
    ]
    for kind, tokens in zip(kinds, ask_engine([(file, TEXTS) for file in files]), strict=True):
        assert tokens == expected_tokens(kind, tmp_path / "tokenizer.json")


def test_real_models_tokenize_as_the_tokenizers_library_does(serve, chat_model, embedding_model, tmp_path):
    real = {
        "HuggingFaceTB/SmolLM2-135M-Instruct": chat_model,
        "sentence-transformers/all-MiniLM-L6-v2": embedding_model,
    }
    tables = [
        f"[models.'{name}']\nsource = '{path}'\nthreads = 1\ncontext = 256" for name, path in real.items()
    ]
    server = serve("\n".join(tables))
    for name in real:
        original = json.loads(Path(hf_hub_download(name, "tokenizer.json")).read_bytes())
        replies = [
            server.http.post("/moorage/tokenize", json={"model": name, "text": text}) for text in TEXTS
        ]
        expected = expected_tokens(original | {"post_processor": None}, tmp_path / "tokenizer.json")
        assert [reply.json()["tokens"] for reply in replies] == expected


def test_a_cross_encoder_keeps_its_pooler(rerank_model):
    header = read_header(rerank_model)
    assert {"cls.weight", "cls.bias", "cls.output.weight"} <= {tensor.name for tensor in header.tensors}
    assert header.metadata["bert.pooling_type"] == gguf.PoolingType.RANK


def test_the_makers_sampling_and_stop_tokens_are_kept(tmp_path):
    folder = write_checkpoint(tmp_path / "m")
    (folder / "generation_config.json").write_text(
        '{"temperature": 0.5, "top_k": 9, "eos_token_id": [257, 7]}'
    )
    (folder / "chat_template.jinja").write_text("newer")
    metadata = read_header(convert(folder)).metadata
    keys = [
        "general.sampling.temp",
        "general.sampling.top_k",
        "tokenizer.ggml.eot_token_id",
        "tokenizer.chat_template",
    ]
    assert [metadata[key] for key in keys] == [0.5, 9, 7, "newer"]


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"architectures": ["Qwen2ForCausalLM"]}, "Qwen2ForCausalLM"),
        ({"quantization_config": {"quant_method": "awq"}}, "already quantised"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"hidden_act": "relu"}, "relu"),
        ({"num_hidden_layers": 1}, "unexpected F32 tensor, model.layers.1"),
        ({"tokenizer": byte_tokenizer() | {"pre_tokenizer": {"type": "Whitespace"}}}, "prepares text"),
        (
            {"tokenizer": byte_tokenizer() | {"model": {"type": "Unigram", "vocab": [["a", 0]]}}},
            "prepares text",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_the_engine_would_run_wrongly_is_refused(tmp_path, changes, complaint):
    with pytest.raises(UnsupportedError, match=complaint):
        convert(write_checkpoint(tmp_path / "m", **changes))


@pytest.mark.parametrize(
    ("file", "content", "complaint"),
    [
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        ("config.json", b"{", "config.json"),
        ("tokenizer.json", b'{"model": {"vocab": {"a": 999}}}', "do not fit"),
    ],
)
def test_a_damaged_checkpoint_is_refused(tmp_path, file, content, complaint):
    (write_checkpoint(tmp_path / "m") / file).write_bytes(content)
    with pytest.raises(DamagedError, match=complaint):
        convert(tmp_path / "m")


def test_missing_or_unrepresentable_weights_are_refused(tmp_path):
    folder, tensors = write_checkpoint(tmp_path / "m"), llama_tensors(288)
    tensors["lm_head.weight"][0, 0] = 1e6
    write_safetensors(folder / "model.safetensors", tensors)
    with pytest.raises(DamagedError, match="F16 cannot hold"):
        convert(folder, "F16")
    del tensors["model.layers.1.mlp.up_proj.weight"]
    write_safetensors(folder / "model.safetensors", tensors)
    with pytest.raises(DamagedError, match=r"blk\.1\.ffn_up"):
        convert(folder)


MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


def test_a_unigram_tokenizer_gives_the_tokens_of_its_reference(tmp_path):
    """XLM-R's own tokenizer, cut down to its most common pieces."""
    fields = json.loads(Path(hf_hub_download(MULTILINGUAL, "tokenizer.json")).read_text())
    fields["model"]["vocab"][8000:], fields["added_tokens"][4:] = [], []
    folder = write_checkpoint(tmp_path / "m", tokenizer=fields, vocabulary=8032)
    assert ask_engine([(convert(folder), TEXTS)]) == [expected_tokens(fields, tmp_path / "tokenizer.json")]
