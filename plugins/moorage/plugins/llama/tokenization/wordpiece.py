"""BERT's WordPiece tokenizer.

The engine's own drops every spacing mark with the accents, which makes one word of many in Indic scripts,
and keeps only the first letter of each Korean syllable.
"""

import re
import unicodedata
from collections.abc import Mapping
from functools import lru_cache

_WORD_START = "\u2581"
"""GGUF marks the pieces that begin a word, where BERT marks those that continue one."""
_LONGEST_WORD = 100
_IDEOGRAPH = re.compile(
    "[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff"
    "\U00020000-\U0002a6df\U0002a700-\U0002b81f\U0002b920-\U0002ceaf\U0002f800-\U0002fa1f]"
)


class WordPiece:
    def __init__(
        self, pieces: Mapping[str, int], unknown: int, *, lowercase: bool, strip_accents: bool
    ) -> None:
        self._pieces, self._unknown, self._strip_accents = pieces, unknown, strip_accents
        self._characters = _Normalizer(lowercase=lowercase, strip_accents=strip_accents)
        self._encode_word = lru_cache(maxsize=2**14)(self._longest_pieces)

    def encode(self, text: str) -> list[int]:
        if self._strip_accents:
            text = unicodedata.normalize("NFD", text)
        words = text.translate(self._characters).split(" ")
        return [
            token
            for word in words
            if word
            for token in (self._encode_word(word) if len(word) <= _LONGEST_WORD else (self._unknown,))
        ]

    def _longest_pieces(self, word: str) -> tuple[int, ...]:
        tokens, rest, start = [], word, _WORD_START
        while rest:
            length = next((n for n in range(len(rest), 0, -1) if start + rest[:n] in self._pieces), 0)
            if not length:
                return (self._unknown,)
            tokens.append(self._pieces[start + rest[:length]])
            rest, start = rest[length:], ""
        return tuple(tokens)


class _Normalizer(dict[int, str]):
    """A table for `str.translate`, filled as characters are met. It puts spaces between words."""

    def __init__(self, *, lowercase: bool, strip_accents: bool) -> None:
        self._lowercase, self._strip_accents = lowercase, strip_accents

    def __missing__(self, code: int) -> str:
        character = chr(code)
        category = unicodedata.category(character)
        if character in "\t\n\r" or category.startswith("Z"):
            normal = " "
        elif (
            category in ("Cc", "Cf", "Co")
            or character == "\ufffd"
            or (self._strip_accents and category == "Mn")
        ):
            normal = ""
        elif (
            category.startswith("P")
            or (code < 128 and not character.isalnum())
            or _IDEOGRAPH.match(character)
        ):
            normal = f" {character} "
        else:
            normal = character.lower() if self._lowercase else character
        if category != "Cn":  # unassigned ones could fill the table with a million entries
            self[code] = normal
        return normal
