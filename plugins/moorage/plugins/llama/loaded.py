"""A model in memory: its weights, a session on them, and whichever ability that gives."""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import structs

from moorage.plugins.llama.arrangement import Arrangement
from moorage.plugins.llama.native import llama
from moorage.plugins.llama.placement import read_placement
from moorage.plugins.llama.session import Session, open_session
from moorage.plugins.llama.tally import Tally
from moorage.plugins.llama.tokenizer import LlamaTokenizer
from moorage.plugins.llama.weights import Weights
from moorage.sdk import Binding, Image, Layout, LoadedModel, Media, Model, MoorageError, Placement

if TYPE_CHECKING:
    from moorage.plugins.llama.vision import Projector
    from moorage.sdk.batcher import Batcher, Shelf

_VOCABULARY_PADDING = 128
"""Models of one family pad the same vocabulary to different sizes."""


class LlamaModel(LoadedModel):
    tokenizer: LlamaTokenizer
    session: Session

    def __init__(self, model: Model, layout: Layout, arrangement: Arrangement, binding: Binding) -> None:
        self._model, self._binding = model, binding
        self._draft: Weights | None = None
        self._projector: Projector | None = None
        self._batcher: Batcher | None = None
        with ExitStack() as held:
            self._weights = held.enter_context(closing(Weights(*arrangement.main)))
            for adapter in model.adapters:
                self._weights.add_adapter(adapter)
            if arrangement.draft is not None:
                self._draft = held.enter_context(closing(Weights(*arrangement.draft)))
                _check_draft(self._weights, self._draft)
            if arrangement.sight is not None:
                from moorage.plugins.llama import vision

                projector = vision.Projector(arrangement.sight, self._weights, layout, model.settings)
                self._projector = held.enter_context(closing(projector))
            self.metadata = self._weights.metadata
            self.tokenizer = LlamaTokenizer(self._weights.vocab)
            self._start(layout)
            self._held = held.pop_all()

    def placement(self) -> Placement:
        tally = Tally(self._binding)
        if self._projector is not None:
            self._projector.count(tally)
        return read_placement(tally, self._model, self.session)

    def resize(self, context: int) -> None:
        before = self._layout
        shelf = self._batcher.vacate() if self._batcher else None
        # The old context goes first: the new one was planned to fit beside the weights, not beside both. The
        # abilities stay until they are replaced, as other threads may be preparing requests with them.
        self.session.close()
        try:
            self._start(structs.replace(before, context=context), shelf)
        except MoorageError:
            self._restart(before, shelf)
            raise

    def tidy(self) -> bool:
        return self._batcher is not None and self._batcher.tidy()

    def prepare_image(self, image: Image) -> Media | None:
        return None if self._projector is None else self._projector.prepare(image)

    def close(self) -> None:
        """Free everything, for a process that outlives the model."""
        self.session.close()
        self._held.close()

    def _start(self, layout: Layout, shelf: "Shelf | None" = None) -> None:
        session = open_session(self._model, self._weights, self._draft, layout)
        session.projector = self._projector
        self.session, self._layout = session, layout
        if session.pooling is None:
            from moorage.plugins.llama.generation import create_generator

            self.generator = self._batcher = create_generator(session, self._model.settings, shelf)
        elif session.pooling == llama.LLAMA_POOLING_TYPE_RANK:
            from moorage.plugins.llama.reranking import LlamaReranker

            self.reranker = LlamaReranker(session, self.tokenizer)
        else:
            from moorage.plugins.llama.embedding import LlamaEmbedder

            self.embedder = LlamaEmbedder(session)

    def _restart(self, layout: Layout, shelf: "Shelf | None") -> None:
        try:
            self._start(layout, shelf)
        except MoorageError as error:
            # Another process took the memory in between. With no context, the runner can only end.
            raise SystemExit(f"The context was lost in a resize. {error}") from error


def _check_draft(target: Weights, draft: Weights) -> None:
    shared = range(min(target.n_vocab, draft.n_vocab) - _VOCABULARY_PADDING)
    text = llama.llama_vocab_get_text
    if (
        abs(target.n_vocab - draft.n_vocab) > _VOCABULARY_PADDING
        or llama.llama_vocab_type(target.vocab) != llama.llama_vocab_type(draft.vocab)
        or any(text(target.vocab, token) != text(draft.vocab, token) for token in shared[::16])
    ):
        raise MoorageError(
            f"The draft model {Path(draft.files[0]).name} has another vocabulary than the main model.",
            "Use a smaller model of the same family, or remove `draft`.",
        )
