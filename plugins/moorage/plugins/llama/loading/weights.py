"""A model's weights, split over devices: loaded, or only counted in a dry run."""

import ctypes
import os
import re
from collections.abc import Sequence
from ctypes import Structure, c_char_p, c_float, c_void_p
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from moorage.plugins.llama.bindings import abi, engine_log, ggml
from moorage.plugins.llama.bindings.failures import explain
from moorage.plugins.llama.bindings.native import llama
from moorage.plugins.llama.loading.adapters import LoadedAdapters
from moorage.sdk import MoorageError
from moorage.sdk.gguf import Scalar

if TYPE_CHECKING:
    from moorage.sdk.batcher import Memory

EXPERT_TENSORS = r"\.ffn_(up|down|gate|gate_up)_(ch)?exps"
_LONGEST_KEY = 127
_OVERRIDE_FIELDS = {
    bool: (llama.LLAMA_KV_OVERRIDE_TYPE_BOOL, "val_bool"),
    int: (llama.LLAMA_KV_OVERRIDE_TYPE_INT, "val_i64"),
    float: (llama.LLAMA_KV_OVERRIDE_TYPE_FLOAT, "val_f64"),
    str: (llama.LLAMA_KV_OVERRIDE_TYPE_STR, "val_str"),
}
_ASSIGNED = re.compile(r"^load_tensors: layer +\d+ assigned to device (.+), is_swa", re.MULTILINE)
_UNKNOWN_ARCHITECTURE = re.compile(r"unknown model architecture: '(.*)'")

Overrides = tuple[tuple[str, Scalar], ...]
"""Metadata to use in place of the file's own."""


class TensorSplit(NamedTuple):
    """The part of a layout that decides which device holds each weight."""

    shares: tuple[tuple[int, int], ...] = ()
    """A ggml device and its number of layers, for the model's last layers in order."""
    cpu_experts: int = 0
    mtp: bool = False
    """Whether the head for multi-token prediction is loaded too."""
    repacks: bool = True
    """Whether weights in RAM may be repacked for the engine's quicker CPU kernels."""


class DryVocabulary(NamedTuple):
    """Stands in for the vocabulary in a dry run: building one is slow, and only its size affects memory."""

    architecture: str
    size: int
    """With 0, the model's own vocabulary is built."""

    def overrides(self) -> dict[str, Scalar]:
        return (
            {"tokenizer.ggml.model": "none", f"{self.architecture}.vocab_size": self.size}
            if self.size
            else {}
        )


class _BufferOverride(Structure):
    _fields_ = (("pattern", c_char_p), ("buffer_type", c_void_p))


class Weights:
    def __init__(
        self,
        files: Sequence[str],
        split: TensorSplit,
        overrides: Overrides = (),
        *,
        dry_vocabulary: DryVocabulary | None = None,
        load_mode: str = "auto",
    ):
        """With `dry_vocabulary`, nothing is read or allocated: the model can be measured, but not run."""
        self.files = tuple(files)
        self.split = split
        self.dry = dry_vocabulary is not None
        with engine_log.capture(echo=not self.dry) as self.log:
            model = _open(files, split, overrides, dry_vocabulary, load_mode)
        if not model:
            raise _load_failure(self.log, files[0])
        self.model = model
        self.vocab = llama.llama_vocab_p(llama.llama_model_get_vocab(model) or 0)
        self.n_vocab: int = llama.llama_vocab_n_tokens(self.vocab)
        self.trained_context: int = llama.llama_model_n_ctx_train(model)
        self.metadata = _metadata(model)
        self.architecture = self.metadata.get("general.architecture", "")
        self.layer_devices = _layer_devices(model, self.log)
        """The engine's name for the device of each block, and last of the output layer."""
        self.adapters = LoadedAdapters(model, files)

    def hparam(self, key: str) -> str:
        """The architecture's own metadata under `key`, or "" if there is none."""
        return self.metadata.get(f"{self.architecture}.{key}", "")

    @property
    def has_experts(self) -> bool:
        return self.hparam("expert_count") not in ("", "0")

    @property
    def memory(self) -> "Memory":
        if llama.llama_model_is_recurrent(self.model) or llama.llama_model_is_hybrid(self.model):
            return "recurrent"
        return "window" if llama.llama_model_n_swa(self.model) else "full"

    def close(self) -> None:
        """Free the weights and adapters. Close every session on them first."""
        llama.llama_model_free(self.model)


def _open(
    files: Sequence[str], split: TensorSplit, keys: Overrides, dry: DryVocabulary | None, load_mode: str
) -> llama.llama_model_p | None:
    params = llama.llama_model_default_params()
    if len(split.shares) > (most := llama.llama_max_devices()):
        raise MoorageError(f"The engine can spread a model over {most} devices at most.", "Set `devices`.")
    # The list is never left out, even when empty: the engine would then take every GPU that it can see.
    devices = (c_void_p * (most + 1))(*(device for device, _ in split.shares))
    params.devices = ctypes.addressof(devices)
    # Proportions that are whole numbers of layers, and add up to `n_gpu_layers`, are followed exactly.
    params.tensor_split = (c_float * most)(*(layers for _, layers in split.shares))
    params.n_gpu_layers = sum(layers for _, layers in split.shares)
    params.load_mtp = split.mtp
    params.use_extra_bufts = split.repacks
    params.split_mode = llama.LLAMA_SPLIT_MODE_LAYER
    params.load_mode = llama.llama_load_mode_from_str(load_mode.encode())
    overrides = (_BufferOverride * 2)()
    if split.cpu_experts:
        blocks = "|".join(map(str, range(split.cpu_experts)))
        overrides[0] = _BufferOverride(rf"^blk\.({blocks}){EXPERT_TENSORS}".encode(), ggml.cpu_buffer_type())
        params.tensor_buft_overrides = ctypes.addressof(overrides)
    if dry is not None:
        params.no_alloc = True
        params.load_mode = llama.LLAMA_LOAD_MODE_NONE
    params.kv_overrides = _key_overrides(dict(keys) | (dry.overrides() if dry else {}))
    paths = (c_char_p * len(files))(*map(os.fsencode, files))
    model: llama.llama_model_p | None = llama.llama_model_load_from_splits(paths, len(files), params)
    return model


def _layer_devices(model: llama.llama_model_p, log: engine_log.CapturedLog) -> list[str]:
    blocks = llama.llama_model_n_layer(model) + llama.llama_model_n_layer_nextn(model)
    if devices := abi.layer_devices(model, blocks):
        return [ggml.device_name(device).decode() for device in devices]
    # `llama.h` does not tell where a layer went, so without the C++ interface only the log does.
    return _ASSIGNED.findall(log.text)


def _key_overrides(keys: dict[str, Scalar]) -> "ctypes.Array[llama.llama_model_kv_override]":
    overrides = (llama.llama_model_kv_override * (len(keys) + 1))()  # The last is left empty, as the end.
    for override, (key, value) in zip(overrides, keys.items(), strict=False):
        override.tag, field = _OVERRIDE_FIELDS[type(value)]
        override.key = key.encode()[:_LONGEST_KEY]
        setattr(override.value, field, value.encode() if isinstance(value, str) else value)
    return overrides


def _load_failure(log: engine_log.CapturedLog, path: str) -> MoorageError:
    name = Path(path).name
    # The API gives no reason for a failed load, so the log is the only source.
    if unknown := _UNKNOWN_ARCHITECTURE.search(log.text):
        return MoorageError(
            f'{name} has the architecture "{unknown[1]}", which this version of the engine does not know.',
            "Upgrade Moorage, or use another model.",
        )
    return explain(
        log, f"{name} could not be loaded", "Download it again, or get it from a current converter."
    )


def _metadata(model: llama.llama_model_p) -> dict[str, str]:
    def read(function: Any, index: int) -> str:
        buffer = ctypes.create_string_buffer(function(model, index, None, 0) + 1)
        function(model, index, buffer, len(buffer))
        return buffer.value.decode(errors="replace")

    return {
        read(llama.llama_model_meta_key_by_index, index): read(llama.llama_model_meta_val_str_by_index, index)
        for index in range(llama.llama_model_meta_count(model))
    }
