"""Whether the engine will find a model's tokens for filling in the middle: by a key, or by their spelling."""

import re
import struct
from pathlib import Path

from moorage.sdk.gguf._header import Header

_KEYS = ("tokenizer.ggml.fim_suf_token_id", "tokenizer.ggml.suffix_token_id")
SUFFIX_TOKENS = (
    *(
        "<|fim_suffix|>",
        "<fim-suffix>",
        "<fim_suffix>",
        "<\uff5cfim\u2581hole\uff5c>",
        "<SUF>",
        "\u2581<SUF>",
    ),
    *("<|code_suffix|>", "<|suffix|>", "<|plamo:fim_suffix|>"),
)
_STORED = re.compile(
    b"|".join(re.escape(struct.pack("<Q", len(text)) + text) for text in map(str.encode, SUFFIX_TOKENS))
)
"""A whole string of the header: its length, then its bytes."""
_BLOCK, _OVERLAP = 256 * 1024, 64


def fills_in_the_middle(path: Path, header: Header) -> bool:
    if any(key in header.metadata for key in _KEYS):
        return True
    with path.open("rb") as file:
        for start in range(0, header.data_offset, _BLOCK):
            file.seek(start)
            if _STORED.search(file.read(min(_BLOCK + _OVERLAP, header.data_offset - start))):
                return True
    return False
