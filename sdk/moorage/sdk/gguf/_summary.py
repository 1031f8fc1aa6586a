"""The little that listing needs to know of one file, remembered until the file changes."""

import hashlib
import math
import os
import re
from collections import Counter
from pathlib import Path
from typing import Literal

import msgspec

from moorage.sdk import Capability, ModelDetails
from moorage.sdk.files import FileCache
from moorage.sdk.gguf._header import DamagedError, Header, read_header, unreadable
from moorage.sdk.gguf._infill import fills_in_the_middle
from moorage.sdk.gguf._kinds import QUANTIZATIONS

PROMPTS_KEY = "moorage.prompts"
"""The key of a GGUF's metadata that holds `ModelDetails.prompts`, as a JSON object."""

_VERSION = 9  # raise it whenever a file would be summarised differently
_EMBEDDING_POOLINGS, _RANK_POOLING = (1, 2, 3), 4
_SAMPLES, _SAMPLE_BYTES = 64, 4096
_ARRAY_HEAD_BYTES = 16
_PADDING = re.compile(rb".\x00{7}\[PAD[0-9]+\]", re.DOTALL)
"""A token that a converter adds to round a vocabulary up. A family's sizes differ in how many they have."""

_TEMPLATE_SIGNS: dict[Capability, tuple[str, ...]] = {
    "thinking": ("<think>", "enable_thinking", "reasoning_content", ".Think", "<|channel|>", "[THINK]"),
    "insert": (".Suffix",),
}

Role = Literal["model", "projector", "adapter"]


class Summary(msgspec.Struct, frozen=True, kw_only=True):
    """What a file's header says of it."""

    role: Role
    details: ModelDetails
    fingerprint: str
    """A hash of the header, the size and blocks spread over the weights. Copies of a file share it."""
    shard: int
    """Which of `shards` files this is, from 1."""
    shards: int
    has_template: bool


def summarize(path: Path, home: str | None = None) -> Summary:
    """Raise as `read_header` does. Given Moorage's `home`, the answer also outlives this process."""
    try:
        return _SUMMARIES.get(path, home)
    except OSError as error:
        raise unreadable(path, error) from error


def template_capabilities(template: str) -> list[Capability]:
    return [name for name, signs in _TEMPLATE_SIGNS.items() if any(sign in template for sign in signs)]


def _read(path: Path) -> Summary:
    header = read_header(path)
    return Summary(
        role=_role(header),
        details=ModelDetails(
            format="gguf",
            family=header.architecture,
            parameters=sum(math.prod(tensor.shape) for tensor in header.tensors),
            quantization=_quantization(header),
            context_length=header.number(f"{header.architecture}.context_length"),
            embedding_length=header.number(f"{header.architecture}.embedding_length"),
            capabilities=_capabilities(path, header),
            vocabulary=_vocabulary(path, header),
            prompts=_prompts(path, header),
        ),
        fingerprint=_fingerprint(path, header),
        shard=header.number("split.no") + 1,
        shards=header.number("split.count") or 1,
        has_template="tokenizer.chat_template" in header.metadata,
    )


_SUMMARIES = FileCache("headers", _VERSION, Summary, _read)


def _role(header: Header) -> Role:
    if header.text("general.type") == "adapter":
        return "adapter"
    is_projector = header.architecture == "clip" or header.text("general.type") in ("mmproj", "projector")
    return "projector" if is_projector else "model"


def _quantization(header: Header) -> str:
    if "general.file_type" in header.metadata and header.number("general.file_type") in QUANTIZATIONS:
        return QUANTIZATIONS[header.number("general.file_type")]
    sizes = Counter[str]()
    for tensor in header.tensors:
        sizes[tensor.type] += tensor.size_bytes
    return max(sizes, key=sizes.__getitem__, default="")


def _capabilities(path: Path, header: Header) -> tuple[Capability, ...]:
    pooling = header.number(f"{header.architecture}.pooling_type")
    is_encoder = header.metadata.get(f"{header.architecture}.attention.causal") is False
    has_head = any(tensor.name in ("cls.weight", "cls.output.weight") for tensor in header.tensors)
    if pooling == _RANK_POOLING or (is_encoder and has_head):
        return ("rerank",)
    if pooling in _EMBEDDING_POOLINGS or is_encoder:
        return ("embedding",)
    template = header.text("tokenizer.chat_template") + header.text("tokenizer.chat_template.tool_use")
    infill: list[Capability] = ["insert"] if fills_in_the_middle(path, header) else []
    # A template that knows no tools is lent a generic way to call them.
    return ("completion", "tools", *template_capabilities(template), *infill)


def _prompts(path: Path, header: Header) -> dict[str, str]:
    try:
        return msgspec.json.decode(header.text(PROMPTS_KEY) or "{}", type=dict[str, str])
    except (msgspec.DecodeError, RecursionError) as error:
        cause = f"{path} is damaged: its {PROMPTS_KEY} is not a JSON object of texts."
        raise DamagedError(cause, "Pull or convert it again.") from error


def _vocabulary(path: Path, header: Header) -> str:
    if (span := header.spans.get("tokenizer.ggml.tokens")) is None:
        return ""
    with path.open("rb") as file:
        file.seek(span[0])
        tokens = file.read(span[1])[_ARRAY_HEAD_BYTES:]
    digest = hashlib.sha256(header.text("tokenizer.ggml.model").encode())
    digest.update(_PADDING.sub(b"", tokens))
    return digest.hexdigest()[:16]


def _fingerprint(path: Path, header: Header) -> str:
    with path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        digest = hashlib.sha256(str(size).encode())
        while block := file.read(min(header.data_offset - file.tell(), 256 * 1024)):
            digest.update(block)
        span = max(size - header.data_offset - _SAMPLE_BYTES, 0)
        for sample in range(_SAMPLES):
            file.seek(header.data_offset + span * sample // (_SAMPLES - 1))
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
