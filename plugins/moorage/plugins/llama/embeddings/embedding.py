"""One pooled row for each input, many inputs to a batch."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moorage.plugins.llama.bindings import engine_log
from moorage.plugins.llama.bindings.failures import explain
from moorage.plugins.llama.bindings.native import llama
from moorage.plugins.llama.loading.session import Session, pools_last_token
from moorage.sdk import BadRequestError, Floats, PromptTooLongError

Inputs = Sequence[Sequence[int]]

_CPU_PACK_TOKENS = 256
_GPU_PACK_TOKENS = 2048


class Pooler:
    """Runs a pooling session. Used on the decode thread."""

    def __init__(self, session: Session, width: int, rows_for: Callable[[Inputs], Floats] | None = None):
        """`rows_for` gives the input embeddings of a packed batch, where token ids are not enough."""
        self._session, self._width, self._rows_for = session, width, rows_for
        self._memory = llama.llama_get_memory(session.context)
        is_causal = self._memory and llama.llama_get_causal_attn(session.context)
        in_pieces = is_causal and pools_last_token(session.weights, session.pooling)
        self.max_tokens = session.n_ctx if in_pieces else min(session.n_ctx, session.n_ubatch)
        # Attention over a pack costs the square of its length, though no input attends to another. So a pack
        # is only as long as it takes to keep the device busy.
        wanted = _GPU_PACK_TOKENS if session.weights.split.shares else _CPU_PACK_TOKENS
        self._pack_tokens = min(wanted, session.n_ubatch, session.n_ctx)

    def pool(self, inputs: Inputs) -> Floats:
        for tokens in inputs:
            self._check(tokens)
        rows = np.empty((len(inputs), self._width), np.float32)
        for pack in packs([len(tokens) for tokens in inputs], self._pack_tokens, self._session.parallel):
            self._decode([inputs[index] for index in pack])
            for sequence, index in enumerate(pack):
                pooled = llama.llama_get_embeddings_seq(self._session.context, sequence)
                ctypes.memmove(rows[index].ctypes.data, pooled, rows[index].nbytes)
            if self._memory and not np.isfinite(rows[pack]).all():
                llama.llama_memory_clear(self._memory, True)  # A NaN in a masked cell would still spread.
        return rows

    def _check(self, tokens: Sequence[int]) -> None:
        if not tokens:
            raise BadRequestError("An input is empty.", "Leave it out.")
        if len(tokens) > self.max_tokens:  # The engine would abort.
            raise PromptTooLongError(
                f"An input is {len(tokens):,} tokens long, and this model takes {self.max_tokens:,}.",
                "Split it into shorter texts.",
                prompt_tokens=len(tokens),
                limit=self.max_tokens,
            )

    def _decode(self, pack: Inputs) -> None:
        lengths = [len(tokens) for tokens in pack]
        total = sum(lengths)
        sequences = np.repeat(np.arange(len(pack), dtype=np.int32), lengths)
        arrays: dict[str, NDArray[Any]] = {
            "pos": np.fromiter(chain.from_iterable(map(range, lengths)), np.int32, total),
            "n_seq_id": np.ones(total, np.int32),
            "seq_id": sequences.ctypes.data + np.arange(total, dtype=np.uintp) * sequences.itemsize,
            "logits": np.ones(total, np.int8),
        }
        if self._rows_for is None:
            arrays["token"] = np.fromiter(chain.from_iterable(pack), np.int32, total)
        else:
            arrays["embd"] = self._rows_for(pack)
        batch = llama.llama_batch(n_tokens=total)
        for field, array in arrays.items():
            setattr(batch, field, ctypes.cast(array.ctypes.data, type(getattr(batch, field))))
        if self._memory:
            llama.llama_memory_clear(self._memory, False)
        with engine_log.capture() as log:
            status = llama.llama_decode(self._session.context, batch)
        if status != 0:
            raise explain(
                log, "The engine failed to read the inputs", "Try again; if it recurs, see the log."
            )


class LlamaEmbedder:
    def __init__(self, session: Session) -> None:
        self._pooler = Pooler(session, llama.llama_model_n_embd_out(session.model))
        self.max_tokens = self._pooler.max_tokens

    def embed(self, inputs: Inputs) -> Floats:
        return self._pooler.pool(inputs)


def packs(lengths: Sequence[int], most_tokens: int, most_inputs: int) -> Iterator[range]:
    """Group neighbouring inputs, by their indexes. One that is over `most_tokens` goes alone."""
    start = tokens = 0
    for index, length in enumerate(lengths):
        if index > start and (tokens + length > most_tokens or index - start == most_inputs):
            yield range(start, index)
            start, tokens = index, 0
        tokens += length
    if lengths:
        yield range(start, len(lengths))
