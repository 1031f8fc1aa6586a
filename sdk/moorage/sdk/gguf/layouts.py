"""Layouts that Ollama publishes and that only its own patched engine can load.

Only marks that stop a load are listed: an architecture that llama.cpp has no name for, or tensors that its
loader would find left over or missing. Metadata that merely differs proves nothing.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from moorage.sdk import Problem
from moorage.sdk.gguf.header import Header

_Mark = Callable[[Header], bool]


class _Layout(NamedTuple):
    architecture: str
    family: str
    mark: _Mark
    instead: str = ""
    """A repository of the same family in llama.cpp's layout."""


def _always(header: Header) -> bool:
    return True


def _tensor(pattern: str) -> _Mark:
    return lambda header: any(re.fullmatch(pattern, tensor.name) for tensor in header.tensors)


def _lacks(key: str) -> _Mark:
    return lambda header: f"{header.architecture}.{key}" not in header.metadata


def _uneven_embeddings(header: Header) -> bool:
    tables = ("token_embd.weight", "per_layer_token_embd.weight")
    return len({tensor.shape[-1:] for tensor in header.tensors if tensor.name in tables}) > 1


def _misnamed_norm(header: Header) -> bool:
    return _tensor(r"output_norm\.weight")(header) and not _tensor(r"token_embd_norm\.weight")(header)


def _textual_charsmap(header: Header) -> bool:
    return getattr(header.metadata.get("tokenizer.ggml.precompiled_charsmap"), "of_text", False)


_dense_head = _tensor(r"dense\.0\.weight")
_towers = _tensor(r"(v|a|mm|mtp|model\.vision_tower)\..*")  # llama.cpp keeps these in a file of their own

_LAYOUTS = (
    _Layout("bert", "Snowflake Arctic Embed 2", _textual_charsmap),
    _Layout("deepseekocr", "DeepSeek-OCR", _always, "ggml-org/DeepSeek-OCR-GGUF"),
    _Layout("gemma3", "EmbeddingGemma", _dense_head, "ggml-org/embeddinggemma-300M-qat-q4_0-GGUF"),
    _Layout("gemma3", "Gemma 3", _towers, "ggml-org/gemma-3-4b-it-GGUF"),
    _Layout("gemma3", "Gemma 3", _lacks("attention.layer_norm_rms_epsilon"), "ggml-org/gemma-3-4b-it-GGUF"),
    _Layout("gemma3n", "Gemma 3n", _uneven_embeddings),
    _Layout("gemma4", "Gemma 4", _towers, "ggml-org/gemma-4-E4B-it-GGUF"),
    _Layout("glm4moelite", "GLM-4.7-Flash", _always, "ggml-org/GLM-4.7-Flash-GGUF"),
    _Layout("glmocr", "GLM-OCR", _always),
    _Layout("gptoss", "gpt-oss", _always, "ggml-org/gpt-oss-20b-GGUF"),
    _Layout("laguna", "Laguna", _tensor(r"blk\.0\.attn_g\.weight")),
    _Layout("lfm2", "LFM2", _misnamed_norm),
    _Layout("llama4", "Llama 4", _towers, "ggml-org/Llama-4-Scout-17B-16E-Instruct-GGUF"),
    _Layout("mistral3", "Mistral 3", _towers, "ggml-org/Mistral-Small-3.1-24B-Instruct-2503-GGUF"),
    _Layout("mllama", "Llama 3.2 Vision", _always),
    _Layout("nemotron_h_moe", "Nemotron 3", _tensor(r"mtp\..*|blk\.\d+\.ffn_latent_in.*")),
    _Layout("nemotron_h_omni", "Nemotron 3 Omni", _always),
    _Layout("olmo3", "Olmo 3", _always),
    _Layout("qwen25vl", "Qwen2.5-VL", _always, "ggml-org/Qwen2.5-VL-7B-Instruct-GGUF"),
    _Layout("qwen35", "Qwen3.5", _towers, "ggml-org/Qwen3.5-0.8B-GGUF"),
    _Layout("qwen35moe", "Qwen3.5", _towers),
    _Layout("qwen3next", "Qwen3-Next", _tensor(r".*\.ssm_dt")),
    _Layout("qwen3vl", "Qwen3-VL", _lacks("rope.dimension_sections"), "ggml-org/Qwen3-VL-2B-Instruct-GGUF"),
    _Layout("qwen3vlmoe", "Qwen3-VL", _lacks("rope.dimension_sections")),
)


def foreign_layout(header: Header) -> Problem | None:
    """The problem with a model that is laid out for Ollama's engine alone, or None."""
    for layout in _LAYOUTS:
        if layout.architecture == header.architecture and layout.mark(header):
            example = f"hf.co/{layout.instead or 'OWNER/REPO'}"
            return Problem(
                code="layout_unsupported",
                message=f"This {layout.family} is in a layout of Ollama's own, which llama.cpp cannot load.",
                remedy=f"Get its GGUF from Hugging Face instead, as in `moorage pull {example}`.",
            )
    return None
