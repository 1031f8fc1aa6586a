"""The batcher's primitives, on a llama.cpp context."""

from __future__ import annotations

import ctypes
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from moorage.plugins.llama.generation.batch import Batch
from moorage.plugins.llama.generation.kernels import KernelChoice
from moorage.plugins.llama.generation.traits import describe
from moorage.plugins.llama.native import llama
from moorage.plugins.llama.session import Session
from moorage.sdk import Floats, Media, MoorageError
from moorage.sdk.batcher import Span, State

_NO_ROOM = 1
_WHOLE = 0
_PARTIAL = llama.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY

Lags = tuple[tuple[int, int], ...]
"""After each image that takes fewer positions than tokens: the length there, and the shortfall so far."""


@dataclass(frozen=True, slots=True)
class _Copy:
    data: NDArray[np.uint8]
    floor: int
    position: int
    lags: Lags

    @property
    def size(self) -> int:
        return self.data.nbytes


class LlamaDecoder:
    """Implements `moorage.sdk.batcher.Decoder`. The batcher counts tokens; positions are known only here."""

    def __init__(
        self, session: Session, target: Session | None = None, kernels: KernelChoice | None = None
    ) -> None:
        self.traits = describe(session, target)
        self._session = session
        self._kernels = kernels
        self._context = session.context
        self._memory: Any = llama.llama_get_memory(session.context)
        self._window: int = llama.llama_model_n_swa(session.model)
        self._batch = Batch(self.traits.batch, self.traits.sequences)
        self._positions = [0] * self.traits.sequences
        """Of each sequence's next token."""
        self._lags: list[Lags] = [()] * self.traits.sequences
        self._address = 0
        self._rows: Floats = np.empty((0, session.n_vocab), np.float32)
        """A view of the engine's buffer of logits, which is at `_address`."""

    def decode(self, spans: Sequence[Span]) -> Floats | None:
        rows = self._batch.fill(spans, self._positions)
        if kernels := self._kernels:
            if len(spans) == 1 and spans[0].repeatable:
                kernels.leave_to_engine()
            else:
                kernels.choose(self._batch.native.n_tokens, rows)
        started = time.perf_counter()
        status = llama.llama_decode(self._context, self._batch.native)
        if status == _NO_ROOM:
            return None
        if status:
            raise MoorageError(f"The engine failed to decode (status {status}).", "Run `moorage doctor`.")
        for span in spans:
            self._positions[span.sequence] += len(span.tokens)
        logits = self._logits(rows)  # This waits for any GPU.
        if kernels:
            kernels.record(time.perf_counter() - started)
        return logits

    def decode_media(self, sequence: int, media: Media) -> bool:
        if self._kernels:
            self._kernels.leave_to_engine()
        length = self._length(sequence) + media.tokens
        position = self._session.decode_media(media, sequence, self._positions[sequence])
        if position is None:
            return False
        self._positions[sequence] = position
        if length != position:
            self._lags[sequence] += ((length, length - position),)
        return True

    def floor(self, sequence: int) -> int:
        if self.traits.memory == "full":
            return 0
        length = self._length(sequence)
        if self.traits.memory == "recurrent":
            return length
        oldest: int = llama.llama_memory_seq_pos_min(self._memory, sequence)
        if oldest <= 0:
            return length if oldest else 0
        # The next token looks back over the window, so all of that must still be there.
        return min(length, oldest + self._window - 1 + length - self._positions[sequence])

    def rewind(self, sequence: int, length: int, checkpoint: State | None = None) -> bool:
        lags = self._lags[sequence] = tuple(lag for lag in self._lags[sequence] if lag[0] <= length)
        position = self._positions[sequence] = length - (lags[-1][1] if lags else 0)
        if checkpoint is not None and not self._write(sequence, cast(_Copy, checkpoint), _PARTIAL):
            return False
        return bool(llama.llama_memory_seq_rm(self._memory, sequence, position, -1))

    def fork(self, source: int, target: int, length: int, checkpoint: State | None = None) -> bool:
        # A recurrent state ignores a range, so the whole is shared first and then cut.
        llama.llama_memory_seq_cp(self._memory, source, target, -1, -1)
        self._lags[target] = self._lags[source]
        if not self.rewind(target, length, checkpoint):
            return False
        if checkpoint is not None or not self._window:
            return True
        # A window's cache never overwrites a shared cell, and would clog. Give the target cells of its own.
        window = self._read(target, _PARTIAL, sys.maxsize)
        return window is not None and self._write(target, window, _PARTIAL)

    def clear(self, sequence: int) -> None:
        llama.llama_memory_seq_rm(self._memory, sequence, -1, -1)
        self._positions[sequence], self._lags[sequence] = 0, ()

    def save(self, sequence: int, limit: int) -> State | None:
        return self._read(sequence, _WHOLE, limit)

    def checkpoint(self, sequence: int, limit: int) -> State | None:
        return self._read(sequence, _PARTIAL, limit)

    def restore(self, sequence: int, state: State) -> bool:
        copy = cast(_Copy, state)
        self._positions[sequence], self._lags[sequence] = copy.position, copy.lags
        return self._write(sequence, copy, _WHOLE)

    def _logits(self, rows: int) -> Floats:
        """The buffer seldom moves, and making a view of it is dear beside the rest of a step."""
        if rows:
            first: Any = llama.llama_get_logits(self._context)
            address = ctypes.addressof(first.contents)
            if address != self._address or rows > len(self._rows):
                self._address = address
                self._rows = np.ctypeslib.as_array(first, (rows, self.traits.vocabulary))
        return self._rows[:rows]

    def _length(self, sequence: int) -> int:
        lags = self._lags[sequence]
        return self._positions[sequence] + (lags[-1][1] if lags else 0)

    def _read(self, sequence: int, part: int, limit: int) -> _Copy | None:
        size = llama.llama_state_seq_get_size_ext(self._context, sequence, part)
        if not 0 < size <= limit:
            return None
        try:
            data = np.empty(size, np.uint8)
        except MemoryError:
            return None
        if llama.llama_state_seq_get_data_ext(self._context, _pointer(data), size, sequence, part) != size:
            return None
        # A copy leaves out whatever has slid out of the window.
        length = self._length(sequence)
        complete = self.traits.memory == "full" or (length <= self._window and not self.floor(sequence))
        return _Copy(data, 0 if complete else length, self._positions[sequence], self._lags[sequence])

    def _write(self, sequence: int, copy: _Copy, part: int) -> bool:
        return bool(
            llama.llama_state_seq_set_data_ext(self._context, _pointer(copy.data), copy.size, sequence, part)
        )


def _pointer(data: NDArray[np.uint8]) -> Any:
    return data.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
