"""The batcher's `Decoder`, on a llama.cpp context and its KV cache."""

from __future__ import annotations

import ctypes
import mmap
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from moorage.plugins.llama.bindings.native import llama
from moorage.plugins.llama.generation.aborting import aborting
from moorage.plugins.llama.generation.batch import Batch
from moorage.plugins.llama.generation.mtp import MtpHead
from moorage.plugins.llama.generation.plain_kernel import plain_kernel_switch
from moorage.plugins.llama.generation.traits import describe
from moorage.plugins.llama.loading.session import Session
from moorage.sdk import Adapters, Floats, Media, MoorageError
from moorage.sdk.batcher import Span, State

_KV_CACHE_FULL, _ABORTED = 1, 2
_WHOLE = 0
_PARTIAL = llama.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY

PositionOffsets = tuple[tuple[int, int], ...]
"""For each image that takes fewer positions than tokens: the length after it, and the total difference."""


@dataclass(frozen=True, slots=True)
class SequenceCopy:
    """Implements `moorage.sdk.batcher.State`."""

    read: Callable[[], NDArray[np.uint8] | None]
    """The engine's bytes. None if they were in a file, which has proved damaged."""
    size: int
    """The bytes that the copy takes in RAM."""
    min_length: int
    position: int
    offsets: PositionOffsets


class LlamaDecoder:
    """Implements `moorage.sdk.batcher.Decoder`. The batcher counts tokens; positions are known only here."""

    def __init__(self, session: Session) -> None:
        self.traits = describe(session)
        self.head = MtpHead(session, session.head) if session.head else None
        self.uses_plain: Callable[[int], bool] | None = None
        """Whether a step of this size is to take the CPU's plain kernel."""
        self._session = session
        self._use_plain = plain_kernel_switch(session)
        self._context = session.context
        self._memory: Any = llama.llama_get_memory(session.context)
        self._window: int = llama.llama_model_n_swa(session.model)
        self._batch = Batch(self.traits.batch, self.traits.sequences)
        self._positions = [0] * self.traits.sequences
        """The position of each sequence's next token."""
        self._offsets: list[PositionOffsets] = [()] * self.traits.sequences
        self._address = 0
        self._rows: Floats = np.empty((0, session.n_vocab), np.float32)
        """A view of the engine's buffer of logits, which is at `_address`."""

    @property
    def has_plain_kernel(self) -> bool:
        return self._use_plain is not None

    def decode(self, spans: Sequence[Span]) -> Floats | None:
        rows = self._batch.fill(spans, self._positions)
        status = self._compute()
        if status == _KV_CACHE_FULL:
            return None
        if status == _ABORTED:
            raise InterruptedError
        if status:
            raise MoorageError(f"The engine failed to decode (status {status}).", "Run `moorage doctor`.")
        for span in spans:
            self._positions[span.sequence] += len(span.tokens)
        if self.head:
            self.head.follow(spans)
        return self._logits(rows)  # This waits for any GPU.

    def decode_unless(self, spans: Sequence[Span], flag: bytearray) -> Floats | None:
        """Only a plain KV cache is as it was after an abort, and a GPU cannot be stopped."""
        if self.traits.memory != "full" or self.head or self._session.draft or self._session.layout.gpus:
            return self.decode(spans)
        with aborting(self._session, flag):
            return self.decode(spans)

    def decode_media(self, sequence: int, media: Media) -> bool:
        length = self.length(sequence) + media.tokens
        position = self._session.decode_media(media, sequence, self._positions[sequence])
        if position is None:
            return False
        self._positions[sequence] = position
        if self.head:
            self.head.restart(sequence, position)
        if length != position:
            self._offsets[sequence] += ((length, length - position),)
        return True

    def use_adapters(self, adapters: Adapters) -> None:
        self._session.use_adapters(adapters)

    def erase(self) -> None:
        llama.llama_memory_clear(self._memory, True)

    def min_length(self, sequence: int) -> int:
        if self.traits.memory == "full":
            return 0
        length = self.length(sequence)
        if self.traits.memory == "recurrent":
            return length
        oldest: int = llama.llama_memory_seq_pos_min(self._memory, sequence)
        if oldest <= 0:
            return length if oldest else 0
        # The next token looks back over the window, so all of that must still be there.
        return min(length, oldest + self._window - 1 + length - self._positions[sequence])

    def rewind(self, sequence: int, length: int, checkpoint: State | None = None) -> bool:
        offsets = self._offsets[sequence] = tuple(
            offset for offset in self._offsets[sequence] if offset[0] <= length
        )
        position = self._positions[sequence] = length - (offsets[-1][1] if offsets else 0)
        if self.head:
            self.head.rewind(sequence, position)
        if checkpoint is not None and not self._write(sequence, cast(SequenceCopy, checkpoint), _PARTIAL):
            return False
        return bool(llama.llama_memory_seq_rm(self._memory, sequence, position, -1))

    def fork(self, source: int, target: int, length: int, checkpoint: State | None = None) -> bool:
        # A recurrent state ignores a range, so the whole is shared first and then cut.
        llama.llama_memory_seq_cp(self._memory, source, target, -1, -1)
        self._offsets[target] = self._offsets[source]
        if self.head:
            self.head.fork(source, target)
        if self.traits.rollback and checkpoint is None:
            # Which of a state's snapshots is current is known for its own sequence only, so it is copied.
            checkpoint = self._read(source, _PARTIAL, sys.maxsize)
            if checkpoint is None:
                return False
        if not self.rewind(target, length, checkpoint):
            return False
        if checkpoint is not None or not self._window:
            return True
        # A sliding window's cache never overwrites a shared cell, and would fill up. So the target gets cells
        # of its own.
        window = self._read(target, _PARTIAL, sys.maxsize)
        return window is not None and self._write(target, window, _PARTIAL)

    def clear(self, sequence: int) -> None:
        llama.llama_memory_seq_rm(self._memory, sequence, -1, -1)
        self._positions[sequence], self._offsets[sequence] = 0, ()
        if self.head:
            self.head.restart(sequence, 0)

    def save(self, sequence: int, limit: int) -> State | None:
        return self._read(sequence, _WHOLE, limit)

    def checkpoint(self, sequence: int, limit: int) -> State | None:
        return self._read(sequence, _PARTIAL, limit)

    def restore(self, sequence: int, state: State) -> bool:
        copy = cast(SequenceCopy, state)
        self._positions[sequence], self._offsets[sequence] = copy.position, copy.offsets
        if self.head:
            self.head.restart(sequence, copy.position)
        return self._write(sequence, copy, _WHOLE)

    def length(self, sequence: int) -> int:
        offsets = self._offsets[sequence]
        return self._positions[sequence] + (offsets[-1][1] if offsets else 0)

    def _compute(self) -> int:
        """Decode the batch. The plain kernel is on for this step only, as other code uses the context."""
        batch = self._batch.native
        if not (self._use_plain and self.uses_plain and self.uses_plain(batch.n_tokens)):
            return int(llama.llama_decode(self._context, batch))
        self._use_plain(True)
        try:
            return int(llama.llama_decode(self._context, batch))
        finally:
            self._use_plain(False)

    def _logits(self, rows: int) -> Floats:
        """The rows of logits. The view is reused, because making one is slow and the buffer seldom moves."""
        if rows:
            first: Any = llama.llama_get_logits(self._context)
            address = ctypes.addressof(first.contents)
            if address != self._address or rows > len(self._rows):
                self._address = address
                self._rows = np.ctypeslib.as_array(first, (rows, self.traits.vocabulary))
        return self._rows[:rows]

    def _contexts(self, part: int) -> list[Any]:
        """The contexts whose states make up a copy, in order."""
        with_head = part == _WHOLE and self.head and self.head.context
        return [self._context, with_head] if with_head else [self._context]

    def _read(self, sequence: int, part: int, limit: int) -> SequenceCopy | None:
        if self.head and part == _WHOLE:
            self.head.flush(sequence)
        sizes = [llama.llama_state_seq_get_size_ext(each, sequence, part) for each in self._contexts(part)]
        if not 0 < (size := sum(sizes)) <= limit:
            return None
        try:
            data = rest = allocate(size)
        except OSError:
            return None
        for context, count in zip(self._contexts(part), sizes, strict=True):
            if llama.llama_state_seq_get_data_ext(context, _pointer(rest), count, sequence, part) != count:
                return None
            rest = rest[count:]
        # A copy leaves out whatever has slid out of the window.
        length = self.length(sequence)
        complete = self.traits.memory == "full" or (length <= self._window and not self.min_length(sequence))
        return SequenceCopy(
            lambda: data, size, 0 if complete else length, self._positions[sequence], self._offsets[sequence]
        )

    def _write(self, sequence: int, copy: SequenceCopy, part: int) -> bool:
        if (data := copy.read()) is None:
            return False
        for context in self._contexts(part):
            if not (
                count := llama.llama_state_seq_set_data_ext(
                    context, _pointer(data), len(data), sequence, part
                )
            ):
                return False
            data = data[count:]
        return True


def allocate(size: int) -> NDArray[np.uint8]:
    """Map pages that return to the system when they are freed. The C allocator might keep them."""
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


def _pointer(data: NDArray[np.uint8]) -> Any:
    return data.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
