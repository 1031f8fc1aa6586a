"""Turns a request into the tokens of its prompt."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from msgspec import Struct

from moorage.core.errors import BadRequestError, CancelledRequestError
from moorage.core.types.engine import LoadedModel, Media
from moorage.core.types.events import Warned
from moorage.core.types.models import Model
from moorage.core.types.prompts import ChatFormat, Control, Plain, Rendered, Tokenizer
from moorage.core.types.requests import Chat, Completion, GenerateRequest, Image

MAX_TOKEN_CHARACTERS = 64
"""No real text averages more characters a token, so a longer one can be refused without being tokenized."""

_TEXT = (Plain, Control)
_Seen = Media | Sequence[int | Media]


class Prompt(Struct, frozen=True, kw_only=True):
    items: list[int | Media]
    length: int
    """In tokens, those of images included."""
    rendered: Rendered
    warnings: tuple[Warned, ...] = ()


class PromptBuilder:
    def __init__(self, model: Model, loaded: LoadedModel, tokenizer: Tokenizer, chat: ChatFormat) -> None:
        self._model = model
        self._loaded = loaded
        self._tokenizer = tokenizer
        self._chat = chat

    def build(
        self,
        request: GenerateRequest,
        wanted: Callable[[], bool],
        scope: str | None,
        source: Chat | Completion,
    ) -> Prompt:
        """The prompt for `request`, with `source` as its input. It stops between images once not `wanted`.

        The tokenizer may cache its work under `scope`, if there is one.
        """
        rendered = self._chat.render(source, request.format)
        if source.grammar and not rendered.grammar:
            raise BadRequestError(
                "This model's chat format takes no grammar.", "Leave it out.", field="grammar"
            )
        check_tokens(request.prefix, self._tokenizer)
        warnings: list[Warned] = []
        parts: list[Plain | Control | int | Media] = []
        for segment in rendered.segments:
            if not wanted():
                raise CancelledRequestError("The request was cancelled.")
            if isinstance(segment, Image):
                seen = self._see(segment, source, warnings)
                parts += seen if isinstance(seen, Sequence) else [seen]
            else:
                parts.append(segment)
        items: list[int | Media] = [*request.prefix]
        cached = getattr(self._tokenizer, "encode_cached", None)
        encode = partial(cached, scope=scope) if cached and scope is not None else self._tokenizer.encode
        for is_text, group in groupby(parts, key=lambda part: isinstance(part, _TEXT)):
            run: list[Any] = list(group)
            items += encode(run, add_special=not items) if is_text else run
        items = items or [*self._opening()]
        length = sum(1 if isinstance(item, int) else item.tokens for item in items)
        return Prompt(items=items, length=length, rendered=rendered, warnings=tuple(dict.fromkeys(warnings)))

    def _opening(self) -> list[int]:
        """What an empty prompt starts from: a model needs at least one token."""
        vocabulary = self._tokenizer.vocabulary
        start = vocabulary.controls.get(vocabulary.bos)
        if start is None:
            raise BadRequestError("The prompt is empty.", "Give the model some text to continue.")
        return [start]

    def _see(self, image: Image, source: Chat | Completion, warnings: list[Warned]) -> _Seen | Plain:
        """Only an image that the user has just sent is refused. Any other would end the conversation."""
        try:
            return self._prepare(image)
        except BadRequestError as error:
            if isinstance(source, Completion) or any(
                last.role == "user" and image in last.content for last in source.messages[-1:]
            ):
                raise
            warnings.append(Warned("content_left_out", f"{error.cause} A placeholder stands for the image."))
            return Plain("[image not shown]")

    def _prepare(self, image: Image) -> _Seen:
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
