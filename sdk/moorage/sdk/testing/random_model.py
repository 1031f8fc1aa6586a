"""Models with random weights. They load, tokenize and compute like trained ones, and write nonsense."""

import itertools
import math
import string
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFWriter, TokenType
from numpy.typing import NDArray

from moorage.sdk.testing.hollow import BLUEPRINTS, Blueprint, _describe, _Tensor, _tensors

_SPECIAL = {"<unk>": TokenType.UNKNOWN, "<s>": TokenType.CONTROL, "</s>": TokenType.CONTROL}
_RESERVED = len(_SPECIAL) + 256
_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
_LOGIT_SPREAD = 2

__all__ = ["write_random"]


def write_random(path: Path, model: str | Blueprint, seed: int = 0) -> Path:
    """Write a model, given as a blueprint or by its name in `BLUEPRINTS`, and return `path`.

    Its likeliest tokens are always letters, so a greedy reply never ends by itself.
    """
    blueprint = BLUEPRINTS[model] if isinstance(model, str) else model
    writer = GGUFWriter(path, blueprint.architecture)
    _describe(writer, blueprint)
    _add_vocabulary(writer, blueprint.vocabulary)
    tensors, random = list(_tensors(blueprint)), np.random.default_rng(seed)
    for name, shape, kind in tensors:
        block_length, block_bytes = GGML_QUANT_SIZES[kind]
        size = math.prod(shape) // block_length * block_bytes
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in tensors:  # one at a time, so that a large model takes little memory
        writer.write_tensor_data(_weights(tensor, random))
    writer.close()
    return path


def _add_vocabulary(writer: GGUFWriter, size: int) -> None:
    words = list(itertools.islice(_pieces(), size - _RESERVED))
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*_SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *words])
    writer.add_token_types([*_SPECIAL.values(), *[TokenType.BYTE] * 256, *[TokenType.NORMAL] * len(words)])
    writer.add_token_scores([-float(rank) for rank in range(size)])
    writer.add_chat_template(_TEMPLATE)


def _pieces() -> Iterator[str]:
    """Every run of letters, the shortest first, with and without a space before it."""
    yield "▁"
    for length in itertools.count(1):
        for letters in itertools.product(string.ascii_lowercase, repeat=length):
            yield from ("".join(letters), "▁" + "".join(letters))


def _weights(tensor: _Tensor, random: np.random.Generator) -> NDArray[np.generic]:
    """Scaled so that activations keep their size from layer to layer."""
    if len(tensor.shape) == 1:
        return np.full(tensor.shape, "norm" in tensor.name, np.float32)
    spread = 1.0 if tensor.name == "token_embd.weight" else tensor.shape[-1] ** -0.5
    if tensor.kind == GGMLQuantizationType.F32:
        return random.normal(0, spread, tensor.shape).astype(np.float32)
    is_output = tensor.name == "output.weight"
    blocks = _blocks(tensor, random, spread * (_LOGIT_SPREAD if is_output else 1))
    if is_output:
        blocks.reshape(tensor.shape[0], -1)[:_RESERVED] = 0
    return blocks


def _blocks(tensor: _Tensor, random: np.random.Generator, spread: float) -> NDArray[np.uint8]:
    """Random bits, under scales that give weights of this spread."""
    length, size = GGML_QUANT_SIZES[tensor.kind]
    blocks = random.integers(0, 256, (math.prod(tensor.shape) // length, size), np.uint8)
    bits = 6 if tensor.kind == GGMLQuantizationType.Q6_K else 4
    step = spread * 12**0.5 / 2**bits
    if tensor.kind == GGMLQuantizationType.Q6_K:
        blocks[:, 192:208] = random.choice(np.array([1, 255], np.uint8), (len(blocks), 16))  # 1 or -1
        blocks[:, 208:] = _halves(step)
    elif tensor.kind == GGMLQuantizationType.Q4_K:
        blocks[:, :4] = _halves(step, 7.5 * step)
        blocks[:, 4:16] = [1] * 8 + [0x11] * 4  # each part's scale and minimum are 1
    else:
        blocks[::2, :2], blocks[1::2, :2] = _halves(step), _halves(-step)
    return blocks


def _halves(*values: float) -> NDArray[np.uint8]:
    return np.array(values, np.float16).view(np.uint8)
