"""The neutral stream of a reply.

Warnings that are known early come first, then `Started`, then the reply's pieces. A `Heartbeat` or a
`Warned` may come anywhere. Exactly one `Finished` or `Failed` comes last.
"""

from typing import Literal

from msgspec import Struct

from moorage.core.errors import Failed
from moorage.core.types.placement import UNMEASURED, Placement


class Warned(Struct, frozen=True, tag="warning"):
    """Something was not done as asked. `code` names the cause, by which the log counts it once."""

    code: str
    message: str


class Heartbeat(Struct, frozen=True, tag="heartbeat"):
    """Nothing has happened for a while, but the request is alive: queued, loading or reading its prompt."""


class Started(Struct, frozen=True, kw_only=True, tag="started"):
    """The request was accepted. Whatever fails after this is no fault of the request."""

    placement: Placement = UNMEASURED
    """Core fills this in."""
    prompt_tokens: int = 0


class Logprob(Struct, frozen=True, kw_only=True):
    """A token's log probability, with the likeliest tokens at its position."""

    token: int
    piece: bytes
    logprob: float
    top: tuple["Logprob", ...] = ()


class PromptLogprobs(Struct, frozen=True, tag="prompt_logprobs"):
    """Those of each of the prompt's tokens, before the reply, for a request that asked. Added in 0.3.

    The first token has no context, so its `logprob` means nothing.
    """

    logprobs: tuple[Logprob, ...]


class Text(Struct, frozen=True, tag="text", omit_defaults=True):
    """A piece of the answer."""

    text: str
    logprobs: tuple[Logprob, ...] = ()


class Thinking(Struct, frozen=True, tag="thinking"):
    """A piece of the model's reasoning."""

    text: str


class ToolCallStarted(Struct, frozen=True, kw_only=True, tag="tool_call"):
    """Calls are numbered from 0, and one call's arguments end before the next call starts."""

    index: int
    id: str
    name: str


class ToolArguments(Struct, frozen=True, kw_only=True, tag="tool_arguments"):
    """A piece of a call's arguments. Joined, the pieces are a JSON object."""

    index: int
    text: str


class Usage(Struct, frozen=True, kw_only=True):
    """Counts, and durations in seconds.

    `prompt_tokens` includes `cached_tokens`, and `completion_tokens` includes `reasoning_tokens`.
    """

    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    prompt_seconds: float = 0
    completion_seconds: float = 0
    load_seconds: float = 0
    total_seconds: float = 0
    reasoning_tokens: int = 0
    estimated: bool = False
    """Whether the counts are guesses, because the program that serves the model gave none."""
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0


class Finished(Struct, frozen=True, kw_only=True, tag="finished"):
    """The last event of a reply that ended well."""

    reason: Literal["stop", "length", "tool_calls"]
    usage: Usage
    stop: str | None = None
    """The stop string that ended the reply, if one did."""
    tokens: tuple[int, ...] = ()


Piece = Text | Thinking | ToolCallStarted | ToolArguments
"""The events that carry a reply's content."""
Event = Warned | Heartbeat | Started | PromptLogprobs | Piece | Finished | Failed
"""Anything that a streamed reply may hold."""


class Result(Struct, frozen=True, kw_only=True):
    """The answer to a request that is not streamed."""

    placement: Placement = UNMEASURED
    """Core fills this in."""
    usage: Usage = Usage()
    warnings: tuple[Warned, ...] = ()


class Embeddings(Result, frozen=True, kw_only=True, tag="embeddings"):
    """The answer to an `EmbedRequest`."""

    vectors: tuple[bytes, ...]
    """One for each input, as little-endian float32. Every number is finite."""


class Scores(Result, frozen=True, kw_only=True, tag="scores"):
    """The answer to a `RerankRequest`."""

    scores: tuple[float, ...]
    """One for each document, in the order given; higher is more relevant."""
    are_logits: bool = False
    """Whether they are known to be logits, which a sigmoid makes into probabilities."""


class Tokens(Result, frozen=True, kw_only=True, tag="tokens"):
    """The answer to a request to tokenize, to detokenize, or (in `usage`) to count."""

    tokens: tuple[int, ...] = ()
    text: str = ""
    pieces: tuple[bytes, ...] = ()
    """Each token's bytes, if they were asked for."""
