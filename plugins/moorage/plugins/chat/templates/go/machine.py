"""Runs the tree of a Go template, within a work limit."""

from collections import ChainMap
from collections.abc import Iterable, Sequence
from typing import Any

from moorage.plugins.chat.templates.base import TemplateError
from moorage.plugins.chat.templates.go.syntax import (
    Block,
    Constant,
    Function,
    Jump,
    Node,
    Operand,
    Path,
    Pipeline,
)
from moorage.plugins.chat.templates.go.values import FUNCTIONS, Record, select, show

FUNCTION_NAMES = {*FUNCTIONS, "and", "or"}

_FUEL = 2_000_000
_CHARACTERS_PER_FUEL = 32
_Scope = ChainMap[str, Any]
"""The variables, and under the empty name the dot."""


class _CutError(Exception):
    """The run has reached the field at which it was to stop."""


class Machine:
    """Writes one prompt, which may take several runs."""

    def __init__(self) -> None:
        self.output: list[str] = []
        self._fuel = _FUEL
        self._line = 1
        self._last_field = ""

    def run(self, nodes: Sequence[Node], data: dict[str, Any], *, through: str = "") -> None:
        """Stop early at the first use of the field `through`, if one is given."""
        self._last_field = through
        try:
            self._nodes(nodes, ChainMap({"$": data, "": data}))
        except _CutError:
            pass
        except (TypeError, ValueError, LookupError, RecursionError) as error:
            raise TemplateError(
                f"The chat template failed: {error} (line {self._line}).", "Correct the template."
            ) from None

    def _spend(self, fuel: int) -> None:
        self._fuel -= fuel
        if self._fuel < 0:
            raise ValueError("it went over the work limit")

    def _write(self, text: str) -> None:
        self._spend(1 + len(text) // _CHARACTERS_PER_FUEL)
        self.output.append(text)

    def _nodes(self, nodes: Sequence[Node], scope: _Scope) -> Jump | None:
        for node in nodes:
            if isinstance(node, str):
                self._write(node)
            elif isinstance(node, Jump):
                return node
            elif isinstance(node, Block):
                if jump := self._block(node, scope.new_child()):
                    return jump
            elif node.targets:
                _assign(node, scope, self._pipeline(node, scope))
            else:
                self._write(show(self._pipeline(node, scope)))
        return None

    def _block(self, block: Block, scope: _Scope) -> Jump | None:
        value = self._pipeline(block.pipeline, scope)
        if block.keyword != "range":
            _assign(block.pipeline, scope, value)
        if not value:
            return self._nodes(block.otherwise, scope)
        if block.keyword != "range":
            return self._nodes(block.body, scope.new_child({"": value}) if block.keyword == "with" else scope)
        for key, item in _entries(value):
            inner = scope.new_child({"": item})
            _assign(block.pipeline, inner, key, item)
            if self._nodes(block.body, inner) == Jump("break"):
                break
        return None

    def _pipeline(self, pipeline: Pipeline, scope: _Scope) -> Any:
        self._line = pipeline.line
        piped: tuple[Any, ...] = ()
        for first, *rest in pipeline.commands:
            if isinstance(first, Function):
                piped = (self._call(first.name, rest, piped, scope),)
            elif rest or piped:
                raise TypeError("only a function takes arguments")
            else:
                piped = (self._operand(first, scope),)
        return piped[0]

    def _call(self, name: str, operands: Sequence[Operand], piped: tuple[Any, ...], scope: _Scope) -> Any:
        if name in ("and", "or"):  # these stop at the first value that settles them
            value = None
            for operand in operands:
                if bool(value := self._operand(operand, scope)) == (name == "or"):
                    return value
            return piped[0] if piped else value
        values = [*(self._operand(operand, scope) for operand in operands), *piped]
        if name.startswith("print") or name == "json":  # paid for before the text is built
            for value in values:
                self._spend(len(show(value)) // _CHARACTERS_PER_FUEL)
        return FUNCTIONS[name](*values)

    def _operand(self, operand: Operand, scope: _Scope) -> Any:
        self._spend(1)
        if isinstance(operand, Constant):
            return operand.value
        if isinstance(operand, Function):
            return self._call(operand.name, (), (), scope)
        return self._path(operand, scope)

    def _path(self, path: Path, scope: _Scope) -> Any:
        if isinstance(path.root, Pipeline):
            value = self._pipeline(path.root, scope)
        elif path.root in scope:
            value = scope[path.root]
        else:
            raise LookupError(f"{path.root} is not defined")
        if self._last_field in path.fields:
            raise _CutError
        for name in path.fields:
            value = select(value, name)
        return value


def _entries(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict):
        return ((key, value[key]) for key in sorted(value))
    if isinstance(value, str | Record):
        raise TypeError("`range` needs a list, a map or a number")
    return enumerate(range(value) if isinstance(value, int) else value)


def _assign(pipeline: Pipeline, scope: _Scope, *values: Any) -> None:
    """With one variable for a key and an item, it takes the item."""
    for name, value in zip(reversed(pipeline.targets), reversed(values), strict=False):
        owner = next((level for level in scope.maps if pipeline.declares or name in level), None)
        if owner is None:
            raise LookupError(f"{name} is not defined")
        owner[name] = value
