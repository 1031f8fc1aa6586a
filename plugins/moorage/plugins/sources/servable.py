"""Kinds of model that llama.cpp can convert or load, and Moorage cannot serve. They are never downloaded."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from moorage.sdk import BadRequestError
from moorage.sdk.gguf import Header


class _Kind(NamedTuple):
    description: str
    families: tuple[str, ...]
    """Their architectures in a GGUF."""
    classes: str
    """Matches their architectures in a checkpoint's config.json."""


_KINDS = (
    _Kind("an encoder-decoder model", ("t5",), r"U?M?T5(?!Encoder)\w*"),
    _Kind("a diffusion model", ("dream", "llada", "llada-moe", "rnd1"), r"DreamModel|LLaDA\w*|RND1"),
    _Kind("an audio decoder", ("wavtokenizer-dec",), r"WavTokenizerDec"),
)
_RANK_POOLING = 4
_REMEDY = "Use a decoder-only chat model, an embedding model, or a reranker that was converted whole."


def check_classes(name: str, classes: Iterable[object]) -> None:
    for found in map(str, classes):
        if kind := next((kind for kind in _KINDS if re.fullmatch(kind.classes, found)), None):
            raise _refusal(name, f"{kind.description} ({found})")


def check_header(name: str, header: Header) -> None:
    family = header.architecture
    pooling = header.number(f"{family}.pooling_type")
    for kind in _KINDS:
        if family in kind.families and not pooling:  # some are published as embedders, which do work
            raise _refusal(name, f"{kind.description} ({family})")
    has_head = any(tensor.name.startswith("cls.") for tensor in header.tensors)
    if pooling == _RANK_POOLING and not has_head and header.number("split.count") <= 1:
        raise _refusal(name, "a reranker with no classifier head")


def _refusal(name: str, what: str) -> BadRequestError:
    return BadRequestError(f"{name} is {what}, which Moorage cannot serve.", _REMEDY)
