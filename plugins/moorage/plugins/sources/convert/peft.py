"""Writes a LoRA adapter, as PEFT saves it, in GGUF. It needs only the base model's header."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from moorage.plugins.sources.convert.architectures import ARCHITECTURES, UnsupportedError
from moorage.plugins.sources.convert.checkpoint import PEFT_CONFIG, PEFT_WEIGHTS, Checkpoint, Stored
from moorage.plugins.sources.convert.writer import DTYPES, encode, read_blocks
from moorage.sdk import BadRequestError
from moorage.sdk.gguf import Header, read_header

_Floats = NDArray[np.float32]

_INTERLEAVED = ("llama", "granite", "smollm3")
"""The families whose queries and keys have their rotary halves in pairs, in GGUF."""
_FAMILIES = (*_INTERLEAVED, "qwen2", "qwen3", "gemma2", "gemma3", "phi3")
_FUSED = {fused: parts for each in ARCHITECTURES.values() for fused, parts in each.fused.items()}
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "alora_invocation_tokens", "arrow_config", "kasa_config"),
    *("layer_replication", "fan_in_fan_out", "target_parameters"),
)
"""Settings under which an adapter does more than add the product of its two matrices."""
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
"""The other ways to initialise an adapter change the base model too."""
_RANK_STEP = 16
"""Ranks are padded to a multiple of this, which Moorage's kernels multiply alike in any batch."""
_MATRIX = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")


class _Config(Struct, kw_only=True):
    peft_type: str = "LORA"
    lora_alpha: float = 8
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False
    init_lora_weights: bool | str = True

    def scale(self, module: str, rank: int) -> float:
        patterns = (self.alpha_pattern or {}).items()
        alphas = (alpha for pattern, alpha in patterns if re.match(rf"(.*\.)?({pattern})$", module))
        return next(alphas, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)


def write_adapter(adapter: Checkpoint, base_files: Sequence[str], target: Path) -> None:
    """Each module's own scale is multiplied into its B, since GGUF has one alpha for all."""
    headers = [read_header(file) for file in base_files]
    base, shapes = (
        headers[0],
        {tensor.name: tensor.shape[::-1] for each in headers for tensor in each.tensors},
    )
    config = _checked_config(adapter, base.architecture)
    family = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == base.architecture)
    names = gguf.get_tensor_name_map(family, base.number(f"{base.architecture}.block_count"))
    writer = gguf.GGUFWriter(target, base.architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 0)  # The engine then scales nothing.
    for module, a, b in _modules(adapter, config):
        stem = names.get_name(re.sub(r"^(model\.)?language_model\.(model\.)?", "model.", module))
        name = f"{stem}.weight"
        if name not in shapes:
            raise _unsupported(adapter, f"it adapts {module}, which the model lacks as a tensor of its own")
        is_table = stem == "token_embd"
        if shapes[name] != ((a.shape[1], len(b)) if is_table else (len(b), a.shape[1])):
            cause = f"{adapter.name} was trained on another model: its {module} has another shape."
            raise BadRequestError(cause, "Use the model that its adapter_config.json names.")
        if base.architecture in _INTERLEAVED and name.endswith(("attn_q.weight", "attn_k.weight")):
            b = b.reshape(-1, 2, _head_size(base) // 2, len(a)).swapaxes(1, 2).reshape(b.shape)
        zeros = (0, -len(a) % _RANK_STEP)
        a, b = np.pad(a, (zeros, (0, 0))), np.pad(b, ((0, 0), zeros))
        for part, values in (("lora_a", a.T if is_table else a), ("lora_b", b)):
            halves = encode(adapter, module, np.ascontiguousarray(values), gguf.GGMLQuantizationType.F16)
            writer.add_tensor(f"{name}.{part}", halves)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _checked_config(adapter: Checkpoint, family: str) -> _Config:
    config, given = adapter.decode(PEFT_CONFIG, _Config), adapter.decode(PEFT_CONFIG, dict[str, Any])
    if config.peft_type != "LORA":
        raise _unsupported(adapter, f"it is of the type {config.peft_type}, not LORA")
    if variant := next(filter(given.get, _VARIANTS), None):
        raise _unsupported(adapter, f"it was trained with {variant}")
    if config.init_lora_weights not in _PLAIN_STARTS:
        raise _unsupported(
            adapter, f'its initialisation, "{config.init_lora_weights}", changed the base model'
        )
    if family not in _FAMILIES:
        raise UnsupportedError(
            f"{adapter.name} cannot be imported: the model is a {family}, and Moorage imports adapters for "
            f"{', '.join(_FAMILIES)}.",
            "Convert it with llama.cpp's convert_lora_to_gguf.py.",
        )
    return config


def _modules(adapter: Checkpoint, config: _Config) -> Iterator[tuple[str, _Floats, _Floats]]:
    """Each adapted module, with its A and its scaled B. A fused one is given in its parts."""
    pairs: dict[str, dict[str, Stored]] = {}
    for name, stored in adapter.tensors_in(PEFT_WEIGHTS).items():
        match = _MATRIX.fullmatch(name)
        if match and stored.dtype in DTYPES and len(stored.shape) == 2 and 0 not in stored.shape:
            pairs.setdefault(match[1], {})[match[2] or match[3]] = stored
        elif not name.endswith(".base_layer.weight"):  # PEFT saves an adapted embedding table, unchanged.
            raise _unsupported(adapter, f"it has {name:.200}, which is no matrix of a LoRA")
    if not pairs:
        raise adapter.damaged(PEFT_WEIGHTS, "it has no tensors")
    for module, pair in pairs.items():
        if len(pair) < 2 or pair["A"].shape[0] != pair["B"].shape[1]:
            raise adapter.damaged(PEFT_WEIGHTS, f"its A and B for {module:.200} are no pair")
        a, b = (np.concatenate(list(read_blocks(pair[part], 1))) for part in "AB")
        try:
            b = b * np.float32(config.scale(module, len(a)))
        except re.error as error:
            raise adapter.damaged(PEFT_CONFIG, f"its alpha_pattern is not valid: {error}") from error
        fused = next((each for each in _FUSED if module.endswith(each)), None)
        parts = [module.replace(fused, part) for part in _FUSED[fused]] if fused else [module]
        yield from ((part, a, rows) for part, rows in zip(parts, np.array_split(b, len(parts)), strict=True))


def _head_size(base: Header) -> int:
    width, heads, stated = (
        base.number(f"{base.architecture}.{key}")
        for key in ("embedding_length", "attention.head_count", "attention.key_length")
    )
    return stated or width // heads


def _unsupported(adapter: Checkpoint, why: str) -> UnsupportedError:
    remedy = "Merge it into its base model with PEFT's merge_and_unload, and import that."
    return UnsupportedError(f"{adapter.name} cannot be imported: {why}.", remedy)
