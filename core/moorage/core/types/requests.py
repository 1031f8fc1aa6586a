"""The neutral requests that every dialect is translated into."""

from typing import Any, Literal

from msgspec import Struct

from moorage.core.types.events import Warned
from moorage.core.types.options import Options
from moorage.core.types.settings import Overflow


class Image(Struct, frozen=True, tag="image"):
    """An image file's bytes, in whatever format the client sent."""

    data: bytes


class ToolCall(Struct, frozen=True, kw_only=True):
    name: str
    arguments: str
    """A JSON object, as text."""
    id: str = ""


class Message(Struct, frozen=True, kw_only=True):
    role: Literal["system", "user", "assistant", "tool"]
    content: tuple[str | Image, ...] = ()
    thinking: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    name: str = ""
    """For a tool's result, the tool. Some clients leave this or the call's id out."""

    @property
    def text(self) -> str:
        return "".join(part for part in self.content if isinstance(part, str))


class Tool(Struct, frozen=True, kw_only=True):
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}
    """A JSON Schema, whole, as the client sent it."""
    strict: bool = False


class Chat(Struct, frozen=True, kw_only=True, tag="chat"):
    """A conversation, for the model's template. A last message from the assistant is continued."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    tool_name: str | None = None
    """With `required`, the one tool that must be called."""
    parallel_tool_calls: bool = True
    think: bool | None = None
    """None leaves it to the model."""
    effort: str | None = None
    template: str | None = None
    """Stands in for the model's template, for this request."""
    template_arguments: dict[str, Any] = {}


class Completion(Struct, frozen=True, kw_only=True, tag="completion"):
    """Text to continue, with no template."""

    text: str = ""
    raw: bool = False
    """Whether the spelling of a control token in `text` becomes that token."""
    suffix: str | None = None
    """Asks the model to fill in the middle."""
    images: tuple[Image, ...] = ()


class JsonFormat(Struct, frozen=True):
    """The reply must be JSON: any object, or one that follows the schema."""

    schema: dict[str, Any] | None = None


class Request(Struct, frozen=True, kw_only=True):
    """What every request that needs a loaded model has. Alone, it asks only for the load."""

    model: str
    options: Options = Options()
    keep_alive: float | None = None
    """Seconds to stay loaded once idle; infinity for ever. None never shortens what is in force."""
    warnings: tuple[Warned, ...] = ()
    """What the dialect found amiss in the request's fields. Core logs these and sends them on."""


class GenerateRequest(Request, frozen=True, kw_only=True, tag="generate"):
    input: Chat | Completion
    prefix: tuple[int, ...] = ()
    """Tokens that come before the input."""
    format: JsonFormat | None = None
    logprobs: int | None = None
    """How many alternatives to report beside each token's log probability; None reports nothing."""
    overflow: Overflow = "error"
    """What the dialect's clients expect of a prompt that is too long. The config wins."""
    return_tokens: bool = False
    """Whether `Finished.tokens` should hold the prompt and the reply."""


class EmbedRequest(Request, frozen=True, kw_only=True, tag="embed"):
    inputs: tuple[str, ...]
    truncate: bool = False
    dimensions: int | None = None
    normalize: bool = True


class RerankRequest(Request, frozen=True, kw_only=True, tag="rerank"):
    query: str
    documents: tuple[str, ...]
    truncate: bool = False


class Caller(Struct, frozen=True, kw_only=True):
    """Who is asking."""

    request_id: str
    key: str = ""
    """The name of the API key; never the key. Callers with different names share no cached prefix."""
    admin: bool = True
    client: str = ""
    """The User-Agent."""
    local: bool = False
    """True only on the command line, where a model may be named by its path."""
