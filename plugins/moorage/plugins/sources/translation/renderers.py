"""Chat templates for the models whose prompts Ollama builds in code, and whose GGUF therefore has none."""

from functools import cache
from importlib.resources import files

from moorage.sdk import ModelDetails

_TEMPLATES = {
    "cogito": "cogito",
    "cohere": "cohere",
    "deepseek3.1": "deepseek",
    "functiongemma": "gemma-values functiongemma",
    "gemma4-small": "gemma-values gemma4",
    "gemma4-large": "gemma-values gemma4 +large",
    "glm-4.7": "glm",
    "glm-ocr": "glm +ocr",
    "harmony": "harmony",
    "laguna": "laguna",
    "poolside-v1": "laguna +compact",
    "lfm2": "lfm2",
    "lfm2-thinking": "think lfm2",
    "nemotron-3-nano": "function-tags nemotron",
    "nemotron-3.5-nano": "function-tags nemotron +compact",
    "olmo3": "olmo3",
    "olmo3.1": "olmo3 +named",
    "olmo3-think": "olmo3-think +named",
    "olmo3-32b-think": "olmo3-think",
    "qwen3-coder": "function-tags qwen3-coder",
    "qwen3-vl-instruct": "qwen3-vl",
    "qwen3-vl-thinking": "think qwen3-vl",
    "qwen3.5": "function-tags qwen3.5",
    "qwen3.8": "function-tags qwen3.8 qwen3.5 +keeps_thinking",
    "ornith": "function-tags qwen3.5 +keeps_thinking",
}
"""By the renderer's name: files in `templates` to join, and after a plus, variables to set for them."""

_USUAL = {
    "gemma4": "gemma4",
    "glm4moelite": "glm-4.7",
    "glmocr": "glm-ocr",
    "gptoss": "harmony",
    "gpt-oss": "harmony",
    "laguna": "laguna",
    "nemotron_h_omni": "nemotron-3-nano",
    "olmo3": "olmo3",
    "qwen35": "qwen3.5",
    "qwen35moe": "qwen3.5",
    "qwen3vl": "qwen3-vl-instruct",
    "qwen3vlmoe": "qwen3-vl-instruct",
}
_WITHOUT_RENDERER = {"gemma3": "gemma3", "gemma3n": "gemma3"}
"""Ollama keeps these architectures' templates beside the weights, so the file alone has none."""

_WIDEST_SMALL_GEMMA = 2560

RENDERERS = ("gemma4", *_TEMPLATES)


def template_for(renderer: str, details: ModelDetails) -> str | None:
    """With no renderer named, the usual one of the architecture. None if there is no such."""
    renderer = renderer or _USUAL.get(details.family, "")
    if renderer == "gemma4":
        renderer += "-large" if details.embedding_length > _WIDEST_SMALL_GEMMA else "-small"
    parts = _TEMPLATES.get(renderer) if renderer else _WITHOUT_RENDERER.get(details.family)
    return parts and _joined(parts)


@cache
def _joined(parts: str) -> str:
    flags = [f"{{%- set {part[1:]} = true %}}\n" for part in parts.split() if part[0] == "+"]
    names = ["turns", *(part for part in parts.split() if part[0] != "+")]
    folder = files(__package__) / "templates"
    return "".join([*flags, *((folder / f"{name}.jinja").read_text(encoding="utf-8") for name in names)])
