"""The shapes of a `prompt`: a text, tokens, both mixed, a text with images, or a list of any of those."""

from typing import Any, NamedTuple

from moorage.plugins.apis.images import inline_image
from moorage.plugins.apis.llama_server import wire
from moorage.plugins.apis.llama_server.tokens import tokens_of
from moorage.sdk import BadRequestError, Completion, TokenizeRequest
from moorage.sdk.web import Exchange

MEDIA_MARKER = "<__media__>"
_MOST_TEXTS = 256
"""In one prompt that mixes them with tokens. Each is a request to the model."""


class Prompt(NamedTuple):
    input: Completion
    tokens: tuple[int, ...] = ()


def split_prompts(given: Any) -> list[Any]:
    """A list with a token in it is one prompt. Any other is a list of prompts."""
    is_several = isinstance(given, list) and given and not any(type(item) is int for item in given)
    return list(given) if is_several else [given]


async def read_prompt(exchange: Exchange, model: str, given: Any) -> Prompt:
    if isinstance(given, str):
        return Prompt(Completion(text=given, raw=True))
    if isinstance(given, dict):
        return Prompt(_with_images(exchange.fields.read(wire.MediaPrompt, given, "prompt")))
    parts = exchange.fields.read(tuple[wire.Token | str, ...], given, "prompt")
    if sum(isinstance(part, str) for part in parts) > _MOST_TEXTS:
        raise BadRequestError(
            f'"prompt" mixes over {_MOST_TEXTS} texts with tokens.', "Join some.", field="prompt"
        )
    tokens: list[int] = []
    for at, part in enumerate(parts):
        if isinstance(part, int):
            tokens.append(part)
        else:
            tokens += (
                await tokens_of(exchange, TokenizeRequest(model=model, text=part, add_special=not at))
            ).tokens
    return Prompt(Completion(), tuple(tokens))


def _with_images(prompt: wire.MediaPrompt) -> Completion:
    data = (prompt.multimodal_data,) if isinstance(prompt.multimodal_data, str) else prompt.multimodal_data
    first, *rest = prompt.prompt_string.split(MEDIA_MARKER) if data else [prompt.prompt_string]
    if len(rest) != len(data):
        raise BadRequestError(
            f"The prompt has {len(rest)} {MEDIA_MARKER} for {len(data)} images.",
            "Put one where each image belongs.",
            field="prompt",
        )
    text = first + "".join(f"[img-{at}]{after}" for at, after in enumerate(rest))
    images = tuple(inline_image(image, "prompt.multimodal_data") for image in data)
    return Completion(text=text, raw=True, images=images)
