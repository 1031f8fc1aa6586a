"""What a file in one of Ollama's own layouts needs before llama.cpp can load it."""

from pathlib import Path

from msgspec import Struct

from moorage.sdk import Problem, format_bytes
from moorage.sdk.gguf.header import Header, Scalar
from moorage.sdk.gguf.translation.families import LayoutError, family_of, translate
from moorage.sdk.gguf.translation.writer import data_size

TRANSLATED = "layout_translated"
"""The code of the notice that marks a model which runs from a translated copy."""


class Copy(Struct, frozen=True, kw_only=True):
    """What translating a file will make."""

    family: str
    size_bytes: int
    sees: bool
    loses_vision: bool

    def notices(self) -> list[Problem]:
        size = format_bytes(self.size_bytes)
        translated = Problem(
            code=TRANSLATED,
            message=f"This {self.family} is in Ollama's own layout, so it runs from a copy of {size}.",
            remedy="Its first request makes the copy, and `moorage rm` frees it.",
            severity="notice",
        )
        return [translated, *([text_only(self.family)] if self.loses_vision else [])]


def text_only(family: str) -> Problem:
    return Problem(
        code="vision_unavailable",
        message=f"This {family} runs as text only: llama.cpp cannot use the vision tower in Ollama's file.",
        remedy="For images, get a GGUF with an mmproj file from Hugging Face, or use another model.",
        severity="notice",
    )


def copy_needed(path: Path, header: Header) -> Copy | None:
    """None if the file loads as it is, or with `key_overrides`. Raises `LayoutError` if it never will."""
    if (translation := translate(path, header)) is None:
        return None
    family, main, projector, loses_vision = translation
    if header.architecture != "clip" and main.overrides() is not None:  # a projector takes no overrides
        return None
    size = header.data_offset + sum(map(data_size, filter(None, (main, projector))))
    return Copy(family=family, size_bytes=size, sees=projector is not None, loses_vision=loses_vision)


def key_overrides(path: Path, header: Header) -> dict[str, Scalar]:
    """The keys to override as the file is loaded, where that is all that it needs."""
    translation = translate(path, header)
    return (translation and translation.main.overrides()) or {}


def foreign_layout(header: Header) -> Problem | None:
    """The problem that llama.cpp alone would have with a file that is laid out for Ollama, or None."""
    if (family := family_of(header)) is None or family.only_degrades:
        return None
    return Problem(
        code=LayoutError.code,
        message=f"This {family.name} is in a layout of Ollama's own.",
        remedy="Moorage translates it when it is pulled or first used.",
    )
