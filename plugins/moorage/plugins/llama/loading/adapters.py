"""The LoRA adapters that are loaded beside a model's weights."""

import hashlib
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from moorage.plugins.llama.bindings import engine_log
from moorage.plugins.llama.bindings.failures import explain
from moorage.plugins.llama.bindings.native import llama
from moorage.plugins.llama.loading.cpu_kernels import tensors_of
from moorage.sdk import Adapter, Adapters, BadRequestError, combine_adapters
from moorage.sdk.files import stamp_of
from moorage.sdk.gguf import Header, Tensor, read_header

_REMEDY = "Use a GGUF LoRA adapter that was made for this base model."
_UNUSABLE_TYPES = ("I8", "I16", "I32", "I64", "F64", "Q8_1", "Q8_K")


class _Loaded(NamedTuple):
    handle: Any
    tensors: Sequence[Tensor]


class LoadedAdapters:
    """The engine frees those that are left when it frees the model."""

    def __init__(self, model: llama.llama_model_p, files: Sequence[str]) -> None:
        self._model, self._files = model, files
        self._loaded: dict[str, _Loaded] = {}

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for each in self._loaded.values() for tensor in each.tensors]

    def handle(self, adapter_id: str) -> Any:
        return self._loaded[adapter_id].handle

    def load(self, path: str) -> str:
        """Return its id, which is the same after a restart, and another once the file has changed."""
        adapter_id = hashlib.sha256(repr(stamp_of(path)).encode()).hexdigest()[:32]
        if adapter_id not in self._loaded:
            header, what = read_header(path), f"The adapter {Path(path).name} could not be loaded"
            if fault := _fault(
                header, {each.name: each for file in self._files for each in tensors_of(file)}
            ):
                raise BadRequestError(f"{what}: {fault}.", _REMEDY)
            with engine_log.capture() as log:
                handle = llama.llama_adapter_lora_init(self._model, os.fsencode(path))
            if not handle:
                raise explain(log, what, _REMEDY)
            self._loaded[adapter_id] = _Loaded(handle, header.tensors)
        return adapter_id

    def load_all(self, adapters: Sequence[Adapter]) -> Adapters:
        return combine_adapters((self.load(each.path), each.scale) for each in adapters)

    def keep(self, ids: Collection[str]) -> None:
        """Free the others. No context may have them."""
        for adapter_id in self._loaded.keys() - ids:
            llama.llama_adapter_lora_free(self._loaded.pop(adapter_id).handle)


def _fault(adapter: Header, base: dict[str, Tensor]) -> str | None:
    """What the engine would explain badly, or accept and then abort on or compute wrongly."""
    if adapter.metadata.get("general.type") != "adapter":
        return "it is not an adapter"
    if "adapter.alora.invocation_tokens" in adapter.metadata:
        return "it is an activated LoRA, which Moorage does not support"
    for tensor in adapter.tensors:
        name, _, part = tensor.name.rpartition(".")
        if part not in ("lora_a", "lora_b") or name not in base:
            continue
        if tensor.type in _UNUSABLE_TYPES or not tensor.size_bytes:
            return f"{tensor.name} is empty, or of a type that cannot be multiplied"
        if _outer(tensor) != _outer(base[name]):
            return f"{tensor.name} has an incorrect shape"
        if name == "token_embd.weight" and "output.weight" not in base:
            return "it changes the input embeddings, which in this model are the output layer too"
    return None


def _outer(tensor: Tensor) -> tuple[int, ...]:
    """The number of experts, and any dimension beyond."""
    return (*tensor.shape, 1, 1, 1)[2:4]
