"""What a new model is to be made of, whether a Modelfile or /api/create asked for it."""

import difflib
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from moorage.plugins.sources.library.finding import looks_like_path
from moorage.plugins.sources.library.modelfile import Instruction, ModelfileError, parse
from moorage.plugins.sources.translation.renderers import RENDERERS
from moorage.sdk import BadRequestError, MoorageError, Options
from moorage.sdk.config import parse_count
from moorage.sdk.files import decode_text
from moorage.sdk.gguf import shards_of, unreadable
from moorage.sdk.store import MAX_TEXT_BYTES, StoredMessage, read_options

_OLLAMA_ONLY_PARAMETERS = (
    *("num_keep", "main_gpu", "use_mmap", "use_mlock", "low_vram", "f16_kv", "logits_all", "vocab_only"),
    *("numa", "penalize_newline", "tfs_z", "num_gqa", "rope_frequency_base", "rope_frequency_scale"),
    "draft_num_predict",
)
NOT_HONOURED = {
    "RENDERER": "Moorage has no template for that renderer, so the model's own is used.",
    "PARSER": "Replies are parsed as the model's template implies.",
    "REQUIRES": "It names a version of Ollama.",
}


class ModelSpec(Struct, kw_only=True):
    """What is None or empty is taken from the base."""

    base: str | None = None
    files: dict[str, Path] = {}
    """In place of a base: GGUF weights and a projector, or a checkpoint, by the names that they came with."""
    adapters: dict[str, Path] = {}
    draft: dict[str, Path] = {}
    template: str | None = None
    renderer: str | None = None
    system: str | None = None
    licenses: list[str] = []
    options: Options = Options()
    messages: list[StoredMessage] = []
    quantization: str | None = None
    warnings: list[str] = []

    def set_parameters(self, parameters: Mapping[str, Any]) -> None:
        options, faults = read_options(parameters)
        for name, fault in faults.items():
            if name in _OLLAMA_ONLY_PARAMETERS:
                self.warnings.append(f'The parameter "{name}" is left out: {fault}.')
            elif name in Options.__struct_fields__:
                raise BadRequestError(f'The parameter "{name}" cannot be set: {fault}.', "Correct its value.")
            else:
                near = difflib.get_close_matches(name[:40], Options.__struct_fields__, n=1, cutoff=0)[0]
                raise BadRequestError(f"There is no parameter {name!r:.40}.", f'Did you mean "{near}"?')
        self.options = options.over(self.options)
        for stop in options.stop or ():
            message = (
                f'The stop string "{stop:.40}" is taken as it is written, with its backslash. '
                "For a line break, put a real one between the quotes."
            )
            if re.search(r"\\[nrt]", stop) and message not in self.warnings:
                self.warnings.append(message)


def read_modelfile(path: Path) -> ModelSpec:
    """Paths in it start at its own folder. Errors name the file and the line."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise unreadable(path, error) from error
    if data.startswith(b"GGUF") or len(data) > MAX_TEXT_BYTES:
        raise BadRequestError(f"{path} is not a Modelfile.", f"Write one, with the line `FROM {path}`.")
    try:
        return _Reader(path.absolute().parent).read(parse(decode_text(data)))
    except BadRequestError as error:
        raise ModelfileError(f"{path}: {error.cause}", error.remedy, **error.details) from error


class _Reader:
    def __init__(self, folder: Path) -> None:
        self._folder, self._spec = folder, ModelSpec()
        self._seen: dict[tuple[str, str], int] = {}

    def read(self, instructions: list[Instruction]) -> ModelSpec:
        for instruction in instructions:
            self._note_repeat(instruction)
            try:
                self._apply(instruction)
            except MoorageError as error:
                raise ModelfileError.at(instruction.line, error.cause, error.remedy) from error
        if self._spec.base is None and not self._spec.files:
            raise BadRequestError("it has no FROM line.", "Add one that names a model or a GGUF file.")
        return self._spec

    def _apply(self, instruction: Instruction) -> None:
        spec, (line, word, key, value) = self._spec, instruction
        match word:
            case "FROM":
                self._from(value)
            case "ADAPTER":
                spec.adapters |= self._adapter_files(value)
            case "DRAFT":
                spec.draft = self._files(value)
            case "TEMPLATE":
                spec.template = value
            case "RENDERER" if value in RENDERERS:
                spec.renderer = value
            case "SYSTEM":
                spec.system = value
            case "LICENSE":
                spec.licenses.append(value)
            case "MESSAGE":
                spec.messages.append(_message(key, value))
            case "PARAMETER":
                stops = [*(spec.options.stop or ()), value]
                spec.set_parameters({key: stops if key == "stop" else _number(value)})
            case _:
                spec.warnings.append(f"{word}, on line {line}, has no effect. {NOT_HONOURED[word]}")

    def _from(self, value: str) -> None:
        spec = self._spec
        is_file = looks_like_path(value) or "\\" in value or os.path.exists(self._path(value))  # noqa: PTH110
        if spec.base is not None or (spec.files and not is_file):
            raise BadRequestError(
                "There is a FROM already.", "Only files, such as a projector, can be added."
            )
        if is_file:
            spec.files |= self._files(value)
        else:
            spec.base = value

    def _adapter_files(self, value: str) -> dict[str, Path]:
        from moorage.plugins.sources.convert.checkpoint import PEFT_CONFIG, PEFT_WEIGHTS

        path = self._path(value)
        folder = path.parent if path.name == PEFT_WEIGHTS else path
        if not os.path.exists(folder / PEFT_CONFIG):  # noqa: PTH110
            return self._files(value)
        if not (folder / PEFT_WEIGHTS).exists():
            raise BadRequestError(f"{folder} has no {PEFT_WEIGHTS}.", "Save it with safe_serialization=True.")
        return {str(folder / name): folder / name for name in (PEFT_WEIGHTS, PEFT_CONFIG)}

    def _files(self, value: str) -> dict[str, Path]:
        from moorage.plugins.sources.convert.external.converter import is_data

        path = self._path(value)
        try:
            if not path.is_dir():
                return {str(shard): shard for shard in shards_of(path) if shard.stat()}
            inside = {
                file.relative_to(path).as_posix(): file for file in (*path.glob("*"), *path.glob("*/*"))
            }
        except OSError as error:
            raise unreadable(error.filename or path, error) from error
        is_checkpoint = any(name.endswith(".safetensors") for name in inside)
        wanted = is_data if is_checkpoint else lambda name: "/" not in name and name.endswith(".gguf")
        if files := {name: file for name, file in sorted(inside.items()) if wanted(name)}:
            return files
        raise BadRequestError(f"{path} has no GGUF file and no model.safetensors.", "Name a GGUF file.")

    def _path(self, value: str) -> Path:
        """A Modelfile that was written on Windows works elsewhere."""
        spelt = os.path.expanduser(value.replace("\\", os.sep).replace("\0", "?"))  # noqa: PTH111
        path = self._folder / spelt
        # The model must not depend on a folder that the path only passes through, such as the Modelfile's.
        return Path(os.path.realpath(path.parent), path.name) if ".." in path.parts else path

    def _note_repeat(self, instruction: Instruction) -> None:
        line, word, key, _ = instruction
        if word in ("TEMPLATE", "SYSTEM", "DRAFT") or (word == "PARAMETER" and key != "stop"):
            if earlier := self._seen.get((word, key)):
                what = f"{word} {key}".strip()
                self._spec.warnings.append(f"{what}, on line {line}, replaces the one on line {earlier}.")
            self._seen[word, key] = line


def _message(role: str, content: str) -> StoredMessage:
    match role:
        case "system" | "user" | "assistant":
            return StoredMessage(role, content)
    raise BadRequestError(f"{role!r:.40} is not a role.", "Use system, user or assistant.")


def _number(text: str) -> int | float | str:
    """As people spell one, `.7` and `8k` included; anything else is left to be refused by name."""
    readers: list[Callable[[str], int | float]] = (
        [parse_count] if text.lower().endswith("k") else [int, float]
    )
    for kind in readers:
        try:
            return kind(text.replace("\u2212", "-"))
        except (ValueError, MoorageError):
            continue
    return text
