"""Which files are in a layout of Ollama's, and what translates each. To add a family, add a row."""

import re
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from moorage.plugins.sources.translation import text, vision
from moorage.plugins.sources.translation.editor import Editor
from moorage.plugins.sources.translation.writer import TRANSLATED_KEY
from moorage.sdk import BadRequestError
from moorage.sdk.gguf import TENSOR_TYPES, Header, LongArray

VERSION = 1
"""Raise it when a file would be translated differently, so that the copies are made again."""

_Mark = Callable[[Header], bool]
_Edit = Callable[[Editor], None]
_TOWERS = r"^(v|a|s|mm|model\.vision_tower)\."
_MISFITS = (LookupError, TypeError, ValueError, ArithmeticError)


class LayoutError(BadRequestError):
    code = "layout_unsupported"


class Family(NamedTuple):
    name: str
    architectures: str
    """A regular expression."""
    mark: _Mark
    """Tells Ollama's file from llama.cpp's of the same architecture."""
    text: _Edit
    vision: _Edit | None = None
    only_degrades: bool = False
    """Left as it is, the file would load, and answer worse."""


class Translation(NamedTuple):
    family: str
    main: Editor
    projector: Editor | None
    loses_vision: bool


def _always(header: Header) -> bool:
    return True


def _has(pattern: str) -> _Mark:
    """A tensor, or a key."""
    search = re.compile(pattern).search
    return lambda header: any(map(search, (*header.metadata, *(tensor.name for tensor in header.tensors))))


def _lacks(pattern: str) -> _Mark:
    return lambda header: not _has(pattern)(header)


def _either(*marks: _Mark) -> _Mark:
    return lambda header: any(mark(header) for mark in marks)


def _is(key: str, *values: object) -> _Mark:
    return lambda header: header.metadata.get(key) in values


def _old_llama3(header: Header) -> bool:
    tokens = header.metadata.get("tokenizer.ggml.tokens")
    is_old = _either(
        _is("tokenizer.ggml.pre", None, "", "default"), _is("tokenizer.ggml.eos_token_id", 128001)
    )
    return isinstance(tokens, LongArray) and tokens.length >= 128256 and is_old(header)


def _swapped_experts(header: Header) -> bool:
    widths = [tensor.shape[:1] for tensor in header.tensors if tensor.name == "blk.0.ffn_up_exps.weight"]
    return bool(widths) and widths[0] != (header.number("llama.embedding_length"),)


def _empty_rope_factors(header: Header) -> bool:
    return any(tensor.name.startswith("rope_factors_") and 0 in tensor.shape for tensor in header.tensors)


def _uneven_embeddings(header: Header) -> bool:
    return len({t.shape[-1:] for t in header.tensors if t.name.endswith("token_embd.weight")}) > 1


def _textual_charsmap(header: Header) -> bool:
    return getattr(header.metadata.get("tokenizer.ggml.precompiled_charsmap"), "of_text", False)


def _untyped_projector(header: Header) -> bool:
    return header.metadata.get("clip.has_vision_encoder") is True and _lacks(r"\.projector_type$")(header)


_towers = _has(_TOWERS)
_spaced = _lacks("add_space_prefix$")
_gemma3 = _either(
    _towers, _lacks("rms_epsilon$"), _has(r"\.rope\.(local|global)\.|add_(padding|unknown)_token")
)
_gemma3n = _either(_uneven_embeddings, _has(r"\.head_dim$"))
_gemma4 = _either(_towers, _is("tokenizer.ggml.model", "llama"))
_qwen35 = _either(_towers, _has(r"^mtp\.|\.ssm_dt$|\.v_head_reordered$"))
_mistral3 = _either(_towers, _has(r"\.rope\.scaling(_beta|\.beta_fast|\.mscale_all_dim)$"))

FAMILIES = (
    Family("EmbeddingGemma", "gemma3", _has(r"^dense\.0\."), text.embedding_gemma),
    Family("Gemma", "gemma2?", _spaced, text.gemma, only_degrades=True),
    Family("Gemma 3", "gemma3", _gemma3, text.gemma3, vision.gemma3),
    Family("Gemma 3n", "gemma3n", _gemma3n, text.gemma3n),
    Family("Gemma 4", "gemma4", _gemma4, text.gemma4, vision.gemma4),
    Family("gpt-oss", "gptoss", _always, text.gpt_oss),
    Family("Qwen2.5-VL", "qwen25vl", _always, text.qwen25_vl, vision.qwen25_vl),
    Family("Qwen3-VL", "qwen3vl(moe)?", _lacks("dimension_sections$"), text.qwen3_vl, vision.qwen3_vl),
    Family("Qwen3.5", "qwen35(moe)?", _qwen35, text.qwen35, vision.qwen3_vl),
    Family("Qwen3-Next", "qwen3next", _qwen35, text.qwen35),
    Family("Mistral 3", "mistral3", _mistral3, text.mistral3, vision.mistral3),
    Family("Mixtral", "llama", _swapped_experts, text.mixtral),
    Family("Phi-3", "phi3", _empty_rope_factors, text.phi3),
    Family("Llama 3", "llama", _old_llama3, text.llama3, only_degrades=True),
    Family("Llama 3.2 Vision", "mllama", _always, text.llama3_vision),
    Family("Llama 4", "llama4", _towers, text.llama4, vision.llama4),
    Family("Olmo 3", "olmo3", _always, text.olmo3),
    Family("Laguna", "laguna", _has(r"\.attn_g\.|\.rope\.swa\."), text.laguna),
    Family("LFM2", "lfm2(moe)?", _either(_towers, _lacks("^token_embd_norm")), text.lfm2, vision.lfm2),
    Family("Nemotron 3", "nemotron_h_moe", _has(r"^mtp\.|ffn_latent_in"), text.nemotron_h),
    Family("Nemotron 3 Omni", "nemotron_h_omni", _always, text.nemotron_h),
    Family("GLM-4.7-Flash", "glm4moelite", _always, text.glm4_moe_lite),
    Family("GLM-OCR", "glmocr", _always, text.glm_ocr, vision.glm_ocr),
    Family("DeepSeek-OCR", "deepseekocr", _always, text.deepseek_ocr, vision.deepseek_ocr),
    Family("Snowflake Arctic Embed 2", "bert", _textual_charsmap, text.arctic_embed),
    Family("LLaVA projector", "clip", _untyped_projector, vision.llava),
)


@lru_cache
def has_layouts(architecture: str) -> bool:
    """Whether Ollama has ever laid this architecture out in its own way."""
    return any(re.fullmatch(family.architectures, architecture) for family in FAMILIES)


def family_of(header: Header) -> Family | None:
    if TRANSLATED_KEY in header.metadata:
        return None
    named = (family for family in FAMILIES if re.fullmatch(family.architectures, header.architecture))
    return next((family for family in named if family.mark(header)), None)


def translate(path: Path, header: Header) -> Translation | None:
    """None for a file that is in llama.cpp's layout. Raises `LayoutError` for one that fits neither."""
    if (family := family_of(header)) is None:
        return None
    main = Editor(path, header)
    towers = {} if header.architecture == "clip" else main.take(_TOWERS)
    has_tower = any(name.startswith(("v.", "model.vision")) for name in towers)
    try:
        family.text(main)
        if main.overrides() is None:
            _check_writable(main)
    except _MISFITS as error:
        why = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        raise LayoutError(
            f"This {family.name} is in a layout of Ollama's own, and cannot be translated: {why}.",
            "Get its GGUF from Hugging Face instead, as in `moorage pull hf.co/OWNER/REPO`.",
        ) from error
    projector = _projector(family, Editor(path, header)) if has_tower else None
    return Translation(family.name, main, projector, has_tower and projector is None)


def _projector(family: Family, tower: Editor) -> Editor | None:
    if family.vision is None:
        return None
    try:
        family.vision(tower)
        _check_writable(tower)
    except _MISFITS:  # it costs only vision, and the model's notice says so
        return None
    return tower


def _check_writable(editor: Editor) -> None:
    if editor.get("split.count", 1) > 1:
        raise ValueError("it is in shards")
    for weight in editor.weights.values():
        if weight.type_id not in TENSOR_TYPES:
            raise ValueError(f"it has a tensor of the unknown type {weight.type_id}")
