"""What the batcher asks of an engine. Lengths count tokens, an image's included."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, Protocol

from msgspec import Struct

from moorage.sdk import Floats, Media

Memory = Literal["full", "window", "recurrent"]
"""How a model remembers, and so how far a sequence can be cut back.

`full` keeps every token. `window` keeps at least what the last decode needed, so it can always undo that
decode. `recurrent` keeps a running state, and can go back only to a checkpoint.
"""


class Traits(Struct, frozen=True, kw_only=True):
    """A decoder's limits and costs."""

    sequences: int
    spare_sequences: int = 0
    """How many of them must stay idle. They keep prefixes in the pool, and so spare a copy to RAM."""
    context: int
    """The tokens in the one pool that all sequences share."""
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
    batch_cost: float = 0.0
    """What it adds, on the same scale, to have more than one token at all: a batch takes other kernels."""
    tile: int = 1
    """The kernels work on this many tokens at once, so a batch costs as much as the next multiple of it."""
    measured_costs: tuple[float, ...] = ()
    """The times of decodes of 1, 2, 3... tokens, on the same scale. `token_cost` then prices the rest."""
    reshape_cost: float = 0.0
    """What it adds for a decode to have another size than the last: its graph is built again."""
    rollback: int = 0
    """How many last tokens of a decode `recurrent` memory can undo, if the span had just one besides."""
    streams_weights: bool = False
    """Whether each step that reads a prompt sends weights from RAM to a GPU, however few its tokens."""
    pays_for_idle: bool = False
    """Whether every step works through the whole occupied pool, so that idle prefixes are better in RAM."""

    def needs_checkpoint(self, guesses: int) -> bool:
        """Whether nothing else can take back so many last tokens of a decode."""
        return self.memory == "recurrent" and guesses > self.rollback

    def cost(self, tokens: int) -> float:
        """The time of a decode with logits for each token, as a multiple of the time for one."""
        if measured := self.measured_costs:
            return measured[min(tokens, len(measured)) - 1] + self.token_cost * max(tokens - len(measured), 0)
        if tokens == 1:
            return 1.0
        return 1 + self.batch_cost + self.token_cost * (math.ceil(tokens / self.tile) * self.tile - 1)


class Span(Struct, gc=False):
    """Tokens to append to a sequence. Logits are wanted after each of the last `outputs`."""

    sequence: int
    tokens: Sequence[int]
    outputs: int
    repeatable: bool = False
    """Its reply must be the same each time, so no running timing may decide how it is computed."""


class State(Protocol):
    """A copy of a sequence, in host RAM."""

    @property
    def size(self) -> int:
        """In bytes."""
        ...

    @property
    def floor(self) -> int:
        """The sequence's `Decoder.floor`, once this is restored."""
        ...


class Decoder(Protocol):
    """Numbered sequences over one pool. A `MoorageError` from any method fails the running jobs.

    A method that returns False leaves the sequence that it was to change in any state; it is cleared next.
    """

    @property
    def traits(self) -> Traits: ...

    def decode(self, spans: Sequence[Span]) -> Floats | None:
        """Return the wanted rows of logits in order, or None, with nothing changed, if the pool is too full.

        A sequence has at most one span. The rows may be written to, and last until the next decode.
        """
        ...

    def decode_media(self, sequence: int, media: Media) -> bool:
        """Append an image, whole. Return False if the pool is too full."""
        ...

    def floor(self, sequence: int) -> int:
        """The least length to which the sequence can be cut back now, without a checkpoint."""
        ...

    def rewind(self, sequence: int, length: int, checkpoint: State | None = None) -> bool:
        """Cut the sequence back. Below its floor, that takes a checkpoint of the same `length` tokens."""
        ...

    def fork(self, source: int, target: int, length: int, checkpoint: State | None = None) -> bool:
        """Have the empty `target` share the start of `source` in the pool, on the terms of `rewind`."""
        ...

    def clear(self, sequence: int) -> None: ...

    def save(self, sequence: int, limit: int) -> State | None:
        """Copy the whole sequence, unless that takes more than `limit` bytes."""
        ...

    def checkpoint(self, sequence: int, limit: int) -> State | None:
        """Copy only the part that cannot be cut back, unless that takes more than `limit` bytes."""
        ...

    def restore(self, sequence: int, state: State) -> bool:
        """Fill an empty sequence with what `save` gave. Return False if the pool is too full."""
        ...


class Sampler(Protocol):
    """Chooses one reply's tokens, and remembers them. A `MoorageError` from it fails that job alone."""

    @property
    def repeatable(self) -> bool:
        """Whether the same logits always give the same reply: it is seeded, or greedy."""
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
