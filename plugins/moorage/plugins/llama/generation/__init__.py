"""Text generation: the SDK's batcher, over llama.cpp's KV cache and samplers."""

from collections.abc import Sequence
from functools import partial

from msgspec import structs

from moorage.plugins.llama.generation.costs import StepCosts, measure_costs, step
from moorage.plugins.llama.generation.decoder import LlamaDecoder
from moorage.plugins.llama.generation.mtp import MtpDrafter
from moorage.plugins.llama.generation.samplers import Samplers
from moorage.plugins.llama.generation.traits import is_batch_invariant
from moorage.plugins.llama.loading.session import Session
from moorage.sdk import Kernel, ModelSettings
from moorage.sdk.batcher import Batcher

__all__ = ["StepCosts", "create_generator", "time_steps"]


def create_generator(
    session: Session,
    settings: ModelSettings,
    costs: StepCosts | None,
    previous: Batcher | None = None,
    kernels: Sequence[Kernel] = (),
) -> Batcher:
    """The generator owns every sequence of the session, and of its draft.

    `previous` is the generator of an earlier session on the same weights. It moves here, with its jobs.
    """
    decoder = LlamaDecoder(session)
    decoder.traits = structs.replace(decoder.traits, batch_invariant=is_batch_invariant(session, kernels))
    draft: LlamaDecoder | MtpDrafter | None = None
    if costs is not None:
        one, curve = costs.seconds[1], costs.curve()
        decoder.uses_plain = costs.uses_plain
        decoder.traits = structs.replace(
            decoder.traits,
            measured_costs=curve,
            token_cost=(curve[-1] - curve[-5]) / 4,
            reshape_cost=costs.reshape / one,
        )
        if session.draft:
            draft = LlamaDecoder(session.draft)
            draft.traits = structs.replace(
                draft.traits, step_cost=costs.draft / one, token_cost=decoder.traits.token_cost
            )
        elif decoder.head:
            draft = MtpDrafter(decoder.head, decoder.length, costs.draft / one)
    if previous is None:
        return Batcher(decoder, Samplers(session).create, settings, draft=draft)
    previous.move_to(decoder, draft)
    return previous


def time_steps(session: Session, settings: ModelSettings) -> StepCosts:
    """Measure the cost of a step by its size. The session's KV cache must be empty."""
    decoder = LlamaDecoder(session)
    draft_step = decoder.head.step if decoder.head else None
    if session.draft:
        draft_step = partial(step, LlamaDecoder(session.draft), 1)
    return measure_costs(decoder, draft_step, kernels=settings.kernel_trials)
