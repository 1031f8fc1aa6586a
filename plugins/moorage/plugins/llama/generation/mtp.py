"""Draft tokens from a model's own head for multi-token prediction (MTP).

The head takes the target's hidden state at one position and the token that followed, and predicts the token
after that. It attends over its own earlier inputs, so it mirrors each of the target's sequences. Gemma 4's
assistant attends over the target's cache instead, and has none to keep.
"""

import ctypes
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from moorage.plugins.llama.bindings.native import llama
from moorage.plugins.llama.generation.batch import Batch
from moorage.plugins.llama.loading.session import Session
from moorage.sdk import Floats
from moorage.sdk.batcher import Drafter, Span

_BACKLOG = 32
"""The head reads what the target has decoded when it next drafts, or once this many tokens wait."""


@dataclass(slots=True)
class _Backlog:
    """What the target has decoded and the head has not. It includes the last step, which may be undone."""

    position: int
    hidden: list[Floats]
    """The target's state before each token, and after the last."""
    tokens: list[int] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.position + len(self.tokens)


class MtpHead:
    """Mirrors the target's sequences. An error here can only cause a rejected draft, never a wrong reply."""

    def __init__(self, target: Session, head: Session) -> None:
        self._target, self._session = target, head
        self._memory: Any = None if head.shares_cache else llama.llama_get_memory(head.context)
        self._width: int = llama.llama_model_n_embd_out(head.model)
        sequences = target.parallel + target.spare_sequences
        self._batch = Batch(head.n_batch, sequences, self._width)
        self._blank = np.zeros(self._width, np.float32)
        self._backlogs = [_Backlog(0, [self._blank]) for _ in range(sequences)]

    @property
    def context(self) -> Any:
        """The context that holds the head's own KV cache, if it has one."""
        return self._memory and self._session.context

    def follow(self, spans: Sequence[Span]) -> None:
        counts = [len(span.tokens) if self._memory else span.outputs for span in spans]
        rows = iter(self._hidden(self._target, sum(counts)) if any(counts) else ())
        for span, count in zip(spans, counts, strict=True):
            backlog = self._backlogs[span.sequence]
            if len(backlog.tokens) + len(span.tokens) > min(_BACKLOG, self._session.n_batch):
                self.flush(span.sequence)
            backlog.tokens += span.tokens
            backlog.hidden += [*[self._blank] * (len(span.tokens) - count), *islice(rows, count)]

    def flush(self, sequence: int) -> None:
        backlog = self._backlogs[sequence]
        if backlog.tokens and self._memory:
            self._decode(sequence, backlog.position, backlog.tokens, backlog.hidden[:-1], outputs=0)
        backlog.position, backlog.tokens, backlog.hidden = backlog.end, [], [backlog.hidden[-1].copy()]

    def rewind(self, sequence: int, position: int) -> None:
        backlog = self._backlogs[sequence]
        if (kept := position - backlog.position) >= 0:
            del backlog.tokens[kept:], backlog.hidden[kept + 1 :]
        else:
            self._forget(sequence, position)
            self._backlogs[sequence] = _Backlog(position, [self._blank])

    def fork(self, source: int, target: int) -> None:
        self.flush(source)
        if self._memory:
            llama.llama_memory_seq_cp(self._memory, source, target, -1, -1)
        self._backlogs[target] = _Backlog(self._backlogs[source].position, [*self._backlogs[source].hidden])

    def restart(self, sequence: int, position: int) -> None:
        """Forget the sequence, and follow it from `position` on."""
        self._forget(sequence, 0)
        self._backlogs[sequence] = _Backlog(position, [self._blank])

    def predict(self, sequence: int, token: int, drafted: list[int]) -> Generator[Floats]:
        """As `Drafter.predict`. `token` is the one that the target has yet to decode."""
        # It is decoded separately: in a longer batch, some heads give the wrong token's state.
        self.flush(sequence)
        backlog = self._backlogs[sequence]
        position, hidden = backlog.position, backlog.hidden
        try:
            while self._decode(sequence, position, drafted[-1:] or [token], hidden, outputs=1):
                logits = llama.llama_get_logits(self._session.context)
                yield np.ctypeslib.as_array(logits, (self._session.n_vocab,))
                position += bool(self._memory)
                hidden = list(self._hidden(self._session, 1))
        finally:
            self._forget(sequence, backlog.position)

    def step(self) -> None:
        """Predict one token, to be timed."""
        next(self.predict(0, 0, []), None)

    def _decode(
        self, sequence: int, position: int, tokens: list[int], hidden: list[Floats], *, outputs: int
    ) -> bool:
        self._batch.fill([Span(sequence, tokens, outputs)], {sequence: position})
        self._batch.hidden[: len(tokens)] = hidden
        if failed := llama.llama_decode(self._session.context, self._batch.native):
            self._forget(sequence, 0)  # Its KV cache is full, so it starts afresh with the next token.
        return not failed

    def _forget(self, sequence: int, position: int) -> None:
        if self._memory:
            llama.llama_memory_seq_rm(self._memory, sequence, position, -1)

    def _hidden(self, session: Session, count: int) -> Floats:
        first = ctypes.cast(llama.llama_get_embeddings_nextn(session.context), ctypes.POINTER(ctypes.c_float))
        return np.ctypeslib.as_array(first, (count, self._width)).copy()


class MtpDrafter(Drafter):
    """`decoded` gives the length of one of the target's sequences."""

    def __init__(self, head: MtpHead, decoded: Callable[[int], int], step_cost: float) -> None:
        super().__init__(step_cost)
        self._head, self._decoded = head, decoded

    def predict(self, sequence: int, tokens: list[int], drafted: list[int]) -> Generator[Floats]:
        # There is no hidden state yet for tokens that a grammar has forced.
        if self._decoded(sequence) == len(tokens) - 1:
            yield from self._head.predict(sequence, tokens[-1], drafted)
