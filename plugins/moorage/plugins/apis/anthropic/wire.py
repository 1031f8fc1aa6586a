"""The body of a request to /v1/messages."""

from typing import Annotated, Any, Literal

from msgspec import Meta, field

from moorage.sdk import AdapterScale
from moorage.sdk.web import Harmless, Wire, ignored, refused

Json = dict[str, Any]

_NoState = Annotated[Any, refused("Moorage stores nothing. Send the whole conversation.")]


class Block(Wire, kw_only=True):
    cache_control: Harmless = None


class TextBlock(Block, kw_only=True, tag="text"):
    text: str
    citations: Harmless = None
    parsed_output: Harmless = None


class Base64Source(Wire, kw_only=True, tag="base64"):
    data: str
    media_type: Harmless = None


class UrlSource(Wire, kw_only=True, tag="url"):
    url: str


class ImageBlock(Block, kw_only=True, tag="image"):
    source: Base64Source | UrlSource


class TextSource(Wire, kw_only=True, tag="text"):
    data: str
    media_type: Harmless = None


class ContentSource(Wire, kw_only=True, tag="content"):
    content: str | tuple[TextBlock | ImageBlock, ...]


class Citations(Wire, kw_only=True):
    enabled: Annotated[Any, ignored("Replies carry no citations.")] = None


class DocumentBlock(Block, kw_only=True, tag="document"):
    source: TextSource | ContentSource
    title: str = ""
    context: str = ""
    citations: Citations | None = None


class SearchResultBlock(Block, kw_only=True, tag="search_result"):
    source: str
    title: str = ""
    content: tuple[TextBlock, ...] = ()
    citations: Citations | None = None


class ToolReferenceBlock(Block, kw_only=True, tag="tool_reference"):
    tool_name: str


Material = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock


class ToolUseBlock(Block, kw_only=True, tag="tool_use"):
    name: str
    id: str = ""
    input: Json = field(default_factory=dict)
    caller: Harmless = None


class ToolResultBlock(Block, kw_only=True, tag="tool_result"):
    tool_use_id: str = ""
    content: str | tuple[Json, ...] = ()
    is_error: bool = False


class ThinkingBlock(Block, kw_only=True, tag="thinking"):
    thinking: str = ""
    signature: Harmless = None


class RedactedThinkingBlock(Block, kw_only=True, tag="redacted_thinking"):
    data: Harmless = None


class NamedTool(Wire, kw_only=True, tag="tool_reference"):
    name: str


class DefinedTool(Wire, kw_only=True, tag="tool_definition"):
    definition: Json


class ToolChange(Block, kw_only=True):
    tool: NamedTool | DefinedTool


class ToolAdditionBlock(ToolChange, tag="tool_addition"):
    pass


class ToolRemovalBlock(ToolChange, tag="tool_removal"):
    pass


AnyBlock = (
    Material
    | ToolUseBlock
    | ToolResultBlock
    | ThinkingBlock
    | RedactedThinkingBlock
    | ToolAdditionBlock
    | ToolRemovalBlock
)


class OutputFormat(Wire, kw_only=True, tag="json_schema"):
    schema: Json


class OutputConfig(Wire, kw_only=True):
    effort: str | None = None
    format: OutputFormat | None = None


class MessageParam(Wire, kw_only=True):
    """Its blocks are read one at a time, so that one which cannot be taken costs only itself."""

    role: str
    content: str | tuple[Json, ...] = ()
    output_config: OutputConfig = field(default_factory=OutputConfig)
    """Holds from this message on."""


class ClientTool(Block, kw_only=True, tag="custom"):
    implied = True
    name: str
    description: str = ""
    input_schema: Json = field(default_factory=dict)
    strict: bool = False
    input_examples: tuple[Json, ...] = ()
    defer_loading: bool = False
    eager_input_streaming: Harmless = None
    allowed_callers: Harmless = None


class ToolChoice(Wire, kw_only=True):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Wire, kw_only=True):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None
    display: Harmless = None


class MessagesBody(Wire, kw_only=True):
    """Sampling fields are checked when they are read as `Options`, which has their ranges."""

    model: str
    messages: Annotated[tuple[MessageParam, ...], Meta(min_length=1)]
    system: str | tuple[TextBlock, ...] = ()
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    stream: bool = False
    temperature: Any = None
    top_p: Any = None
    top_k: Any = None
    stop_sequences: tuple[str, ...] = ()
    tools: tuple[Json, ...] = ()
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    thinking: Thinking | None = None
    output_config: OutputConfig = field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None
    context_management: Annotated[Any, ignored("The model is shown the whole conversation.")] = None
    metadata: Harmless = None
    cache_control: Harmless = None
    service_tier: Harmless = None
    speed: Harmless = None
    inference_geo: Harmless = None
    diagnostics: Harmless = None
    mcp_servers: Annotated[Any, ignored("Moorage connects to no other server.")] = None
    container: Annotated[Any, ignored("Moorage runs no code.")] = None
    lora: tuple[AdapterScale, ...] = ()
    thread: _NoState = None
    resumption: _NoState = None
