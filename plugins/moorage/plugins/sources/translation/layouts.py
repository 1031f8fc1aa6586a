"""What a file in one of Ollama's own layouts needs before llama.cpp can load it."""

from pathlib import Path

from msgspec import Struct

from moorage.plugins.sources.translation.families import (
    VERSION,
    LayoutError,
    family_of,
    has_layouts,
    translate,
)
from moorage.plugins.sources.translation.writer import data_size
from moorage.sdk import Problem, format_bytes
from moorage.sdk.files import FileCache
from moorage.sdk.gguf import Header, Scalar, read_header, summarize, unreadable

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


class FileLayout(Struct, frozen=True, kw_only=True):
    """At most one field is set. None is, for a file that llama.cpp loads as it is."""

    overrides: dict[str, Scalar] = {}
    """The keys to override as the file is loaded, where that is all that it needs."""
    copy: Copy | None = None
    problem: Problem | None = None
    """Why it will never load."""


def layout_of(path: Path, home: str | None) -> FileLayout:
    """Raise as `read_header` does."""
    summary = summarize(path, home)
    if summary.role == "adapter" or not has_layouts(summary.details.family):
        return FileLayout()
    try:
        return _LAYOUTS.get(path, home)
    except OSError as error:
        raise unreadable(path, error) from error


def is_foreign(header: Header) -> bool:
    """Whether llama.cpp alone would refuse the file, because it is laid out for Ollama."""
    return (family := family_of(header)) is not None and not family.only_degrades


def _read(path: Path) -> FileLayout:
    header = read_header(path)
    try:
        translation = translate(path, header)
    except LayoutError as error:
        return FileLayout(problem=Problem(code=error.code, message=error.cause, remedy=error.remedy))
    if translation is None:
        return FileLayout()
    family, main, projector, loses_vision = translation
    if (
        header.architecture != "clip" and (overrides := main.overrides()) is not None
    ):  # a projector takes none
        return FileLayout(overrides=overrides)
    size = header.data_offset + sum(map(data_size, filter(None, (main, projector))))
    return FileLayout(
        copy=Copy(family=family, size_bytes=size, sees=projector is not None, loses_vision=loses_vision)
    )


_LAYOUTS = FileCache("layouts", VERSION, FileLayout, _read)
