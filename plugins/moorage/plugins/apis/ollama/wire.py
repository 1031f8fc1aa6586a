"""The bodies of Ollama's requests."""

from typing import Annotated, Any, Literal

from msgspec import Meta, field

from moorage.sdk import AdapterScale, Options
from moorage.sdk.web import Harmless, NoLora, NoTemplate, Wire, ignored, refused

_Obsolete = Annotated[Any, ignored("Ollama has dropped it too.")]
_TopLevel = Annotated[Any, ignored('It belongs beside "options", not inside.')]
_ImageOutput = Annotated[Any, refused("Moorage generates no images.")]


class WireOptions(Options, frozen=True, kw_only=True):
    num_keep: Annotated[Any, ignored("The context is never shifted, so nothing needs keeping.")] = None
    main_gpu: Annotated[Any, ignored('Set the model\'s "devices" in the config.')] = None
    draft_num_predict: Annotated[Any, ignored("The length of a draft adapts by itself.")] = None
    use_mmap: bool = True
    use_mlock: _Obsolete = None
    numa: _Obsolete = None
    low_vram: _Obsolete = None
    f16_kv: _Obsolete = None
    logits_all: _Obsolete = None
    vocab_only: _Obsolete = None
    embedding_only: _Obsolete = None
    tfs_z: _Obsolete = None
    penalize_newline: _Obsolete = None
    max_tokens: Annotated[Any, ignored('Did you mean "num_predict"?')] = None
    keep_alive: _TopLevel = None
    format: _TopLevel = None
    grammar: _TopLevel = None


class Named(Wire, kw_only=True):
    model: str = ""
    name: str = ""
    """The older spelling. Some clients send both, and leave either one empty."""


class Loading(Named, kw_only=True):
    options: WireOptions = field(default_factory=WireOptions)
    keep_alive: float | str | None = None


class Generating(Loading, kw_only=True):
    lora: tuple[AdapterScale, ...] = ()
    stream: bool = True
    format: Literal["json"] | dict[str, Any] | None = None
    grammar: str | None = None
    think: bool | Literal["minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] = 0
    shift: Annotated[Any, ignored('A reply that fills the context stops with "length".')] = None


class GenerateBody(Generating, kw_only=True):
    prompt: str = ""
    suffix: str | None = None
    system: str = ""
    template: str | None = None
    context: tuple[Annotated[int, Meta(ge=0, lt=2**31)], ...] = ()
    raw: bool = False
    images: tuple[str, ...] = ()
    truncate: Annotated[Any, ignored("A prompt that is too long gets an error; it is never cut.")] = None
    messages: Annotated[Any, refused("Send a conversation to /api/chat.")] = None
    width: _ImageOutput = None
    height: _ImageOutput = None
    steps: _ImageOutput = None


class CalledFunction(Wire, kw_only=True):
    name: str
    arguments: dict[str, Any] | str = "{}"
    index: Harmless = None


class Call(Wire, kw_only=True):
    function: CalledFunction
    id: str = ""
    type: Harmless = None


class ChatMessage(Wire, kw_only=True):
    role: str
    content: str = ""
    thinking: str = ""
    images: tuple[str, ...] = ()
    tool_calls: tuple[Call, ...] = ()
    tool_call_id: str = ""
    tool_name: str = ""
    name: str = ""


class Function(Wire, kw_only=True):
    name: str
    description: str = ""
    parameters: dict[str, Any] = field(default_factory=dict)
    strict: bool = False


class FunctionTool(Wire, kw_only=True):
    function: Function
    type: Harmless = None
    items: Harmless = None


class ChatBody(Generating, kw_only=True):
    messages: tuple[ChatMessage, ...] = ()
    tools: tuple[FunctionTool, ...] = ()
    truncate: bool = True
    system: Annotated[Any, ignored('Put it in "messages", with the role "system".')] = None
    images: Annotated[Any, ignored("Put them in the message that they belong to.")] = None
    tool_choice: Annotated[Any, ignored("It is enforced on /v1/chat/completions.")] = None
    prompt: Annotated[Any, refused('Put it in "messages", or send it to /api/generate.')] = None


class EmbedBody(Loading, kw_only=True):
    input: str | tuple[str, ...] = ()
    input_type: str = ""
    truncate: bool = True
    dimensions: Annotated[int, Meta(lt=2**31)] = 0
    prompt: Annotated[Any, refused('This route takes "input"; /api/embeddings takes "prompt".')] = None
    lora: NoLora = None
    template: NoTemplate = None


class EmbeddingsBody(Loading, kw_only=True):
    prompt: str = ""
    lora: NoLora = None
    template: NoTemplate = None
    input: Annotated[Any, refused('This route takes "prompt"; /api/embed takes "input".')] = None


class ShowBody(Named, kw_only=True):
    system: str = ""
    verbose: Annotated[Any, ignored("Long lists, such as the vocabulary, are always left out.")] = None
    template: Harmless = None
    options: Harmless = None
