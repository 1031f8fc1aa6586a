"""GGUF files, read by their headers alone: quickly, in bounded memory, and without numpy."""

from moorage.sdk.gguf._header import (
    DamagedError,
    Header,
    IncompleteError,
    LongArray,
    Scalar,
    Tensor,
    read_header,
    unreadable,
)
from moorage.sdk.gguf._kinds import TENSOR_TYPES, ValueType
from moorage.sdk.gguf._models import describe, unusable
from moorage.sdk.gguf._shards import Shard, shards_of
from moorage.sdk.gguf._summary import PROMPTS_KEY, Summary, summarize

__all__ = [
    "PROMPTS_KEY",
    "TENSOR_TYPES",
    "DamagedError",
    "Header",
    "IncompleteError",
    "LongArray",
    "Scalar",
    "Shard",
    "Summary",
    "Tensor",
    "ValueType",
    "describe",
    "read_header",
    "shards_of",
    "summarize",
    "unreadable",
    "unusable",
]
