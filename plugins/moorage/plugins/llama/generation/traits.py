"""What the batcher must know of a session."""

from typing import NamedTuple

from moorage.plugins.llama.native import llama
from moorage.plugins.llama.session import Session
from moorage.sdk.batcher import Traits


class _Costs(NamedTuple):
    """As in `Traits`. They are fixed, not timed: a seeded reply is then batched, and so rounded, the same."""

    token: float
    batch: float = 0.0
    tile: int = 1


_ON_CPU = _Costs(0.3, batch=1.7, tile=4)
"""As measured on two x86 cores, rebuilding the graph included. More cores wait for memory, and do better."""

_EXPERTS_ON_GPU = _Costs(0.4)
"""Each further token wakes further experts, whose weights must be read too."""

_ON_GPU = _Costs(0.1)
"""A GPU reads the weights once for a few tokens at almost no further cost. This leaves a wide margin."""

_ATTENDS_BY_SEQUENCE = "Flash Attention over K/V rows enabled"

_LEAST_STEP_COST = 0.1
"""However small a draft model is, a step of it pays for launching its layers."""


def describe(session: Session, target: Session | None = None) -> Traits:
    """`target` is the session that this one drafts for, if it does."""
    step_cost = 1.0
    if target is not None:
        step_cost = max(
            _LEAST_STEP_COST, llama.llama_model_size(session.model) / llama.llama_model_size(target.model)
        )
    costs = _costs(session)
    spare = _usable_spare_sequences(session)
    return Traits(
        sequences=session.parallel + spare,
        spare_sequences=spare,
        context=session.n_ctx,
        # Across several micro-batches a sliding window may drop what undoing the decode would need.
        batch=session.n_ubatch,
        outputs=session.n_outputs_max,
        vocabulary=session.n_vocab,
        memory=session.weights.memory,
        step_cost=step_cost,
        token_cost=costs.token,
        batch_cost=costs.batch,
        tile=costs.tile,
    )


def _usable_spare_sequences(session: Session) -> int:
    """Where attention spans the whole pool, each idle prefix would slow every step. A draft may have none."""
    if session.draft is None and _ATTENDS_BY_SEQUENCE in session.log.text:
        return session.spare_sequences
    return 0


def _costs(session: Session) -> _Costs:
    if session.computes_on_cpu:
        return _ON_CPU
    return _EXPERTS_ON_GPU if session.weights.has_experts else _ON_GPU
