"""Samples a token from a row of logits: biases, penalties, a draw, and another if the grammar rejects it."""

import ctypes
import math
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from moorage.plugins.llama.bindings.native import llama
from moorage.plugins.llama.generation.dry import Dry
from moorage.plugins.llama.generation.penalties import Penalties
from moorage.plugins.llama.generation.sampler_chain import SamplerChain
from moorage.plugins.llama.generation.sampling_params import SamplingParams, model_defaults
from moorage.plugins.llama.loading.session import Session
from moorage.sdk import BadRequestError, Floats, Job, MoorageError

if TYPE_CHECKING:
    from moorage.plugins.llama.generation.grammar import Constraint, Grammars


class LlamaSampler:
    """Implements `moorage.sdk.batcher.Sampler`."""

    def __init__(
        self,
        params: SamplingParams,
        vocabulary: int,
        biases: dict[int, float],
        penalties: Sequence[Penalties | Dry] = (),
        constraint: "Constraint | None" = None,
    ) -> None:
        self.repeatable = params.greedy or params.seed != -1
        self._chain = None if params.greedy else SamplerChain(params, vocabulary)
        self.gumbel = self._chain if self._chain and self._chain.is_stateless else None
        self._biased = np.fromiter(biases.keys(), np.intp)
        self._biases = np.fromiter(biases.values(), np.float32)
        self._penalties = penalties
        self._constraint = constraint

    @property
    def complete(self) -> bool:
        return self._constraint is not None and self._constraint.complete

    def sample(self, logits: Floats) -> int:
        if len(self._biased):
            logits[self._biased] += self._biases
        for penalty in self._penalties:
            penalty.apply(logits)
        token = self._draw(logits)
        # The model chooses freely first, so a grammar changes nothing that it would have allowed.
        if self._constraint and not self._constraint.accept(token):
            self._constraint.mask(logits)
            token = self._draw(logits, again=True)
            self._constraint.require(token)
        for penalty in self._penalties:
            penalty.record((token,))
        return token

    def _draw(self, logits: Floats, *, again: bool = False) -> int:
        token = self._chain.draw(logits, again=again) if self._chain else int(logits.argmax())
        if token is None or not math.isfinite(logits[token]):
            raise MoorageError(
                "The model gave no usable number for any token that may come next.",
                'Its file or the backend may be at fault: try placement = "cpu" and kv_cache = "f16".',
            )
        return token

    def fast_forward(self, limit: int) -> Sequence[int]:
        tokens = self._constraint.fast_forward(limit) if self._constraint else []
        if tokens:
            for penalty in self._penalties:
                penalty.record(tokens)
            if self._chain:
                self._chain.skip(len(tokens))
        return tokens


class Samplers:
    """Makes each job's sampler, on any thread. It keeps nothing of the context, which a resize frees."""

    def __init__(self, session: Session) -> None:
        self._params = model_defaults(session.metadata)
        self._vocabulary = session.n_vocab
        self._vocab = session.vocab
        self._context = session.n_ctx
        self._suppressed = dict.fromkeys(_suppressed_tokens(session), -math.inf)
        self._grammars: Grammars | None = None
        self._indexing = threading.Lock()

    def create(self, job: Job) -> LlamaSampler:
        params = self._params.overridden_by(job.options)
        penalties: list[Penalties | Dry] = []
        prompt = [item for item in job.prompt if isinstance(item, int)]
        context = max(self._context, job.max_context)
        if Penalties.wanted(params):
            penalties.append(Penalties(params, prompt, context))
        if params.dry_multiplier and params.dry_penalty_last_n:
            penalties.append(Dry(params, prompt, context, self._vocab))
        return LlamaSampler(params, self._vocabulary, self._biases(job), penalties, self._constraint(job))

    def _biases(self, job: Job) -> dict[int, float]:
        biases = job.options.logit_bias or {}
        for token in biases:
            if not 0 <= token < self._vocabulary:
                raise BadRequestError(
                    f"logit_bias names token {token}, which this model does not have.",
                    f"Use its own tokens, 0 to {self._vocabulary - 1}.",
                    field="logit_bias",
                )
        return biases | self._suppressed

    def _constraint(self, job: Job) -> "Constraint | None":
        if job.grammar is None:
            return None
        with self._indexing:
            if self._grammars is None:
                from moorage.plugins.llama.generation.grammar import Grammars  # Most runners never need it.

                self._grammars = Grammars(job.tokenizer)
        return self._grammars.constraint(job.grammar)


def _suppressed_tokens(session: Session) -> list[int]:
    """Tokens that the model's makers say it must never produce."""
    count = ctypes.c_int32()
    tokens: Any = llama.llama_vocab_get_suppress_tokens(session.vocab, ctypes.pointer(count))
    return [token for token in tokens[: count.value] if 0 <= token < session.n_vocab] if tokens else []
