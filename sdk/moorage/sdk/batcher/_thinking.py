"""Holds a reply's thinking to its budget."""

import codecs

from moorage.sdk import Control, ThinkingBudget, Tokenizer


class ThinkingLimit:
    """Is shown each token of a reply, and says when the next must be one of the closing tag's."""

    def __init__(self, budget: ThinkingBudget, tokenizer: Tokenizer) -> None:
        self._budget = budget
        self._tokenizer = tokenizer
        self._closing = tokenizer.encode([Control(budget.closing)], add_special=False)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._tokens: list[int] = []
        self._text = ""
        """Before the thinking, all so far; within it, the last few characters."""
        self._opened = not budget.opening
        self._over = False

    def add(self, token: int) -> None:
        if self._over:
            return
        opening, closing = self._budget.opening, self._budget.closing
        self._tokens.append(token)
        text = self._text + self._decoder.decode(self._tokenizer.piece(token))
        if not self._opened:
            text = text.lstrip()
            self._opened = text.startswith(opening)
        self._over = closing in text if self._opened else not opening.startswith(text)
        self._text = text[-len(closing) :] if self._opened else text

    def due(self) -> int | None:
        """The token to write next, if the model may not choose. A character is never cut in two."""
        tokens, closing = self._tokens, self._closing
        if self._over or not self._opened or len(tokens) < self._budget.tokens or self._decoder.getstate()[0]:
            return None
        written = max(
            count for count in range(len(closing)) if not count or tokens[-count:] == closing[:count]
        )
        return closing[written]
