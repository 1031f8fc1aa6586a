"""Parses a Go template into a tree."""

import ast
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NoReturn, TypeAlias

from moorage.plugins.chat.templates.base import TemplateError

_MAX_NESTING = 50
_SPACE = " \t\r\n"
_CONSTANTS = {"true": True, "false": False, "nil": None}
_TOKEN = re.compile(
    r"""(?P<close>[ \t\r\n]-\}\}|\}\})
    | (?P<space>[ \t\r\n])
    | (?P<comment>/\*.*?\*/)
    | (?P<string>"(?:[^"\\\n]|\\[abfnrtvxuU\\"]|\\[0-3][0-7]{2})*"|`[^`]*`)
    | (?P<number>[-+]?[0-9]{1,18}(?:\.[0-9]+)?)
    | (?P<path>\$\w*(?:\.\w+)*|(?:\.\w+)+|\.)
    | (?P<word>\w+)
    | (?P<mark>:=|[=|,(]|\)(?:\.\w+)*)""",
    re.S | re.X,
)


@dataclass(frozen=True)
class Constant:
    value: str | float | None


@dataclass(frozen=True)
class Path:
    """Fields of a variable, of the dot (whose name is empty), or of a pipeline in parentheses."""

    root: "str | Pipeline"
    fields: tuple[str, ...]


@dataclass(frozen=True)
class Function:
    name: str


Operand: TypeAlias = Constant | Path | Function


@dataclass(frozen=True)
class Pipeline:
    commands: tuple[tuple[Operand, ...], ...]
    line: int
    targets: tuple[str, ...] = ()
    declares: bool = False


@dataclass(frozen=True)
class Block:
    """`if`, `with` or `range`."""

    keyword: str
    pipeline: Pipeline
    body: "list[Node]" = field(default_factory=list)
    otherwise: "list[Node]" = field(default_factory=list)


@dataclass(frozen=True)
class Jump:
    """`break` or `continue`."""

    keyword: str


Node: TypeAlias = str | Pipeline | Block | Jump


def parse(source: str, functions: Collection[str]) -> list[Node]:
    """Raise `TemplateError`, naming the line, for anything that is not understood."""
    root: list[Node] = []
    # Each open block, the list being filled, and whether its `end` also ends the block before: `else if`.
    stack: list[tuple[Block, list[Node], bool]] = []
    for part in _scan(source, functions):
        nodes = stack[-1][1] if stack else root
        if isinstance(part, str):
            nodes.append(part)
        elif part.take("end"):
            _end(part, stack)
        elif part.take("else"):
            if not stack or nodes is not stack[-1][0].body:
                part.fail("`else` has no `if`")
            block, _, chained = stack.pop()
            stack.append((block, block.otherwise, chained))
            if keyword := part.take("if", "with"):
                _begin(part, keyword, block.otherwise, stack, chained=True)
            part.finish()
        elif keyword := part.take("if", "with", "range"):
            _begin(part, keyword, nodes, stack, chained=False)
        elif keyword := part.take("break", "continue"):
            if not any(block.keyword == "range" and filling is block.body for block, filling, _ in stack):
                part.fail(f"`{keyword}` is outside `range`")
            part.finish()
            nodes.append(Jump(keyword))
        else:
            nodes.append(part.whole_pipeline())
    if stack:
        _fail(stack[-1][0].pipeline.line, f"`{stack[-1][0].keyword}` has no `end`")
    return root


def _begin(
    action: "_Action",
    keyword: str,
    nodes: list[Node],
    stack: list[tuple[Block, list[Node], bool]],
    *,
    chained: bool,
) -> None:
    if len(stack) == _MAX_NESTING:
        action.fail("blocks are nested too deep")
    block = Block(keyword, action.whole_pipeline())
    nodes.append(block)
    stack.append((block, block.body, chained))


def _end(action: "_Action", stack: list[tuple[Block, list[Node], bool]]) -> None:
    action.finish()
    if not stack:
        action.fail("`end` has nothing to end")
    while stack.pop()[2]:
        pass


def _scan(source: str, functions: Collection[str]) -> "Iterator[str | _Action]":
    """Text and actions in turn, less comments and the white space that `{{-` and `-}}` remove."""
    at, line, trim = 0, 1, False
    while (start := source.find("{{", at)) >= 0:
        text = source[at:start].lstrip(_SPACE if trim else "")
        line += source.count("\n", at, start)
        trim = source[start + 2 : start + 4] in ("- ", "-\t", "-\r", "-\n")
        yield text.rstrip(_SPACE if trim else "")
        at, tokens = start + 2 + trim, []
        while (token := _TOKEN.match(source, at)) and token.lastgroup != "close":
            at = token.end()
            if token.lastgroup != "space":
                tokens.append((str(token.lastgroup), token[0]))
        if token is None:
            _fail(line, f"{source[at]!r} is out of place" if at < len(source) else "`{{` has no `}}`")
        if [kind for kind, _ in tokens] != ["comment"]:
            yield _Action(tokens, line, functions)
        at, trim = token.end(), token[0] != "}}"
        line += source.count("\n", start, at)
    yield source[at:].lstrip(_SPACE if trim else "")


class _Action:
    """The tokens between `{{` and `}}`."""

    def __init__(self, tokens: list[tuple[str, str]], line: int, functions: Collection[str]) -> None:
        self._tokens = tokens[::-1]
        self._line = line
        self._functions = functions

    def fail(self, fault: str) -> NoReturn:
        _fail(self._line, fault)

    def take(self, *texts: str) -> str | None:
        return self._tokens.pop()[1] if self._ahead() in texts else None

    def finish(self) -> None:
        if self._tokens:
            self.fail(f"`{self._ahead()}` is out of place")

    def whole_pipeline(self) -> Pipeline:
        targets: list[str] = []
        if self._ahead(1) == "," and self._ahead(3) in (":=", "="):
            targets.append(self._variable())
            self.take(",")
        if self._ahead(1) in (":=", "="):
            targets.append(self._variable())
        declares = bool(targets) and self.take(":=", "=") == ":="
        commands = self._commands(0)
        self.finish()
        return Pipeline(commands, self._line, tuple(targets), declares)

    def _ahead(self, distance: int = 0) -> str:
        return self._tokens[-1 - distance][1] if distance < len(self._tokens) else ""

    def _variable(self) -> str:
        if not re.fullmatch(r"\$\w*", self._ahead()):
            self.fail(f"`{self._ahead()}` is not a variable")
        return self._tokens.pop()[1]

    def _commands(self, depth: int) -> tuple[tuple[Operand, ...], ...]:
        if depth == _MAX_NESTING:
            self.fail("parentheses are nested too deep")
        commands: list[tuple[Operand, ...]] = []
        while not commands or self.take("|"):
            operands = []
            while self._ahead()[:1] not in ("", "|", ")"):
                operands.append(self._operand(depth))
            if not operands:
                self.fail("a value is missing")
            commands.append(tuple(operands))
        return tuple(commands)

    def _operand(self, depth: int) -> Operand:
        kind, text = self._tokens.pop()
        if kind == "string":
            return Constant(text[1:-1] if text[0] == "`" else self._unquote(text))
        if kind == "number":
            return Constant(float(text) if "." in text else int(text))
        if kind == "path":
            root, *fields = text.split(".")
            return Path(root, tuple(filter(None, fields)))
        if text == "(":
            inner = Pipeline(self._commands(depth + 1), self._line)
            if not self._ahead().startswith(")"):
                self.fail("`(` has no `)`")
            return Path(inner, tuple(self._tokens.pop()[1].split(".")[1:]))
        if text in _CONSTANTS:
            return Constant(_CONSTANTS[text])
        if text not in self._functions:
            self.fail(f"`{text}` is not supported" if kind == "word" else f"`{text}` is out of place")
        return Function(text)

    def _unquote(self, text: str) -> str:
        """The escapes that the token's pattern lets through mean the same in Python."""
        try:
            value: str = ast.literal_eval(text)
            value.encode()
        except (ValueError, SyntaxError):
            self.fail("a string has a faulty escape")
        return value


def _fail(line: int, fault: str) -> NoReturn:
    raise TemplateError(
        f"The chat template is not a valid Go template: {fault} (line {line}).", "Correct it."
    )
