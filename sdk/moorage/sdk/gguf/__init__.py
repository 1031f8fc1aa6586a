"""GGUF files, read by their headers alone: quickly, in bounded memory, and without numpy."""

from moorage.sdk.gguf._header import (
    ARRAY,
    SCALARS,
    STRING,
    DamagedError,
    Header,
    IncompleteError,
    LongArray,
    Scalar,
    Tensor,
    parse_header,
    read_header,
    unreadable,
)
from moorage.sdk.gguf._kinds import TENSOR_TYPES
from moorage.sdk.gguf._models import describe, unusable
from moorage.sdk.gguf._shards import Shard, shards_of
from moorage.sdk.gguf._summary import Summary, summarize

__all__ = [
    "ARRAY",
    "SCALARS",
    "STRING",
    "TENSOR_TYPES",
    "DamagedError",
    "Header",
    "IncompleteError",
    "LongArray",
    "Scalar",
    "Shard",
    "Summary",
    "Tensor",
    "describe",
    "parse_header",
    "read_header",
    "shards_of",
    "summarize",
    "unreadable",
    "unusable",
]
