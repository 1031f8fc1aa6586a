"""Weightless models: sparse GGUF files with the tensors of a large model, all zero.

They take no disk space where the file system has sparse files, and a dry run counts them exactly.
They have no vocabulary, so they can be planned but cannot chat.
"""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFWriter, LlamaFileType
from msgspec import Struct

from moorage.sdk.files import extend_sparsely

_F32, _F16 = GGMLQuantizationType.F32, GGMLQuantizationType.F16
_Q4_0, _Q4_K, _Q6_K = GGMLQuantizationType.Q4_0, GGMLQuantizationType.Q4_K, GGMLQuantizationType.Q6_K

__all__ = ["BLUEPRINTS", "Blueprint", "write_hollow", "write_hollow_projector"]


class Blueprint(Struct, frozen=True, kw_only=True):
    """The dimensions of a transformer. `width` and `feed_forward` must be multiples of 256."""

    architecture: str
    """`llama`, `qwen2`, `qwen3`, `qwen3moe` or `gemma3`."""
    blocks: int
    width: int
    feed_forward: int
    """Of each expert, where there are experts."""
    heads: int
    kv_heads: int
    vocabulary: int
    context: int
    head_size: int = 128
    quantization: LlamaFileType = LlamaFileType.MOSTLY_Q4_K_M
    """`MOSTLY_Q4_K_M` or `MOSTLY_Q4_0`."""
    sliding_window: int = 0
    experts: int = 0
    experts_used: int = 0


# fmt: off
BLUEPRINTS = {
    "llama-8b": Blueprint(
        architecture="llama", blocks=32, width=4096, feed_forward=14336, heads=32, kv_heads=8,
        vocabulary=128256, context=131072,
    ),
    "llama-70b": Blueprint(
        architecture="llama", blocks=80, width=8192, feed_forward=28672, heads=64, kv_heads=8,
        vocabulary=128256, context=131072, quantization=LlamaFileType.MOSTLY_Q4_0,
    ),
    "qwen2-32b": Blueprint(
        architecture="qwen2", blocks=64, width=5120, feed_forward=27648, heads=40, kv_heads=8,
        vocabulary=152064, context=131072,
    ),
    "qwen3-32b": Blueprint(
        architecture="qwen3", blocks=64, width=5120, feed_forward=25600, heads=64, kv_heads=8,
        vocabulary=151936, context=40960,
    ),
    "qwen3-30b-a3b": Blueprint(
        architecture="qwen3moe", blocks=48, width=2048, feed_forward=768, heads=32, kv_heads=4,
        vocabulary=151936, context=40960, experts=128, experts_used=8,
    ),
    "gemma3-27b": Blueprint(
        architecture="gemma3", blocks=62, width=5376, feed_forward=21504, heads=32, kv_heads=16,
        vocabulary=262144, context=131072, sliding_window=1024,
    ),
}
"""The shapes of some well-known models, by name."""
# fmt: on


class _Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    kind: GGMLQuantizationType = _F32


def write_hollow(path: Path, model: str | Blueprint) -> Path:
    """Write a model, given as a blueprint or by its name in `BLUEPRINTS`, and return `path`."""
    blueprint = BLUEPRINTS[model] if isinstance(model, str) else model
    writer = GGUFWriter(path, blueprint.architecture)
    _describe(writer, blueprint)
    writer.add_tokenizer_model("none")
    return _finish(writer, path, _tensors(blueprint))


def write_hollow_projector(path: Path, text_width: int = BLUEPRINTS["gemma3-27b"].width) -> Path:
    """Write Gemma 3's vision projector for a model of `text_width`, and return `path`."""
    blocks, width, feed_forward, image, patch = 27, 1152, 4304, 896, 14
    writer = GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("gemma3")
    writer.add_vision_image_size(image)
    writer.add_vision_patch_size(patch)
    writer.add_vision_block_count(blocks)
    writer.add_vision_embedding_length(width)
    writer.add_vision_feed_forward_length(feed_forward)
    writer.add_vision_projection_dim(text_width)
    writer.add_vision_head_count(16)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    writer.add_vision_use_gelu(True)
    tensors = [
        _Tensor("mm.input_projection.weight", (width, text_width), _F16),
        _Tensor("mm.soft_emb_norm.weight", (width,)),
        _Tensor("v.position_embd.weight", ((image // patch) ** 2, width)),
        *_with_bias("v.patch_embd", (width, 3, patch, patch)),
        *_with_bias("v.post_ln", (width,)),
    ]
    parts = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_out"), (width, width))
    parts |= {"ffn_up": (feed_forward, width), "ffn_down": (width, feed_forward)}
    for block in range(blocks):
        for name, shape in (*parts.items(), ("ln1", (width,)), ("ln2", (width,))):
            tensors += _with_bias(f"v.blk.{block}.{name}", shape)
    return _finish(writer, path, tensors)


def _with_bias(name: str, shape: tuple[int, ...]) -> list[_Tensor]:
    kind = _F16 if len(shape) == 2 else _F32
    return [_Tensor(f"{name}.weight", shape, kind), _Tensor(f"{name}.bias", shape[:1])]


def _describe(writer: GGUFWriter, model: Blueprint) -> None:
    writer.add_file_type(model.quantization)
    writer.add_vocab_size(model.vocabulary)
    writer.add_context_length(model.context)
    writer.add_block_count(model.blocks)
    writer.add_embedding_length(model.width)
    writer.add_feed_forward_length(model.feed_forward)
    writer.add_head_count(model.heads)
    writer.add_head_count_kv(model.kv_heads)
    writer.add_key_length(model.head_size)
    writer.add_value_length(model.head_size)
    writer.add_layer_norm_rms_eps(1e-6)
    if model.sliding_window:
        writer.add_sliding_window(model.sliding_window)
    if model.experts:
        writer.add_expert_count(model.experts)
        writer.add_expert_used_count(model.experts_used)
        writer.add_expert_feed_forward_length(model.feed_forward)


def _tensors(model: Blueprint) -> Iterator[_Tensor]:
    table = (model.vocabulary, model.width)
    if model.architecture == "gemma3":  # its embedding doubles as its output layer
        yield _Tensor("token_embd.weight", table, _Q6_K)
    else:
        yield _Tensor("token_embd.weight", table, _usual_type(model))
        yield _Tensor("output.weight", table, _Q6_K)
    yield _Tensor("output_norm.weight", (model.width,))
    for block in range(model.blocks):
        finer = _Q6_K if _has_more_bits(model, block) else _usual_type(model)
        for tensor in (*_attention(model, finer), *_feed_forward(model, finer)):
            yield tensor._replace(name=f"blk.{block}.{tensor.name}")


def _usual_type(model: Blueprint) -> GGMLQuantizationType:
    return _Q4_0 if model.quantization == LlamaFileType.MOSTLY_Q4_0 else _Q4_K


def _has_more_bits(model: Blueprint, block: int) -> bool:
    """Q4_K_M spends more on the first and last eighth of the blocks, and on every third one between."""
    middle = range(model.blocks // 8, 7 * model.blocks // 8)
    return _usual_type(model) == _Q4_K and (block not in middle or block in middle[2::3])


def _attention(model: Blueprint, finer: GGMLQuantizationType) -> Iterator[_Tensor]:
    usual = _usual_type(model)
    queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
    yield _Tensor("attn_norm.weight", (model.width,))
    yield _Tensor("attn_output.weight", (model.width, queries), usual)
    for name, rows, kind in (("attn_q", queries, usual), ("attn_k", keys, usual), ("attn_v", keys, finer)):
        yield _Tensor(f"{name}.weight", (rows, model.width), kind)
        if model.architecture == "qwen2":
            yield _Tensor(f"{name}.bias", (rows,))
    if model.architecture in ("qwen3", "qwen3moe", "gemma3"):
        yield _Tensor("attn_q_norm.weight", (model.head_size,))
        yield _Tensor("attn_k_norm.weight", (model.head_size,))
    if model.architecture == "gemma3":
        yield _Tensor("post_attention_norm.weight", (model.width,))


def _feed_forward(model: Blueprint, finer: GGMLQuantizationType) -> Iterator[_Tensor]:
    ending, copies = ("_exps", (model.experts,)) if model.experts else ("", ())
    yield _Tensor("ffn_norm.weight", (model.width,))
    for name in ("ffn_gate", "ffn_up"):
        yield _Tensor(
            f"{name}{ending}.weight", (*copies, model.feed_forward, model.width), _usual_type(model)
        )
    yield _Tensor(f"ffn_down{ending}.weight", (*copies, model.width, model.feed_forward), finer)
    if model.experts:
        yield _Tensor("ffn_gate_inp.weight", (model.experts, model.width))
    if model.architecture == "gemma3":
        yield _Tensor("post_ffw_norm.weight", (model.width,))


def _finish(writer: GGUFWriter, path: Path, tensors: Iterable[_Tensor]) -> Path:
    """Write the header, then lengthen the file by a hole where the weights would be."""
    hole = 0
    for name, shape, kind in tensors:
        block_length, block_bytes = GGML_QUANT_SIZES[kind]
        size = math.prod(shape) // block_length * block_bytes
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, raw_dtype=kind)
        hole += writer.ggml_pad(size, writer.data_alignment)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    header = writer.ggml_pad(path.stat().st_size, writer.data_alignment)
    with path.open("r+b") as file:
        extend_sparsely(file, header + hole)
    return path
