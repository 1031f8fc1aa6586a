"""What the batcher must know of a session."""

from moorage.plugins.llama.native import llama
from moorage.plugins.llama.session import Session
from moorage.sdk.batcher import Memory, Traits

_CPU_TOKEN_COST = 0.3
_GPU_TOKEN_COST = 0.1
"""A GPU reads the weights once for a few tokens at almost no further cost. This leaves a wide margin."""

_LEAST_STEP_COST = 0.1
"""However small a draft model is, a step of it pays for launching its layers."""


def describe(session: Session, target: Session | None = None) -> Traits:
    """`target` is the session that this one drafts for, if it does."""
    step_cost = 1.0
    if target is not None:
        step_cost = max(
            _LEAST_STEP_COST, llama.llama_model_size(session.model) / llama.llama_model_size(target.model)
        )
    return Traits(
        sequences=session.parallel,
        context=session.n_ctx,
        # Across several micro-batches a sliding window may drop what undoing the decode would need.
        batch=session.n_ubatch,
        outputs=session.n_outputs_max,
        vocabulary=session.n_vocab,
        memory=_memory(session),
        step_cost=step_cost,
        token_cost=_GPU_TOKEN_COST if _is_on_gpus(session) and not _has_experts(session) else _CPU_TOKEN_COST,
    )


def _memory(session: Session) -> Memory:
    if llama.llama_model_is_recurrent(session.model) or llama.llama_model_is_hybrid(session.model):
        return "recurrent"
    return "window" if llama.llama_model_n_swa(session.model) else "full"


def _is_on_gpus(session: Session) -> bool:
    return sum(share.layers for share in session.layout.gpus) > llama.llama_model_n_layer(session.model)


def _has_experts(session: Session) -> bool:
    """Each further token then wakes further experts, so a batch is no longer nearly free."""
    architecture = session.metadata.get("general.architecture")
    return session.metadata.get(f"{architecture}.expert_count", "0") != "0"
