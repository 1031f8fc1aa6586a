"""The body of a request to /v1/responses."""

from typing import Annotated, Any, Literal

from msgspec import field

from moorage.plugins.apis.openai.common import Conversing, Json, NoFiles, Reasoning
from moorage.plugins.apis.openai.formats import Format
from moorage.sdk.web import Harmless, Wire, ignored, refused

_NoState = Annotated[Any, refused('Send the conversation in "input", or give "previous_response_id".')]


class Words(Wire, kw_only=True):
    text: str
    annotations: Harmless = None
    logprobs: Harmless = None
    parsed: Harmless = None
    prompt_cache_breakpoint: Harmless = None


class InputText(Words, tag="input_text"):
    pass


class OutputText(Words, tag="output_text"):
    pass


class PlainText(Words, tag="text"):
    pass


class Refusal(Wire, kw_only=True, tag="refusal"):
    refusal: str


class InputImage(Wire, kw_only=True, tag="input_image"):
    image_url: str = ""
    file_id: NoFiles = None
    detail: Harmless = None
    prompt_cache_breakpoint: Harmless = None


Part = InputText | OutputText | PlainText | InputImage | Refusal
Content = str | tuple[Json, ...]
"""Parts, like items, are read one at a time, so that one which cannot be taken costs only itself."""


class Item(Wire, kw_only=True):
    id: Harmless = None
    status: Harmless = None
    internal_chat_message_metadata_passthrough: Harmless = None


class InputMessage(Item, kw_only=True, tag="message"):
    implied = True
    role: str
    content: Content = ()
    phase: Harmless = None


class AgentMessage(Item, kw_only=True, tag="agent_message"):
    """What one of Codex's agents says to another."""

    author: str = ""
    recipient: Harmless = None
    content: Content = ()


class Call(Item, kw_only=True):
    name: str
    call_id: str = ""
    namespace: str = ""
    caller: Harmless = None


class FunctionCall(Call, kw_only=True, tag="function_call"):
    arguments: str = "{}"
    parsed_arguments: Harmless = None


class CustomCall(Call, kw_only=True, tag="custom_tool_call"):
    input: str = ""


class Output(Item, kw_only=True):
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    output: Content = ()


class FunctionOutput(Output, tag="function_call_output"):
    pass


class CustomOutput(Output, tag="custom_tool_call_output"):
    pass


class SearchCall(Item, kw_only=True, tag="tool_search_call"):
    call_id: str = ""
    arguments: str | Json = "{}"
    execution: Harmless = None
    created_by: Harmless = None


class SearchOutput(Item, kw_only=True, tag="tool_search_output"):
    call_id: str = ""
    tools: tuple[Json, ...] = ()
    execution: Harmless = None
    created_by: Harmless = None


class AdditionalTools(Item, kw_only=True, tag="additional_tools"):
    tools: tuple[Json, ...] = ()
    role: Harmless = None


class Thought(Wire, kw_only=True):
    text: str
    type: Harmless = None


class ReasoningItem(Item, kw_only=True, tag="reasoning"):
    summary: tuple[Thought, ...] = ()
    content: tuple[Thought, ...] = ()
    encrypted_content: Harmless = None


class TextSettings(Wire, kw_only=True):
    format: Format | None = None
    verbosity: Harmless = None


class ToolUpdate(Wire, kw_only=True):
    add: tuple[Json, ...] = ()
    remove: tuple[Json, ...] = ()
    replace: tuple[Json, ...] = ()


class ConfigurationUpdate(Item, kw_only=True, tag="configuration_update"):
    reasoning: Reasoning = field(default_factory=Reasoning)
    text: TextSettings = field(default_factory=TextSettings)
    tools: ToolUpdate = field(default_factory=ToolUpdate)


InputItem = (
    InputMessage
    | AgentMessage
    | FunctionCall
    | CustomCall
    | SearchCall
    | FunctionOutput
    | CustomOutput
    | SearchOutput
    | ReasoningItem
    | AdditionalTools
    | ConfigurationUpdate
)


class ResponsesBody(Conversing, kw_only=True):
    input: str | tuple[Json, ...] = ()
    previous_response_id: str = ""
    store: bool = True
    instructions: str | None = None
    max_output_tokens: int | None = None
    text: TextSettings = field(default_factory=TextSettings)
    tools: tuple[Json, ...] = ()
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    include: tuple[str, ...] = ()
    truncation: Literal["auto", "disabled"] = "disabled"
    client_metadata: Harmless = None
    max_tool_calls: Harmless = None
    storage_routing: Harmless = None
    access_programs: Harmless = None
    context_management: Annotated[Any, ignored("Moorage does not compact a conversation.")] = None
    conversation: _NoState = None
    prompt: _NoState = None
    background: Annotated[Any, refused("Wait for the reply, or stream it.")] = None
