"""Runs the tree of a Go template, within a work limit."""

from collections.abc import Iterable, Sequence
from operator import length_hint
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

# Fuel is spent on each step and on the size of what it handles. This much is about a second's work.
_FUEL = 500_000
_SIZE_PER_FUEL = 128


class _CutError(Exception):
    """Execution has reached the field at which it was asked to stop."""


class Machine:
    """Writes one prompt, which may take several runs."""

    def __init__(self) -> None:
        self.output: list[str] = []
        self._fuel = _FUEL
        self._line = 1
        self._last_field = ""
        self._variables: dict[str, list[Any]] = {}
        """Each name's values, the innermost last."""
        self._declared: list[str] = []

    def run(self, nodes: Sequence[Node], data: dict[str, Any], *, through: str = "") -> None:
        """Stop early at the first use of the field `through`, if one is given."""
        self._last_field = through
        self._variables, self._declared = {"$": [data]}, []
        try:
            self._nodes(nodes, data)
        except _CutError:
            pass
        except (TypeError, ValueError, LookupError, RecursionError) as error:
            raise TemplateError(
                f"The chat template failed: {error} (line {self._line}).", "Correct the template."
            ) from None

    def _spend(self, size: int = 0) -> None:
        self._fuel -= 1 + size // _SIZE_PER_FUEL
        if self._fuel < 0:
            raise ValueError("it went over the work limit")

    def _write(self, text: str) -> None:
        self._spend(len(text))
        self.output.append(text)

    def _nodes(self, nodes: Sequence[Node], dot: Any) -> Jump | None:
        for node in nodes:
            if isinstance(node, str):
                self._write(node)
            elif isinstance(node, Jump):
                return node
            elif isinstance(node, Block):
                outer = len(self._declared)
                jump = self._block(node, dot)
                self._forget(outer)
                if jump:
                    return jump
            elif node.targets:
                self._assign(node, self._pipeline(node, dot))
            else:
                self._write(show(self._pipeline(node, dot)))
        return None

    def _block(self, block: Block, dot: Any) -> Jump | None:
        value = self._pipeline(block.pipeline, dot)
        if block.keyword != "range":
            self._assign(block.pipeline, value)
        if not value:
            return self._nodes(block.otherwise, dot)
        if block.keyword != "range":
            return self._nodes(block.body, value if block.keyword == "with" else dot)
        outer = len(self._declared)
        for key, item in _entries(value):
            self._spend()
            self._assign(block.pipeline, key, item)
            jump = self._nodes(block.body, item)
            self._forget(outer)
            if jump and jump.keyword == "break":
                break
        return None

    def _assign(self, pipeline: Pipeline, *values: Any) -> None:
        """With one variable for a key and an item, it takes the item."""
        for name, value in zip(reversed(pipeline.targets), reversed(values), strict=False):
            if pipeline.declares:
                self._declared.append(name)
                self._variables.setdefault(name, []).append(value)
            else:
                self._values_of(name)[-1] = value

    def _values_of(self, name: str) -> list[Any]:
        if values := self._variables.get(name):
            return values
        raise LookupError(f"{name} is not defined")

    def _forget(self, kept: int) -> None:
        while len(self._declared) > kept:
            self._variables[self._declared.pop()].pop()

    def _pipeline(self, pipeline: Pipeline, dot: Any) -> Any:
        self._line = pipeline.line
        piped: tuple[Any, ...] = ()
        for first, *rest in pipeline.commands:
            if isinstance(first, Function):
                piped = (self._call(first.name, rest, piped, dot),)
            elif rest or piped:
                raise TypeError("only a function takes arguments")
            else:
                piped = (self._operand(first, dot),)
        return piped[0]

    def _call(self, name: str, operands: Sequence[Operand], piped: tuple[Any, ...], dot: Any) -> Any:
        if name in ("and", "or"):  # these stop at the first value that settles them
            value = None
            for operand in operands:
                if bool(value := self._operand(operand, dot)) == (name == "or"):
                    return value
            return piped[0] if piped else value
        values = [*(self._operand(operand, dot) for operand in operands), *piped]
        prints = name.startswith("print") or name == "json"
        for value in values:  # fuel is charged first, so that no huge text is ever built
            self._spend(len(show(value)) if prints else length_hint(value))
        if name == "printf":  # one argument may be printed many times
            self._spend(str(values[0]).count("[") * sum(len(show(value)) for value in values))
        result = FUNCTIONS[name](*values)
        self._spend(length_hint(result) if prints else 0)
        return result

    def _operand(self, operand: Operand, dot: Any) -> Any:
        self._spend()
        if isinstance(operand, Constant):
            return operand.value
        if isinstance(operand, Function):
            return self._call(operand.name, (), (), dot)
        return self._path(operand, dot)

    def _path(self, path: Path, dot: Any) -> Any:
        if isinstance(path.root, Pipeline):
            value = self._pipeline(path.root, dot)
        else:
            value = self._values_of(path.root)[-1] if path.root else dot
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
