"""OpenAI's kinds of tool, as the plain functions that models know.

A custom tool takes free text: the model sees a function with the one parameter `input`.
A namespace holds tools: the model sees each as `NAMESPACE__NAME`.
A search that the client runs is the function `tool_search`. A deferred tool is hidden until that finds it.
"""

import json
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Struct, field, structs

from moorage.plugins.apis.neutral import arguments_text
from moorage.plugins.apis.openai.common import Json
from moorage.sdk import BadRequestError, Chat, Tool
from moorage.sdk.web import FieldReader, Harmless, Wire, ignored, quoted

SEARCH = "tool_search"
_INPUT_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]|\\["\\/bfnrt]|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}'
    r"|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})+"
)


class Definition(Wire, kw_only=True):
    name: str
    description: str = ""
    defer_loading: bool = False
    allowed_callers: Harmless = None


class Function(Definition, kw_only=True):
    parameters: Json = field(default_factory=dict)
    strict: bool = False
    output_schema: Annotated[Any, ignored("Chat templates have no place for it.")] = None


class Custom(Definition, kw_only=True):
    format: Json = field(default_factory=dict)


class Search(Function, kw_only=True):
    name: str = SEARCH
    execution: Harmless = None


class Namespace(Wire, kw_only=True):
    name: str
    description: str = ""
    tools: tuple[Json, ...] = ()


class Origin(Struct, frozen=True):
    """A tool, as the client knows it."""

    name: str
    namespace: str = ""
    custom: bool = False
    search: bool = False


class Toolbox:
    """The tools of one request. Chat completions nest a definition under its type; responses do not."""

    def __init__(self, fields: FieldReader, given: Sequence[Json]) -> None:
        self._fields = fields
        self._tools: list[Tool] = []
        self._deferred: dict[str, Tool] = {}
        self._removed: set[str] = set()
        self._origins: dict[str, Origin] = {}
        self._first_in_namespace: dict[str, str] = {}
        self.add(given, "tools")

    def add(self, given: Sequence[Json], path: str, namespace: Namespace | None = None) -> list[str]:
        """Returns the names that the model knows these tools by."""
        return [name for at, tool in enumerate(given) for name in self._add(tool, f"{path}[{at}]", namespace)]

    def load(self, name: str) -> None:
        if name in self._deferred:
            self._tools.append(self._deferred.pop(name))

    def update(self, entries: Sequence[Json], path: str) -> None:
        """An entry defines a tool, or with only a known name brings one back."""
        for at, entry in enumerate(entries):
            if entry.keys() <= {"type", "name", "namespace"} and (names := self._named(entry)):
                self._removed -= names
            else:
                self._add(entry, f"{path}[{at}]", None)

    def remove(self, references: Sequence[Json] | None) -> None:
        """None removes them all."""
        self._removed.update(*([self._origins] if references is None else map(self._named, references)))

    def _named(self, reference: Json) -> set[str]:
        kind, name = _kind(reference), str(reference.get("name") or _kind(reference))
        if kind == "namespace":
            return {flat for flat, origin in self._origins.items() if origin.namespace == name}
        return self._origins.keys() & {flat_name(name, str(reference.get("namespace") or ""))}

    def origin(self, name: str) -> Origin:
        return self._origins.get(name) or Origin(name)

    def offer(self, chat: Chat, choice: Literal["auto", "none", "required"] | Json) -> Chat:
        """`chat`, with these tools and the `tool_choice`."""
        name = names = None
        if self._deferred and not any(origin.search for origin in self._origins.values()):
            message = "No tool that the client runs can find the deferred tools, so all are in the prompt."
            self._fields.warn("tools_not_deferred", message)
            for deferred in list(self._deferred):
                self.load(deferred)
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            allowed = self._fields.read(_Allowed, *_unwrap(choice, "allowed_tools", "tool_choice"))
            names = {self._chosen(tool) for tool in allowed.tools if _kind(tool) in ("function", "custom")}
            choice = allowed.mode
        elif isinstance(choice, dict):
            name, choice = self._chosen(choice), "required"
        tools = [
            tool
            for tool in self._tools
            if tool.name not in self._removed and (names is None or tool.name in names)
        ]
        if choice == "required" and not tools:
            raise BadRequestError(
                '"tool_choice" requires a call, but the request has no function or custom tool.',
                'Add one, or use "auto".',
                field="tool_choice",
            )
        return structs.replace(chat, tools=tuple(tools), tool_choice=choice, tool_name=name)

    def _chosen(self, choice: Json) -> str:
        if (kind := _kind(choice)) not in ("function", "custom"):
            raise BadRequestError(
                f'"tool_choice" asks for a tool of type {quoted(kind)}, which only OpenAI\'s servers run.',
                "Choose a function or a custom tool.",
                field="tool_choice",
            )
        chosen = self._fields.read(_Chosen, *_unwrap(choice, kind, "tool_choice"))
        if (name := flat_name(chosen.name, chosen.namespace)) not in self._origins:
            raise BadRequestError(
                f'"tool_choice" names {quoted(chosen.name)}, which is not among the tools.',
                "Name one of them.",
                field="tool_choice",
            )
        self.load(name)
        return name

    def _add(self, given: Json, path: str, namespace: Namespace | None) -> list[str]:
        kind = _kind(given)
        value, path = _unwrap(given, kind, path)
        if kind == "function" or (kind == SEARCH and value.get("execution") == "client"):
            function = self._fields.read(Search if kind == SEARCH else Function, value, path)
            return [self._keep(function, namespace, function.parameters, strict=function.strict)]
        if kind == "custom":
            custom = self._fields.read(Custom, value, path)
            return [self._keep(custom, namespace, self._free_text(custom), strict=False)]
        if kind == "namespace" and namespace is None:
            namespace = self._fields.read(Namespace, value, path)
            return self.add(namespace.tools, f"{path}.tools", namespace)
        message = f"The tool of type {quoted(kind)} was left out: only OpenAI's servers run it."
        self._fields.warn("hosted_tool", message)
        return []

    def _keep(self, given: Definition, namespace: Namespace | None, parameters: Json, *, strict: bool) -> str:
        origin = Origin(
            given.name,
            namespace.name if namespace else "",
            isinstance(given, Custom),
            isinstance(given, Search),
        )
        name, description = flat_name(origin.name, origin.namespace), given.description
        # A namespace's description goes with its first tool only: it may be long, and they may be many.
        if namespace and self._first_in_namespace.setdefault(namespace.name, name) == name:
            description = f"{namespace.description}\n\n{description}".strip()
        self._origins[name] = origin
        self._removed.discard(name)
        self._deferred[name] = Tool(name=name, description=description, parameters=parameters, strict=strict)
        if not given.defer_loading:
            self.load(name)
        return name

    def _free_text(self, tool: Custom) -> Json:
        description = "The tool's whole input, as plain text."
        nested = tool.format.get("grammar")
        grammar = nested if isinstance(nested, dict) else tool.format
        if definition := grammar.get("definition"):
            description += f" It must match this {grammar.get('syntax', 'lark')} grammar:\n{definition}"
            message = f"The grammar of the tool {quoted(tool.name)} is shown to the model, but not enforced."
            self._fields.warn("grammar_not_enforced", message)
        properties = {"input": {"type": "string", "description": description}}
        return {"type": "object", "properties": properties, "required": ["input"]}


class _Chosen(Wire, kw_only=True):
    name: str
    namespace: str = ""


class _Allowed(Wire, kw_only=True):
    mode: Literal["auto", "required"] = "auto"
    tools: tuple[Json, ...] = ()


def flat_name(name: str, namespace: str) -> str:
    return f"{namespace.rstrip('_')}__{name.lstrip('_')}" if namespace else name


def custom_arguments(text: str) -> str:
    """A custom tool's input, as the arguments of the function that stands for it."""
    return arguments_text({"input": text})


def custom_input(arguments: str) -> str:
    """The reverse of `custom_arguments`."""
    reader = CustomInput()
    return reader.feed(arguments) + reader.finish()


class CustomInput:
    """Unwraps a custom tool's input as it comes. What a model wrote in any other shape is passed on whole."""

    def __init__(self) -> None:
        self._unread = ""
        self._opened = False

    def feed(self, text: str) -> str:
        self._unread += text
        if not self._opened and (opening := _INPUT_OPENING.match(self._unread)):
            self._opened, self._unread = True, self._unread[opening.end() :]
        if not self._opened or not (whole := _WHOLE_CHARACTERS.match(self._unread)):
            return ""
        self._unread = self._unread[whole.end() :]
        return str(json.loads(f'"{whole[0]}"', strict=False))

    def finish(self) -> str:
        return "" if self._opened else self._unread


def _kind(tool: Json) -> str:
    return str(tool.get("type") or "function")


def _unwrap(tool: Json, kind: str, path: str) -> tuple[Json, str]:
    """The fields of a definition, nested or not, and where they are."""
    outer = {name: value for name, value in tool.items() if name not in ("type", "cache_control")}
    nested = outer.pop(kind, None)
    return (outer | nested, f"{path}.{kind}") if isinstance(nested, dict) else (outer, path)
