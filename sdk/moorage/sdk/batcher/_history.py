"""Text that the model has read or written, indexed so that the longest matching suffix is found quickly."""

from array import array
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from moorage.sdk.batcher._acceptance import AcceptanceRates

SEPARATOR = -1
"""Stands between two requests, and for each token of an image. It is never drafted."""

_NGRAM_SIZES = (1, 2, 3, 5, 8, 16)
_LONGEST = _NGRAM_SIZES[-1]
_LONGEST_COMPARED = 48
_MULTIPLIER, _MODULUS = 1_000_003, 2**31 - 1
_SLOTS_PER_TOKEN = 8
_FEW = 8
"""Up to this many new tokens are quicker to index one by one than with numpy."""

_SCOPE_TOKENS = 65_536
_TOTAL_TOKENS = 2 * _SCOPE_TOKENS
"""With its index and its alternatives, a token takes 70 to 300 bytes."""
_MOST_SCOPES = 256


class Match(NamedTuple):
    corpus: "Corpus"
    position: int
    """Of the token that followed the matching suffix."""
    length: int


class Corpus:
    """A hash table gives the latest occurrence of each n-gram. A collision costs only a shorter match."""

    def __init__(self, tokens: Sequence[int] = ()) -> None:
        self.tokens = [SEPARATOR] * _LONGEST
        self.alternatives: dict[int, bytes] = {}
        """By position, the likeliest tokens from which a sampled one was drawn, packed."""
        self._table = array("i", [0])
        self.extend(tokens)

    def extend(self, new: Sequence[int]) -> None:
        tokens, start = self.tokens, len(self.tokens)
        tokens += new
        if len(self._table) < _SLOTS_PER_TOKEN * len(tokens):
            self._table, start = array("i", [0]) * (2 * _SLOTS_PER_TOKEN * len(tokens) + 1), _LONGEST
        table = self._table
        if len(tokens) - start <= _FEW:
            for position in range(start, len(tokens)):
                for key in ngram_keys(tokens[position - _LONGEST : position]):
                    table[key % len(table)] = position
        else:
            block = np.array(tokens[start - _LONGEST : -1], np.int64)
            columns = np.lib.stride_tricks.sliding_window_view(block, len(tokens) - start)
            for keys in ngram_keys(columns):
                np.frombuffer(table, np.int32)[keys % len(table)] = np.arange(start, len(tokens))

    def append(self, other: "Corpus", start: int) -> None:
        """Add what `other` has from the position `start` on, as a text of its own."""
        shift = len(self.tokens) + 1 - start
        self.alternatives |= {at + shift: packed for at, packed in other.alternatives.items() if at >= start}
        self.extend([SEPARATOR, *other.tokens[start:]])

    def find(self, context: list[int], keys: Sequence[int]) -> Match | None:
        """Where the longest suffix of `context` last occurred. `keys` are the context's `ngram_keys`."""
        tokens, table = self.tokens, self._table
        for size, key in zip(reversed(_NGRAM_SIZES), reversed(keys), strict=True):
            position = table[key % len(table)]
            if position and tokens[position - size : position] == context[-size:]:
                most = min(_LONGEST_COMPARED, position, len(context))
                while size < most and tokens[position - size - 1] == context[-size - 1]:
                    size += 1
                return Match(self, position, size)
        return None


def ngram_keys(context: Any) -> list[Any]:
    """The hashes of the context's suffixes, shortest first. Its items are tokens, or arrays of tokens."""
    keys, key = [], 1
    for size in range(1, _LONGEST + 1):
        key = (key * _MULTIPLIER + context[-size]) % _MODULUS
        if size in _NGRAM_SIZES:
            keys.append(key)
    return keys


class ScopeHistory:
    """What one scope's earlier requests have taught."""

    def __init__(self) -> None:
        self.corpus = Corpus()
        self.greedy, self.sampled = AcceptanceRates(), AcceptanceRates()


class _Saved(msgspec.Struct):
    tokens: list[int]
    alternatives: dict[int, bytes]


class DraftHistory:
    """The latest prompts and replies of each scope. No scope's text is ever drafted for another."""

    def __init__(self) -> None:
        self._scopes: dict[str, ScopeHistory] = {}

    def of(self, scope: str) -> ScopeHistory:
        """The scope's history, which is now the most recently used."""
        history = self._scopes.pop(scope) if scope in self._scopes else ScopeHistory()
        self._scopes[scope] = history
        if len(self._scopes) > _MOST_SCOPES:
            del self._scopes[next(iter(self._scopes))]
        return history

    def add(self, scope: str, text: Corpus, start: int) -> None:
        history, kept = self.of(scope), _SCOPE_TOKENS // 2
        history.corpus.append(text, max(start, len(text.tokens) - kept))
        if len((full := history.corpus).tokens) > _SCOPE_TOKENS:
            history.corpus = Corpus()
            history.corpus.append(full, len(full.tokens) - kept)
        self._trim()

    def save(self) -> Iterator[tuple[str, bytes]]:
        """Each scope, with bytes for `restore`."""
        for scope, history in self._scopes.items():
            if len(history.corpus.tokens) > _LONGEST:
                yield (
                    scope,
                    msgspec.msgpack.encode(_Saved(history.corpus.tokens, history.corpus.alternatives)),
                )

    def restore(self, scope: str, data: bytes) -> None:
        saved, history = msgspec.msgpack.decode(data, type=_Saved), self.of(scope)
        history.corpus = Corpus(saved.tokens[_LONGEST:])
        history.corpus.alternatives = saved.alternatives
        self._trim()

    def _trim(self) -> None:
        while sum(len(each.corpus.tokens) for each in self._scopes.values()) > _TOTAL_TOKENS:
            del self._scopes[next(iter(self._scopes))]
