"""The body of a request to /v1/chat/completions."""

from typing import Annotated, Any, Literal

from msgspec import Meta, field

from moorage.plugins.openai.choices import MOST_CHOICES
from moorage.plugins.openai.common import (
    Conversing,
    Effort,
    Json,
    ObjectFormat,
    Reasoning,
    Schema,
    TextFormat,
)
from moorage.sdk.web import Harmless, Wire, ignored, refused

_NoAudio = Annotated[Any, refused("Moorage neither hears nor speaks.")]


class Part(Wire, kw_only=True):
    cache_control: Harmless = None
    prompt_cache_breakpoint: Harmless = None


class TextPart(Part, kw_only=True, tag="text"):
    text: str


class RefusalPart(Part, kw_only=True, tag="refusal"):
    refusal: str


class ImageUrl(Wire, kw_only=True):
    url: str
    detail: Harmless = None


class ImagePart(Part, kw_only=True, tag="image_url"):
    image_url: ImageUrl | str


class CalledFunction(Wire, kw_only=True):
    name: str
    arguments: str | Json = "{}"
    parsed_arguments: Harmless = None


class CalledCustom(Wire, kw_only=True):
    name: str
    input: str = ""


class FunctionCall(Wire, kw_only=True, tag="function"):
    implied = True
    function: CalledFunction
    id: str = ""
    index: Harmless = None


class CustomCall(Wire, kw_only=True, tag="custom"):
    custom: CalledCustom
    id: str = ""
    index: Harmless = None


class Turn(Wire, kw_only=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | tuple[TextPart | ImagePart | RefusalPart, ...] = ()
    name: str = ""
    tool_calls: tuple[FunctionCall | CustomCall, ...] = ()
    tool_call_id: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    refusal: str = ""
    annotations: Harmless = None
    parsed: Harmless = None
    cache_control: Harmless = None
    audio: _NoAudio = None
    function_call: Annotated[Any, refused('Use "tool_calls".')] = None


class SchemaFormat(Wire, kw_only=True, tag="json_schema"):
    json_schema: Schema


class ChatBody(Conversing, kw_only=True):
    messages: Annotated[tuple[Turn, ...], Meta(min_length=1)]
    n: Annotated[int, Meta(ge=1, le=MOST_CHOICES)] = 1
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    response_format: TextFormat | ObjectFormat | SchemaFormat | None = None
    tools: tuple[Json, ...] = ()
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    reasoning_effort: Effort | None = None
    reasoning: Reasoning = field(default_factory=Reasoning)
    modalities: tuple[Literal["text"], ...] = ()
    prediction: Harmless = None
    verbosity: Annotated[Any, ignored("Ask for brevity or detail in the prompt.")] = None
    web_search_options: Annotated[Any, ignored("Moorage searches no web.")] = None
    audio: _NoAudio = None
    functions: Annotated[Any, refused('Use "tools".')] = None
    function_call: Annotated[Any, refused('Use "tool_choice".')] = None
