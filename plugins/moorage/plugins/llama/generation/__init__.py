"""Text generation: the SDK's batcher, over llama.cpp's memory and samplers."""

from moorage.plugins.llama.generation.decoder import LlamaDecoder
from moorage.plugins.llama.generation.kernels import KernelChoice
from moorage.plugins.llama.generation.samplers import Samplers
from moorage.plugins.llama.session import Session
from moorage.sdk import ModelSettings
from moorage.sdk.batcher import Batcher, Shelf

__all__ = ["create_generator"]


def create_generator(session: Session, settings: ModelSettings, shelf: Shelf | None = None) -> Batcher:
    """The generator owns every sequence of the session, and of its draft.

    `shelf` holds the prefixes that a generator on the same weights vacated.
    """
    draft = LlamaDecoder(session.draft, target=session) if session.draft else None
    decoder = LlamaDecoder(session, kernels=KernelChoice.of(session) if settings.kernel_trials else None)
    return Batcher(decoder, Samplers(session).create, settings, draft=draft, shelf=shelf)
