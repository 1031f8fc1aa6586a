"""Holds a reply's thinking to its budget."""

import codecs

from moorage.sdk import Control, ThinkingBudget, Tokenizer


class ThinkingLimit:
    """Follows a reply token by token, and forces the closing tag once the thinking budget is spent."""

    def __init__(self, budget: ThinkingBudget, tokenizer: Tokenizer) -> None:
        self._budget = budget
        self._tokenizer = tokenizer
        self._closing = tokenizer.encode([Control(budget.closing)], add_special=False)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._tokens: list[int] = []
        self._text = ""
        """Before the thinking opens, the whole reply; after that, its last few characters."""
        self._opened = not budget.opening
        self._finished = False

    def add(self, token: int) -> None:
        if self._finished:
            return
        opening, closing = self._budget.opening, self._budget.closing
        self._tokens.append(token)
        text = self._text + self._decoder.decode(self._tokenizer.piece(token))
        if not self._opened:
            text = text.lstrip()
            self._opened = text.startswith(opening)
        self._finished = closing in text if self._opened else not opening.startswith(text)
        self._text = text[-len(closing) :] if self._opened else text

    def forced_token(self) -> int | None:
        """The next token, or None if the model may choose. A character is never cut in two."""
        tokens, closing = self._tokens, self._closing
        if (
            self._finished
            or not self._opened
            or len(tokens) < self._budget.tokens
            or self._decoder.getstate()[0]
        ):
            return None
        written = max(
            count for count in range(len(closing)) if not count or tokens[-count:] == closing[:count]
        )
        return closing[written]
