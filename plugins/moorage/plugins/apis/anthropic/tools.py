"""Which of a request's tools the model is offered."""

from collections.abc import Sequence

from moorage.plugins.apis.anthropic import wire
from moorage.plugins.apis.neutral import arguments_text
from moorage.sdk import Tool
from moorage.sdk.web import FieldReader, quoted


class Toolbox:
    """A deferred tool stays out of the prompt until the conversation brings it in."""

    def __init__(self, fields: FieldReader, given: Sequence[wire.Json]) -> None:
        self._fields = fields
        self._offered: list[Tool] = []
        self._deferred: dict[str, Tool] = {}
        self._is_search_hosted = False
        for at, entry in enumerate(given):
            self._add(entry, f"tools[{at}]")
        if self._deferred and (self._is_search_hosted or not self._offered):
            message = "No tool that the client runs can find the deferred tools, so all are in the prompt."
            fields.warn("tools_not_deferred", message)
            for name in list(self._deferred):
                self.load(name)

    @property
    def offered(self) -> tuple[Tool, ...]:
        return tuple(self._offered)

    def load(self, name: str) -> None:
        if name in self._deferred:
            self._offered.append(self._deferred.pop(name))

    def change(self, block: wire.ToolChange, path: str) -> str:
        """Apply a directive in the conversation, and say what the model is told of it."""
        if isinstance(block.tool, wire.NamedTool):
            name = block.tool.name
        else:
            name = str(block.tool.definition.get("name"))
            self._withdraw(name)
            self._add(block.tool.definition, f"{path}.tool.definition")
        if isinstance(block, wire.ToolRemovalBlock):
            self._withdraw(name)
            return f"The tool {name} is no longer available."
        self.load(name)
        return f"The tool {name} is available."

    def _withdraw(self, name: str) -> None:
        self._deferred |= {tool.name: tool for tool in self._offered if tool.name == name}
        self._offered = [tool for tool in self._offered if tool.name != name]

    def _add(self, entry: wire.Json, path: str) -> None:
        if (kind := entry.get("type") or "custom") != "custom":
            self._is_search_hosted |= str(kind).startswith("tool_search_tool")
            message = f"The tool of type {quoted(kind)} was left out: only Anthropic's models know it."
            self._fields.warn("hosted_tool", message)
            return
        given = self._fields.read(wire.ClientTool, entry, path)
        examples = (f"Example input: {arguments_text(each)}" for each in given.input_examples)
        description = "\n".join((given.description, *examples))
        tool = Tool(
            name=given.name, description=description, parameters=given.input_schema, strict=given.strict
        )
        if given.defer_loading:
            self._deferred[tool.name] = tool
        else:
            self._deferred.pop(tool.name, None)
            self._offered.append(tool)
