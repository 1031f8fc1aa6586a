"""What the batcher must know of a session."""

from moorage.plugins.llama.native import llama
from moorage.plugins.llama.session import Session
from moorage.sdk.batcher import Memory, Traits

_CPU_TOKEN_COST, _CPU_TILE = 0.55, 4
"""One x86 core, which arithmetic limits, measures a little more. Several wait for memory, and do better."""

_EXPERTS_TOKEN_COST = 0.4
"""On a GPU. Each further token wakes further experts, whose weights must be read too."""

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
    token_cost, tile = _costs(session)
    return Traits(
        sequences=session.parallel,
        context=session.n_ctx,
        # Across several micro-batches a sliding window may drop what undoing the decode would need.
        batch=session.n_ubatch,
        outputs=session.n_outputs_max,
        vocabulary=session.n_vocab,
        memory=_memory(session),
        step_cost=step_cost,
        token_cost=token_cost,
        tile=tile,
    )


def _costs(session: Session) -> tuple[float, int]:
    """Fixed figures, not timings: a seeded reply is then batched, and so rounded, the same each time."""
    layout = session.layout
    if layout.cpu_experts or sum(share.layers for share in layout.gpus) <= llama.llama_model_n_layer(
        session.model
    ):
        return _CPU_TOKEN_COST, _CPU_TILE
    experts = session.metadata.get(f"{session.metadata.get('general.architecture')}.expert_count", "0")
    return _GPU_TOKEN_COST if experts == "0" else _EXPERTS_TOKEN_COST, 1


def _memory(session: Session) -> Memory:
    if llama.llama_model_is_recurrent(session.model) or llama.llama_model_is_hybrid(session.model):
        return "recurrent"
    return "window" if llama.llama_model_n_swa(session.model) else "full"
