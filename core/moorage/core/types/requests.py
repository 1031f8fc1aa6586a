"""The neutral requests that every dialect is translated into."""

from fnmatch import fnmatchcase
from typing import Annotated, Any, ClassVar, Literal, TypeVar, get_args

from msgspec import Meta, Struct, convert, structs

from moorage.core.types.events import Result, Warned
from moorage.core.types.options import Effort, Options
from moorage.core.types.settings import Overflow

_S = TypeVar("_S", bound=Struct)

BACKGROUND_PRIORITY = 100
"""From this priority on, nobody waits for a reply: such work runs in wide batches and in short steps."""

_BYTES_PER_TOKEN = 4
_PROMPT_FIELDS = ("input", "prefix", "inputs", "query", "documents", "json")
_TOKENS_PER_ITEM = 2
"""The control tokens around each input or message."""
_MEDIA_FIELDS = ("image", "images", "image_url", "url", "mask", "audio", "ref_audio", "voice", "file")


class Image(Struct, frozen=True, tag="image"):
    """An image file's bytes, in whatever format the client sent."""

    data: bytes


class ToolCall(Struct, frozen=True, kw_only=True):
    """A call of a tool, in an earlier message of a chat."""

    name: str
    arguments: str
    """A JSON object, as text."""
    id: str = ""


class Message(Struct, frozen=True, kw_only=True):
    """One message of a chat."""

    role: Literal["system", "user", "assistant", "tool"]
    content: tuple[str | Image, ...] = ()
    thinking: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    name: str = ""
    """For a tool's result, the tool. Some clients leave this or the call's id out."""
    custom_role: str = ""
    """A role that only some templates read, such as `control` or `document`. `role` is then `user`."""

    @property
    def text(self) -> str:
        return "".join(part for part in self.content if isinstance(part, str))


class Tool(Struct, frozen=True, kw_only=True):
    """A function that the model may call."""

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
    thinking_budget: int | None = None
    """The most tokens to spend on thinking."""
    grammar: str | None = None
    """What the answer must match, in GBNF. It cannot be combined with a format."""

    @property
    def other_efforts(self) -> list[str]:
        """The usual levels to try if a model lacks `effort`: the nearest first, and of two the higher."""
        levels = get_args(Effort)[::-1]
        asked = levels.index(self.effort if self.effort in levels else "medium")
        return sorted(
            (one for one in levels if one != self.effort), key=lambda one: abs(levels.index(one) - asked)
        )


class Completion(Struct, frozen=True, kw_only=True, tag="completion"):
    """Text to continue, with no template."""

    text: str = ""
    raw: bool = False
    """Whether the spelling of a control token in `text` becomes that token."""
    suffix: str | None = None
    """Asks the model to fill in the middle."""
    images: tuple[Image, ...] = ()
    grammar: str | None = None
    """As in `Chat`."""
    files: tuple[tuple[str, str], ...] = ()
    """With a suffix: the names and texts of other files, which the model reads first."""


class JsonFormat(Struct, frozen=True):
    """The reply must be JSON: any object, or one that follows the schema."""

    schema: dict[str, Any] | None = None
    strict: bool = False
    """Whether a schema that cannot be enforced whole is refused. Otherwise the rest is, with a warning."""


class AdapterScale(Struct, frozen=True, kw_only=True):
    """How strongly one of a model's `all_adapters` applies to a reply. Added in 0.3."""

    id: Annotated[int, Meta(ge=0, lt=2**31)]
    scale: Annotated[float, Meta(ge=-100, le=100)] = 1


class Request(Struct, frozen=True, kw_only=True):
    """What every request that needs a loaded model has. Alone, it asks only for the load."""

    model: str
    options: Options = Options()
    keep_alive: float | None = None
    """Seconds to stay loaded once idle; infinity for ever. None never shortens what is in force."""
    warnings: tuple[Warned, ...] = ()
    """What the dialect found amiss in the request's fields. Core logs these and sends them on."""
    extra: dict[str, Any] = {}
    """The fields that plugins have declared, as JSON values, where they differ from their defaults."""
    max_prompt_tokens: int | None = None
    """What a quota allows. A runner that counts more computes nothing, and raises `RateLimitError` with the
    detail `prompt_tokens`."""

    takes_slot: ClassVar[bool] = False
    """Whether it is one of the `parallel` that a model runs at once."""
    result_type: ClassVar[type[Result]] = Result
    """For a plugin's own kind that is served in a runner: the type of its last event."""

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag or "load")

    def plugin_fields(self, kind: type[_S]) -> _S:
        """A plugin's own fields, as the `request_fields` of its manifest."""
        own = {name: self.extra[name] for name in kind.__struct_encode_fields__ if name in self.extra}
        return convert(own, kind, str_keys=True)


class GenerateRequest(Request, frozen=True, kw_only=True, tag="generate"):
    """Asks for a reply to a chat, or for the continuation of a text."""

    input: Chat | Completion
    prefix: tuple[int, ...] = ()
    """Tokens that come before the input."""
    format: JsonFormat | None = None
    logprobs: int | None = None
    """How many alternatives to report beside each token's log probability; None reports nothing."""
    prompt_logprobs: bool = False
    """With `logprobs`: whether to report those of the prompt's tokens too. Added in 0.3."""
    overflow: Overflow = "error"
    """What the dialect's clients expect of a prompt that is too long. The config wins."""
    return_tokens: bool = False
    """Whether `Finished.tokens` should hold the prompt and the reply."""
    cache_prompt: bool = True
    """False computes the whole prompt, whatever the prefix cache holds."""
    cache_salt: str = ""
    """Divides a key's prefix cache: requests share prefixes only if their salts are equal."""
    lora: tuple[AdapterScale, ...] = ()
    """If it lists any, only those adapters apply, at these scales. Added in 0.3."""
    choices: int = 1
    """How many replies the client has asked for to this prompt. Each is a request of its own."""
    prompt_id: str = ""
    """Choices that have the same one are charged once for their prompt: the first to start is."""

    takes_slot: ClassVar[bool] = True


class CountTokensRequest(GenerateRequest, frozen=True, kw_only=True, tag="count_tokens"):
    """Asks only for the length of the prompt; with `return_tokens`, also for its tokens and its text."""

    takes_slot: ClassVar[bool] = False


class TokenizeRequest(Request, frozen=True, kw_only=True, tag="tokenize"):
    """Asks for the tokens of a text."""

    text: str
    add_special: bool = False
    """Whether to add what the model expects around a whole input, such as BOS."""
    parse_special: bool = True
    """Whether the spelling of a control token becomes that token."""
    with_pieces: bool = False


class DetokenizeRequest(Request, frozen=True, kw_only=True, tag="detokenize"):
    """Asks for the text of some tokens."""

    tokens: tuple[int, ...]


class EmbedRequest(Request, frozen=True, kw_only=True, tag="embed"):
    """Asks for one vector for each text."""

    inputs: tuple[str, ...]
    truncate: bool = False
    dimensions: int | None = None
    normalize: bool = True
    exact_dimensions: bool = True
    """Whether more `dimensions` than the model has are refused. Otherwise they earn a warning."""
    input_type: str = ""
    """Chooses the model's prompt, such as `query` or `document`. Core puts that before each input."""
    max_input_tokens: int | None = None
    """A limit on each input, where it is lower than the model's."""


class RerankRequest(Request, frozen=True, kw_only=True, tag="rerank"):
    """Asks how relevant each document is to a query."""

    query: str
    documents: tuple[str, ...]
    truncate: bool = False
    max_input_tokens: int | None = None
    """A limit on the query and a document together, where it is lower than the model's."""
    max_document_tokens: int | None = None


class Caller(Struct, frozen=True, kw_only=True):
    """Who is asking. An authenticator sets the first five fields, and core the rest."""

    key: str = ""
    """The name of the API key or the user; never a secret. Callers with different names share no prefix."""
    admin: bool = False
    models: tuple[str, ...] | None = None
    """The only models that it may use or see, as names or patterns. Core adds those that an alias allows."""
    scope: str = ""
    """If set, it may use only the routes of this scope."""
    priority: int = 0
    """Of its requests. Lower runs sooner. Added in 0.3."""
    request_id: str = ""
    client: str = ""
    """The User-Agent."""
    address: str = ""
    """The client's IP address: that of the connection, or the one that a trusted proxy names."""
    traceparent: str = ""
    """The W3C header, if the client sent a valid one."""
    local: bool = False
    """True only on the command line, where a model may be named by its path."""
    via: str = ""
    """The server that handed the request on, having applied its plugins and limits. Added in 0.3."""
    preemptible: bool = False
    """Set by a plugin that sends a request again after an `OverloadedError`. Such a request gets that error
    rather than evict a model that is in use, or hold up its own model's unload. A quota fails it, and never
    cuts its reply short. Added in 0.3."""

    def may_use(self, *names: str) -> bool:
        """Whether it may use the model that has these names."""
        return self.models is None or any(
            fnmatchcase(canonical_name(name), canonical_name(each)) for name in names for each in self.models
        )

    def with_priority(self, asked: int) -> "Caller":
        """Any caller may make its requests less urgent. Only an admin may make them more so."""
        return structs.replace(self, priority=asked if self.admin else max(asked, self.priority))

    def may_see_key(self, key: str) -> bool:
        """Whether it may know of the requests, warnings and usage of the key that has this name."""
        return self.admin or self.scope == "metrics" or key == self.key


def estimate_prompt_tokens(request: Request) -> int:
    """By the length of the request's text, for where no tokenizer is at hand. Images count for nothing."""
    size = sum(_text_bytes(getattr(request, name, None)) for name in _PROMPT_FIELDS)
    if isinstance(request, RerankRequest):  # the query is read again with each document
        size += _text_bytes(request.query) * (len(request.documents) - 1)
    return -(-size // _BYTES_PER_TOKEN)


def _text_bytes(value: object, *, is_media: bool = False) -> int:
    """What is a token by itself, as a digit is in most vocabularies, counts for a token's bytes."""
    match value:
        case str() if not (is_media and value.startswith("data:")):
            data = value.encode(errors="replace")
            digits = len(data) - len(data.translate(None, b"0123456789"))
            return len(data) + digits * (_BYTES_PER_TOKEN - 1)
        case tuple() | list():
            around = _TOKENS_PER_ITEM * _BYTES_PER_TOKEN
            return sum(
                _BYTES_PER_TOKEN if type(item) is int else around + _text_bytes(item, is_media=is_media)
                for item in value
            )
        case dict():
            return sum(
                len(str(name)) + _text_bytes(item, is_media=name in _MEDIA_FIELDS)
                for name, item in value.items()
            )
        case Struct():
            return sum(map(_text_bytes, structs.astuple(value)))
    return 0


def images_of(source: Chat | Completion) -> list[Image]:
    parts = [p for m in source.messages for p in m.content] if isinstance(source, Chat) else source.images
    return [part for part in parts if isinstance(part, Image)]


def canonical_name(name: str) -> str:
    """Models' names ignore case, and `:latest` is optional."""
    return name.strip().lower().removesuffix(":latest")
