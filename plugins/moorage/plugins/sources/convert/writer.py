"""Writes the GGUF, a few rows at a time: memory does not grow with the model, or even with its tensors."""

import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from moorage.plugins.sources.convert.architectures import (
    Architecture,
    Hyperparameters,
    Metadata,
    UnsupportedError,
    architecture_of,
    describe_shape,
)
from moorage.plugins.sources.convert.checkpoint import Checkpoint, Stored
from moorage.plugins.sources.convert.prompts import describe_prompts
from moorage.plugins.sources.convert.vocabulary import describe_vocabulary
from moorage.sdk.files import extend_sparsely

_Floats = NDArray[np.float32]
_BLOCK_VALUES = 2**20
_ALIGNMENT = 32
DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_KEPT_EXACT = ("position_embd.weight", "token_types.weight")
_SAMPLING = {
    "temperature": "temp",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


class _Tensor(NamedTuple):
    shape: tuple[int, ...]
    blocks: Iterator[_Floats]
    """Reads nothing until it is asked."""


def write_gguf(
    checkpoint: Checkpoint, target: Path, precision: str, on_written: Callable[[int, int], None] | None
) -> None:
    """Write the model with its matrices as `precision`. With no `on_written`, the weights are a hole."""
    architecture = architecture_of(checkpoint)
    config = checkpoint.decode("config.json", Hyperparameters)
    tensors = _tensors(checkpoint, architecture, config)
    types = {name: _type_of(name, tensor.shape, Type[precision]) for name, tensor in tensors.items()}
    sizes = {name: _size_of(tensor.shape, types[name]) for name, tensor in tensors.items()}

    writer = gguf.GGUFWriter(target, architecture.name)
    writer.add_name(checkpoint.name)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if precision == "F32" else f"MOSTLY_{precision}"])
    _add_sampling(writer, checkpoint)
    _add(writer, describe_shape(checkpoint, architecture, config))
    _add(writer, describe_vocabulary(checkpoint, config.vocab_size))
    _add(writer, dict(describe_prompts(checkpoint)))
    for name, tensor in tensors.items():
        writer.add_tensor_info(name, tensor.shape, np.dtype("f4"), sizes[name], raw_dtype=types[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()

    start, total = _aligned(target.stat().st_size), sum(map(_aligned, sizes.values()))
    with target.open("r+b") as file:
        if on_written is None:
            extend_sparsely(file, start + total)
            return
        file.seek(start)
        for name, tensor in tensors.items():
            for block in tensor.blocks:
                file.write(encode(checkpoint, name, block, types[name]).data)
            file.seek(_aligned(file.tell()))
            on_written(file.tell() - start, total)
        file.truncate(start + total)


def _tensors(
    checkpoint: Checkpoint, architecture: Architecture, config: Hyperparameters
) -> dict[str, _Tensor]:
    family = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture.name)
    names = gguf.get_tensor_name_map(family, config.num_hidden_layers)
    tensors = {}
    for original, stored in _unfused(checkpoint, architecture):
        short = original.removeprefix(f"{architecture.name}.")
        stem, _, suffix = short.rpartition(".")
        name = architecture.renamed.get(stem) or names.get_name(stem)
        if re.fullmatch(architecture.dropped, short) or (name == "output" and config.tie_word_embeddings):
            continue
        if name is None or stored.dtype not in DTYPES or len(stored.shape) not in (1, 2) or 0 in stored.shape:
            raise UnsupportedError.about(
                checkpoint, f"it has an unexpected {stored.dtype} tensor, {original}"
            )
        head = config.head_size if name.endswith(architecture.interleaved) else 1
        if head == 0 or stored.shape[0] % head or (head > 1 and head % 2):
            raise checkpoint.damaged("config.json", f"its heads do not divide {original}")
        suffix = {"gamma": "weight", "beta": "bias"}.get(suffix, suffix)
        tensors[f"{name}.{suffix}"] = _Tensor(stored.shape, read_blocks(stored, head))
    _check_complete(checkpoint, tensors, config.num_hidden_layers)
    for name, values in architecture.computed(config).items():
        tensors[name] = _Tensor((len(values),), iter([np.array(values, np.float32)]))
    return tensors


def _unfused(checkpoint: Checkpoint, architecture: Architecture) -> Iterator[tuple[str, Stored]]:
    for name, stored in checkpoint.tensors().items():
        fused = next((part for part in architecture.fused if part in name), None)
        if fused is None or stored.dtype not in DTYPES or len(stored.shape) != 2:
            yield name, stored
            continue
        parts = architecture.fused[fused]
        shape = stored.shape[0] // len(parts), stored.shape[1]
        size = math.prod(shape) * np.dtype(DTYPES[stored.dtype]).itemsize
        for index, part in enumerate(parts):
            yield (
                name.replace(fused, part),
                Stored(stored.path, stored.offset + index * size, stored.dtype, shape),
            )


def _check_complete(checkpoint: Checkpoint, tensors: dict[str, _Tensor], layers: int) -> None:
    parts = {name.split(".", 2)[2] for name in tensors if name.startswith("blk.")}
    parts |= set() if "attn_qkv.weight" in parts else {"attn_q.weight"}
    expected = ["token_embd.weight", *(f"blk.{n}.{part}" for n in range(layers) for part in sorted(parts))]
    if "token_embd_norm.weight" in tensors and "blk.0.attn_norm.weight" in expected:
        expected.remove("blk.0.attn_norm.weight")  # the embeddings' norm stands for it
    if missing := next((name for name in expected if name not in tensors), None):
        raise checkpoint.damaged("The weights", f"there is nothing for {missing}, so a shard may be missing")


def read_blocks(stored: Stored, head: int) -> Iterator[_Floats]:
    """The tensor's rows, in whole heads of `head` rows. Each head's two halves are interleaved."""
    rows, width = stored.shape[0], math.prod(stored.shape[1:])
    step = max(_BLOCK_VALUES // (width * head), 1) * head
    with stored.path.open("rb") as file:
        file.seek(stored.offset)
        for start in range(0, rows, step):
            raw = np.fromfile(file, DTYPES[stored.dtype], min(step, rows - start) * width)
            if stored.dtype == "BF16":  # the upper half of a float32
                raw = (raw.astype(np.uint32) << 16).view(np.float32)
            if head > 1:
                raw = raw.reshape(-1, 2, head // 2, width).swapaxes(1, 2)
            yield np.ascontiguousarray(raw, np.float32).reshape(-1, *stored.shape[1:])


def encode(checkpoint: Checkpoint, name: str, block: _Floats, kind: Type) -> NDArray[Any]:
    limit = np.finfo(np.float16 if kind is Type.F16 else np.float32).max
    if not np.abs(block).max() <= limit:  # NaN fails this too
        raise checkpoint.damaged("The weights", f"{name} has values that {kind.name} cannot hold")
    return gguf.quantize(block, kind)


def _type_of(name: str, shape: tuple[int, ...], precision: Type) -> Type:
    if len(shape) == 1 or name in _KEPT_EXACT:
        return Type.F32
    return Type.F16 if shape[-1] % gguf.GGML_QUANT_SIZES[precision][0] else precision


def _size_of(shape: tuple[int, ...], kind: Type) -> int:
    values, size = gguf.GGML_QUANT_SIZES[kind]
    return math.prod(shape) // values * size


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _add(writer: gguf.GGUFWriter, metadata: Metadata) -> None:
    adders: dict[type, Callable[[str, Any], None]] = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
        list: writer.add_array,
        bytes: writer.add_array,
    }
    for key, value in metadata.items():
        adders[type(value)](key.format(arch=writer.arch), value)


def _add_sampling(writer: gguf.GGUFWriter, checkpoint: Checkpoint) -> None:
    """The sampling that the model's makers suggest, for requests that set none."""
    suggested = checkpoint.decode("generation_config.json", dict[str, Any], {})
    for name, key in _SAMPLING.items():
        if isinstance(value := suggested.get(name), int | float) and 0 <= value <= 100:
            writer.add_float32(f"general.sampling.{key}", value)
    if isinstance(top_k := suggested.get("top_k"), int) and 0 <= top_k < 2**31:
        writer.add_int32("general.sampling.top_k", top_k)
