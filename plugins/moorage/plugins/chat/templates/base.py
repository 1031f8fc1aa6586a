"""What a template is given, in either language."""

from typing import Any, Protocol

from msgspec import Struct

from moorage.sdk import BadRequestError

Json = dict[str, Any]


class TemplateError(BadRequestError):
    """A template does not parse, fails, or refuses a conversation."""


class Call(Struct, frozen=True):
    name: str
    arguments: Json
    id: str = ""


class Turn(Struct, frozen=True):
    """A message whose content is one string."""

    role: str
    content: str = ""
    thinking: str = ""
    calls: tuple[Call, ...] = ()
    answers: Call | None = None
    """For a tool's result, the call."""


class Conversation(Struct, frozen=True, kw_only=True):
    turns: tuple[Turn, ...] = ()
    tools: tuple[Json, ...] = ()
    """Each is `{"type": "function", "function": {"name", "description", "parameters"}}`."""
    think: bool | None = None
    effort: str | None = None
    variables: Json = {}
    """Whatever else the template may read, such as `bos_token`."""
    content_as_parts: bool = False
    arguments_as_text: bool = False
    thinking_always: bool = False
    """Whether a turn with no thinking is given an empty one."""


class Template(Protocol):
    source: str

    def render(self, conversation: Conversation) -> str:
        """Write the prompt up to where the assistant's next turn begins, or raise `TemplateError`."""
        ...

    def reads(self, name: str) -> bool:
        """Whether the template uses this variable, by the name that Jinja templates have for it."""
        ...
