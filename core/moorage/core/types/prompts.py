"""From a request to tokens and back: segments, tokenizers, chat formats and reply parsers."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

from moorage.core.types.events import Piece, Warned
from moorage.core.types.requests import Chat, Completion, Image, JsonFormat


class Plain(Struct, frozen=True):
    """Text that stays text, even where it spells a control token."""

    text: str
    literal: bool = False
    """Set where `text` spells one of the vocabulary's `added` tokens, and must not become that either."""


class Control(Struct, frozen=True):
    """Trusted text, such as a template's own: the spelling of a control token becomes that token."""

    text: str


Segment = Plain | Control | Image
"""One part of a rendered prompt."""


class Vocabulary(Struct, frozen=True, kw_only=True):
    """Special tokens are given by their spelling, which is empty where the model has none."""

    size: int
    controls: dict[str, int] = {}
    """Tokens that only a `Control` segment can produce."""
    added: dict[str, int] = {}
    """Other tokens that are matched whole before the text is split, as `<think>` often is."""
    ends: frozenset[int] = frozenset()
    """Tokens that end a reply."""
    bos: str = ""
    eos: str = ""
    infill: tuple[str, str, str] | None = None
    """The prefix, suffix and middle markers, if the model can fill in the middle."""
    repository: str = ""
    file_separator: str = ""
    """The markers that open a repository and each of its files, in a prompt for filling in the middle."""


class Tokenizer(Protocol):
    """Called from several threads at once.

    It may also have `encode_cached(segments, *, add_special, scope)`, which is then used for a prompt that
    may be cached. It gives what `encode` would, and may reuse only work that was done for the same `scope`.
    """

    @property
    def vocabulary(self) -> Vocabulary: ...

    def encode(self, segments: Sequence[Plain | Control], *, add_special: bool) -> list[int]:
        """Tokenize the segments as one text: their borders split no token.

        `add_special` adds what the model expects around a whole input, such as BOS, unless it is there.
        """
        ...

    def decode(self, tokens: Sequence[int]) -> str: ...

    def piece(self, token: int) -> bytes:
        """The bytes that a token adds to a reply; for a control token, its spelling."""
        ...


class ReplyParser(Protocol):
    """Splits one reply into text, thinking and tool calls. It runs on the decode thread: keep it quick."""

    def feed(self, text: str) -> Sequence[Piece | Warned]: ...

    def finish(self) -> Sequence[Piece | Warned]:
        """Give up whatever was held back.

        If the parser has a method `cut_short()`, that is called instead for a reply that met the token limit,
        so that it need not take the last words for the model's decision. Added in 0.3.
        """
        ...


class ThinkingBudget(Struct, frozen=True, kw_only=True):
    """A reply that is still thinking after `tokens` tokens is made to write `closing`."""

    tokens: int
    opening: str
    """A reply thinks if it begins so, white space aside. Empty where the prompt has opened the thinking."""
    closing: str


class Rendered(Struct, frozen=True, kw_only=True):
    """A request, ready to be tokenized."""

    segments: tuple[Segment, ...]
    grammar: str | None = None
    """What the reply must match, in the Lark dialect that `docs/hooks.md` describes."""
    parser: ReplyParser | None = None
    """None passes the reply on as text."""
    markers: frozenset[str] = frozenset()
    """Control tokens that the parser needs to see. Others are left out of the reply."""
    stop: tuple[str, ...] = ()
    warnings: tuple[Warned, ...] = ()
    thinking_budget: ThinkingBudget | None = None
    fallback: "Rendered | None" = None
    """The same prompt, for an engine that refuses a grammar which the request can do without."""


class ChatFormat(Protocol):
    """Called from several threads at once, never the decode thread."""

    def render(self, source: Chat | Completion, reply_format: JsonFormat | None) -> Rendered:
        """Raise `BadRequestError` for what the model's template or the grammar cannot do."""
        ...
