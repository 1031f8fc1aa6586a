"""What the batcher asks of an engine. Lengths count tokens, an image's included."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol

from msgspec import Struct

from moorage.sdk import Adapters, Floats, Media

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Memory = Literal["full", "window", "recurrent"]
"""The kind of memory that a model has, which decides how far a sequence can be rolled back.

`full` is a KV cache of every token. `window` is a sliding window, which keeps at least what the last decode
needed, so that decode can always be undone. `recurrent` is a running state, which can go back only to a
checkpoint.
"""


class Traits(Struct, frozen=True, kw_only=True):
    """A decoder's limits and costs."""

    sequences: int
    spare_sequences: int = 0
    """How many of them are beyond `parallel`. They hold idle prefixes, paused jobs and background work."""
    context: int
    """The cells of the unified KV cache, which all sequences share. A token takes one cell."""
    batch: int
    """The most tokens in one decode."""
    outputs: int
    """The most rows of logits from one decode."""
    vocabulary: int
    memory: Memory = "full"
    step_cost: float = 1.0
    """The time to decode one token. Only a draft model's differs from 1: it is relative to its target's."""
    token_cost: float = 0.25
    """The time that each further token adds to a decode, as a share of the first's."""
    measured_costs: tuple[float, ...] = ()
    """The times of decodes of 1, 2, 3... tokens, on the same scale. `token_cost` extends the curve."""
    reshape_cost: float = 0.0
    """The time to rebuild the graph, when a decode has another size than the one before it."""
    rollback: int = 0
    """How many draft tokens `recurrent` memory can roll back, in a span that has one other token. A step with
    drafts then has spans of one length: llama.cpp splits others into several passes, and a later pass may
    move a finished sequence's state away from its snapshots."""
    streams_weights: bool = False
    """Whether each prefill step sends weights from RAM to a GPU, however few its tokens."""
    pays_for_idle: bool = False
    """Whether every step reads all occupied cells, so that idle prefixes are better kept in RAM."""
    batch_invariant: bool = False
    """Whether a token's logits are the same to the bit in any batch, so that no draft can change a reply."""

    @property
    def background_slots(self) -> int:
        """For `LoadedModel.background_slots`. If the spare sequences are enough, the others stay free."""
        return max(self.sequences - self.spare_sequences, self.spare_sequences)

    def needs_checkpoint(self, draft_tokens: int) -> bool:
        """Whether rolling back this many draft tokens takes a checkpoint."""
        return self.memory == "recurrent" and draft_tokens > self.rollback

    def cost(self, tokens: int) -> float:
        """The time of a decode with logits for each token, as a multiple of the time for one."""
        if measured := self.measured_costs:
            return measured[min(tokens, len(measured)) - 1] + self.token_cost * max(tokens - len(measured), 0)
        return 1 + self.token_cost * (tokens - 1)


class Span(Struct, gc=False):
    """Tokens to append to a sequence. Logits are wanted after each of the last `outputs`."""

    sequence: int
    tokens: Sequence[int]
    outputs: int
    repeatable: bool = False
    """Whether the reply must be the same each time, so that no live timing may choose its kernels."""


class State(Protocol):
    """A copy of a sequence, in host RAM."""

    @property
    def size(self) -> int:
        """In bytes."""
        ...

    @property
    def min_length(self) -> int:
        """The sequence's `Decoder.min_length`, once this is restored."""
        ...


class Decoder(Protocol):
    """Numbered sequences in one KV cache. A `MoorageError` from any method fails the running jobs.

    A method that returns False may leave its sequence in any state: the batcher clears it next.
    """

    @property
    def traits(self) -> Traits: ...

    def decode(self, spans: Sequence[Span]) -> Floats | None:
        """Return the wanted rows of logits in order; or None, with nothing changed, if the cache is full.

        A sequence has at most one span. The rows may be written to, and last until the next decode.
        """
        ...

    def decode_media(self, sequence: int, media: Media) -> bool:
        """Append a whole image. Return False if the KV cache is too full."""
        ...

    def use_adapters(self, adapters: Adapters) -> None:
        """Apply these to every decode from now on. Called only once a job has had any. Added in 0.3."""

    def erase(self) -> None:
        """Zero the KV cache's memory, once adapters have given NaN. Every sequence is empty. Added in 0.3."""

    def min_length(self, sequence: int) -> int:
        """The shortest length to which the sequence can be rolled back now, without a checkpoint."""
        ...

    def rewind(self, sequence: int, length: int, checkpoint: State | None = None) -> bool:
        """Roll the sequence back. Below `min_length`, that takes a checkpoint of exactly `length` tokens."""
        ...

    def fork(self, source: int, target: int, length: int, checkpoint: State | None = None) -> bool:
        """Have the empty `target` share the first `length` cells of `source`, on the terms of `rewind`."""
        ...

    def clear(self, sequence: int) -> None: ...

    def save(self, sequence: int, limit: int) -> State | None:
        """Copy the whole sequence, unless that takes more than `limit` bytes."""
        ...

    def checkpoint(self, sequence: int, limit: int) -> State | None:
        """Copy only the state that cannot be rolled back, unless that takes more than `limit` bytes."""
        ...

    def restore(self, sequence: int, state: State) -> bool:
        """Fill an empty sequence with what `save` gave. Return False if the KV cache is too full."""
        ...


class GumbelDraw(Protocol):
    """A draw that adds noise to the logits of a shortlist, and takes the highest sum (the Gumbel-max trick).

    The noise depends only on the reply's seed, the position and the token. A draft that adds the same noise
    to similar logits mostly picks the same token, while the reply stays what it would be with no draft.
    """

    @property
    def last_shortlist(self) -> NDArray[np.integer[Any]]:
        """The tokens from which the latest was drawn, with the likeliest first."""
        ...

    def shortlist(self, logits: Floats) -> NDArray[np.integer[Any]]:
        """The tokens that top-k, top-p and the like would leave of this row."""
        ...

    def noise(self, tokens: NDArray[np.integer[Any]], ahead: int) -> Floats:
        """What will be added to these tokens' logits, in the draw that is `ahead` places after the next."""
        ...


class Sampler(Protocol):
    """Chooses one reply's tokens, and remembers them. A `MoorageError` from it fails that job alone."""

    @property
    def repeatable(self) -> bool:
        """Whether the same logits always give the same reply: it is seeded, or greedy."""
        ...

    @property
    def gumbel(self) -> GumbelDraw | None:
        """None if it is greedy, or draws in another way. Drafts then propose the likeliest tokens."""
        ...

    @property
    def complete(self) -> bool:
        """Whether the grammar allows nothing more."""
        ...

    def sample(self, logits: Floats) -> int:
        """Choose the next token. It may overwrite `logits`."""
        ...

    def fast_forward(self, limit: int) -> Sequence[int]:
        """Take up to `limit` next tokens that the grammar leaves no choice about."""
        ...
