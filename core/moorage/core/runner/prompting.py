"""Turns a request into the tokens of its prompt."""

from itertools import groupby

from msgspec import Struct

from moorage.core.errors import BadRequestError
from moorage.core.types.engine import LoadedModel, Media
from moorage.core.types.models import Model
from moorage.core.types.prompts import ChatFormat, Rendered, Tokenizer
from moorage.core.types.requests import Chat, Completion, GenerateRequest, Image

MAX_TOKEN_CHARACTERS = 64
"""No real text averages more characters a token, so a longer one can be refused without being tokenized."""


class Prompt(Struct, frozen=True, kw_only=True):
    items: list[int | Media]
    length: int
    """In tokens, those of images included."""
    rendered: Rendered


class Prompter:
    def __init__(self, model: Model, loaded: LoadedModel, tokenizer: Tokenizer, chat: ChatFormat) -> None:
        self._model = model
        self._loaded = loaded
        self._tokenizer = tokenizer
        self._chat = chat

    def build(self, request: GenerateRequest, source: Chat | Completion) -> Prompt:
        """The prompt for `request`, with `source` as its input."""
        rendered = self._chat.render(source, request.format)
        check_tokens(request.prefix, self._tokenizer)
        items: list[int | Media] = [*request.prefix]
        for is_image, run in groupby(rendered.segments, key=lambda segment: isinstance(segment, Image)):
            segments = list(run)
            if is_image:
                items += [self._see(segment) for segment in segments if isinstance(segment, Image)]
            else:
                texts = [segment for segment in segments if not isinstance(segment, Image)]
                items += self._tokenizer.encode(texts, add_special=not items)
        items = items or [*self._opening()]
        length = sum(1 if isinstance(item, int) else item.tokens for item in items)
        return Prompt(items=items, length=length, rendered=rendered)

    def _opening(self) -> list[int]:
        """What an empty prompt starts from: a model needs at least one token."""
        vocabulary = self._tokenizer.vocabulary
        start = vocabulary.controls.get(vocabulary.bos)
        if start is None:
            raise BadRequestError("The prompt is empty.", "Give the model some text to continue.")
        return [start]

    def _see(self, image: Image) -> Media:
        media = self._loaded.prepare_image(image)
        if media is not None:
            return media
        if self._model.projector and not self._model.settings.vision:
            remedy = "Remove `vision = false` from its config, or send text only."
        else:
            remedy = "Use a model that has a vision projector, or send text only."
        raise BadRequestError(f'Model "{self._model.name}" cannot see images.', remedy)


def check_tokens(tokens: tuple[int, ...], tokenizer: Tokenizer) -> None:
    size = tokenizer.vocabulary.size
    for token in tokens:
        if not 0 <= token < size:
            raise BadRequestError(
                f"Token {token} is not in this model's vocabulary of {size:,}.",
                "Send text, or tokens that came from this model.",
            )
