"""The body of a request to /v1/chat/completions."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from moorage.plugins.apis.openai.choices import MOST_CHOICES
from moorage.plugins.apis.openai.common import Conversing, Effort, Json
from moorage.sdk.web import Harmless, Wire, ignored, refused

_NO_AUDIO = "Moorage neither hears nor speaks."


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


AnyPart = TextPart | ImagePart | RefusalPart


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


AnyCall = FunctionCall | CustomCall


class ChatCompletionMessageParam(Wire, kw_only=True):
    """Its parts and calls are read one at a time, so that one which cannot be taken costs only itself."""

    role: str
    content: str | tuple[Json, ...] = ()
    name: str = ""
    tool_calls: tuple[Json, ...] = ()
    function_call: Json | None = None
    tool_call_id: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    refusal: str = ""
    annotations: Harmless = None
    parsed: Harmless = None
    cache_control: Harmless = None
    audio: Annotated[Any, ignored(_NO_AUDIO)] = None


class ChatBody(Conversing, kw_only=True):
    model: str = ""
    messages: Annotated[tuple[ChatCompletionMessageParam, ...], Meta(min_length=1)]
    n: Annotated[int, Meta(ge=1, le=MOST_CHOICES)] = 1
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    tools: tuple[Json, ...] = ()
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    reasoning_effort: Effort | None = None
    store: Annotated[Any, ignored("Only /v1/responses stores a conversation.")] = None
    modalities: tuple[Literal["text"], ...] = ()
    prediction: Harmless = None
    verbosity: Annotated[Any, ignored("Ask for brevity or detail in the prompt.")] = None
    web_search_options: Annotated[Any, ignored("Moorage searches no web.")] = None
    audio: Annotated[Any, refused(_NO_AUDIO)] = None
    functions: Annotated[Any, refused('Use "tools".')] = None
    function_call: Annotated[Any, refused('Use "tool_choice".')] = None


class TemplateBody(ChatBody, kw_only=True):
    add_generation_prompt: bool = True
