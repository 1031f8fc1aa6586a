"""Replies that must match a grammar, by llguidance's token masks."""

from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from moorage.sdk import BadRequestError, Floats, Plain, Tokenizer

_CACHED_GRAMMARS = 32
_SPECIAL = b"\xff"
"""Marks for llguidance a token that no text can spell."""
_DUMMY_PREFIX = "\x02"
"""A character that merges with nothing, and absorbs the space that some tokenizers put before a text."""
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_BIASES = np.where(_BITS, 0, -np.inf).astype(np.float32)
"""For each byte of a mask, what to add to its eight logits."""
_LIMITS = LLParserLimits(
    max_items_in_row=20_000,
    step_max_items=500_000,
    initial_lexer_fuel=10_000_000,
    step_lexer_fuel=2_000_000,
    verbose_errors=False,  # A verbose error quotes the reply, and is logged.
)
"""Ten times llguidance's own, which an agent's tools and some real schemas exceed."""


class Constraint:
    """One reply's state in its grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped()

    def mask(self, logits: Floats) -> None:
        """Rule out every token that the grammar does not allow next."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        logits += _BIASES.take(bits, axis=0).ravel()[: len(logits)]

    def accept(self, token: int) -> bool:
        """Move past `token` if the grammar allows it, in whichever way it splits the text."""
        accepted = self._matcher.try_consume_tokens([token])
        self._check()
        return bool(accepted)

    def require(self, token: int) -> None:
        """Move past a token that `mask` has allowed."""
        self._matcher.consume_token(token)
        self._check()

    def fast_forward(self, limit: int) -> list[int]:
        if self.complete:
            return []
        tokens = self._matcher.compute_ff_tokens()[:limit]
        self._matcher.consume_tokens(tokens)
        self._check()
        return tokens

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _unusable(self._matcher)


class Grammars:
    """Compiles grammars for one vocabulary, and keeps the latest. Any thread may use it.

    Indexing the vocabulary takes up to a second.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        ends = sorted(tokenizer.vocabulary.ends)
        if not ends:
            raise BadRequestError(
                "This model has no token that ends a reply.", "Ask without a format or tools."
            )
        self._tokenizer = LLTokenizer(TokenizerWrapper(_GuidanceTokenizer(tokenizer)), eos_token=ends)
        self._compiled = lru_cache(_CACHED_GRAMMARS)(self._compile)

    def constraint(self, grammar: str) -> Constraint:
        """Raise `BadRequestError` for a grammar that is malformed, or too large."""
        return Constraint(self._compiled(grammar).deep_copy())

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(
            self._tokenizer, LLMatcher.grammar_from_lark(grammar), log_level=0, limits=_LIMITS
        )
        if matcher.is_error():
            raise _unusable(matcher)
        return matcher


class _GuidanceTokenizer:
    """A tokenizer, in the shape that llguidance asks for."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        vocabulary = tokenizer.vocabulary
        self._tokenizer = tokenizer
        self.eos_token_id = min(vocabulary.ends)
        self.tokens = [tokenizer.piece(token) for token in range(vocabulary.size)]
        for token in {*vocabulary.controls.values(), *vocabulary.ends}:
            self.tokens[token] = _SPECIAL + self.tokens[token]
        self._by_byte = {piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """Tokens that spell exactly `text`, as they would in the middle of a reply."""
        for prefix in ("", _DUMMY_PREFIX):
            tokens = self._tokenizer.encode(
                [Plain(prefix + text.decode(errors="replace"))], add_special=False
            )
            spelled = b""
            for start in reversed(range(len(tokens))):
                spelled = self.tokens[tokens[start]] + spelled
                if spelled == text:
                    return tokens[start:]
        return [self._by_byte[byte] for byte in text if byte in self._by_byte]


def _unusable(matcher: LLMatcher) -> BadRequestError:
    reason = matcher.get_error().strip().partition("\n")[0]
    return BadRequestError(f"The reply's format cannot be enforced: {reason}.", "Simplify the schema.")
