"""GGUF files, read by their headers alone: quickly, in bounded memory, and without numpy."""

from moorage.sdk.gguf.header import (
    DamagedError,
    Header,
    IncompleteError,
    LongArray,
    Tensor,
    Value,
    parse_header,
    read_header,
)
from moorage.sdk.gguf.kinds import QUANTIZATIONS
from moorage.sdk.gguf.layouts import foreign_layout
from moorage.sdk.gguf.models import describe, unusable
from moorage.sdk.gguf.shards import Shard, shards_of
from moorage.sdk.gguf.summary import Summary, summarize

__all__ = [
    "QUANTIZATIONS",
    "DamagedError",
    "Header",
    "IncompleteError",
    "LongArray",
    "Shard",
    "Summary",
    "Tensor",
    "Value",
    "describe",
    "foreign_layout",
    "parse_header",
    "read_header",
    "shards_of",
    "summarize",
    "unusable",
]
