"""Describes a session to the batcher."""

from collections.abc import Sequence

from moorage.plugins.llama.bindings import abi
from moorage.plugins.llama.bindings.native import llama
from moorage.plugins.llama.loading.session import Session
from moorage.sdk import Kernel
from moorage.sdk.batcher import Traits

_ATTENDS_BY_SEQUENCE = "Flash Attention over K/V rows enabled"

_CUDA_KERNELS = ("CUDA", "ROCm")
"""How the engine's names for the devices that run them begin."""


def describe(session: Session) -> Traits:
    """The session's traits, except for the costs, which are measured."""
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
        rollback=llama.llama_n_rs_seq(session.context) if session.weights.memory == "recurrent" else 0,
        streams_weights=session.computes_on_cpu and any(map(_offloads, session.weights.layer_devices)),
        pays_for_idle=_converts_its_cache(session),
    )


def is_batch_invariant(session: Session, kernels: Sequence[Kernel]) -> bool:
    """Only Moorage's own CPU kernels are, and its attention only where it can read the cells' positions."""
    if session.layout.gpus or not kernels or any(kernel.by != "moorage" for kernel in kernels):
        return False
    has_positions = any(abi.cell_positions(llama.llama_get_memory(session.context)))
    return has_positions or bool(llama.llama_model_is_recurrent(session.model))


def _usable_spare_sequences(session: Session) -> int:
    """None where attention reads the whole KV cache, since each idle prefix would slow every step.

    A draft model may have no spare sequences. The engine's API does not tell which attention kernel a context
    chose, so that is read from the log.
    """
    if session.draft is None and _ATTENDS_BY_SEQUENCE in session.log.text:
        return session.spare_sequences
    return 0


def _offloads(device: str) -> bool:
    return device.startswith((*_CUDA_KERNELS, "Vulkan"))


def _converts_its_cache(session: Session) -> bool:
    """CUDA's attention turns all of a quantised cache into f16 first, whichever sequences it then reads."""
    on_cuda = any(device.startswith(_CUDA_KERNELS) for device in session.weights.layer_devices)
    return on_cuda and session.layout.kv_cache.startswith("q")
