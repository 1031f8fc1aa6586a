"""A `llama_batch` over arrays that are allocated once."""

import ctypes
from collections.abc import Mapping, Sequence

import numpy as np

from moorage.plugins.llama.bindings.native import llama
from moorage.sdk.batcher import Span

_Int32Pointer = ctypes.POINTER(ctypes.c_int32)


class Batch:
    def __init__(self, capacity: int, sequences: int, width: int = 0) -> None:
        self.hidden = np.zeros((capacity, width), np.float32)
        """For an MTP head: the state that goes with each token."""
        self._tokens = np.zeros(capacity, np.int32)
        self._positions = np.zeros(capacity, np.int32)
        self._outputs = np.zeros(capacity, np.int8)
        self._ones = np.ones(capacity, np.int32)
        # Each token points at a list of its sequences. That is always one, so it points into this table.
        self._ids = np.arange(sequences, dtype=np.int32)
        self._id_addresses = [
            self._ids.ctypes.data + index * self._ids.itemsize for index in range(sequences)
        ]
        self._owners = np.zeros(capacity, np.uintp)
        self.native = llama.llama_batch(
            token=self._tokens.ctypes.data_as(_Int32Pointer),
            embd=self.hidden.ctypes.data_as(ctypes.POINTER(ctypes.c_float)) if width else None,
            pos=self._positions.ctypes.data_as(_Int32Pointer),
            n_seq_id=self._ones.ctypes.data_as(_Int32Pointer),
            seq_id=self._owners.ctypes.data_as(ctypes.POINTER(_Int32Pointer)),
            logits=self._outputs.ctypes.data_as(ctypes.POINTER(ctypes.c_int8)),
        )

    def fill(self, spans: Sequence[Span], next_positions: Sequence[int] | Mapping[int, int]) -> int:
        """Lay the spans out, each from its sequence's next position. Return the rows of logits asked for."""
        tokens: list[int] = []
        positions: list[int] = []
        owners: list[int] = []
        outputs: list[int] = []
        for span in spans:
            count, start = len(span.tokens), next_positions[span.sequence]
            tokens += span.tokens
            positions += range(start, start + count)
            owners += [self._id_addresses[span.sequence]] * count
            outputs += [0] * (count - span.outputs) + [1] * span.outputs
        self.native.n_tokens = count = len(tokens)
        self._tokens[:count] = tokens
        self._positions[:count] = positions
        self._owners[:count] = owners
        self._outputs[:count] = outputs
        return sum(outputs)
