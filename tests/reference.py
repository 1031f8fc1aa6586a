"""Writes the manual's pages on the hooks and the SDK from their docstrings: `python -m tests.reference`."""

import ast
import importlib.util
import inspect
from functools import cache
from pathlib import Path

from moorage.core import hookspecs
from tests.release.surface import public_modules

DOCS = Path(__file__).parents[1] / "docs"

_HOOKS = """# Hooks

A plugin implements a hook with a function of the same name, marked with `@moorage.sdk.hookimpl`, that takes
any of the hook's arguments by name. [Writing a plugin](plugins.md) is the tutorial, [the SDK](sdk.md) has the
types, and [Architecture](architecture.md#processes) says what the processes are.
"""
_SDK = """# The SDK

These are all the names that a plugin may import. `help(NAME)` in Python gives each one's fields and methods.
Modules whose names begin with an underscore, `moorage.core` and `moorage.plugins` are private.
"""


@cache
def _statements(module):
    return ast.parse(Path(importlib.util.find_spec(module).origin).read_text()).body


def docstring(module, name):
    """Of a class or a function, or the string that follows an assignment. Empty if there is none."""
    statements = _statements(module)
    for node, following in zip(statements, [*statements[1:], None], strict=True):
        match node:
            case ast.ImportFrom() if name in (alias.name for alias in node.names):
                return docstring(node.module, name)
            case ast.ClassDef() | ast.FunctionDef() | ast.AsyncFunctionDef() if node.name == name:
                return ast.get_docstring(node) or ""
            case ast.Assign(targets=[target]) | ast.AnnAssign(target=target):
                if name in (part.id for part in ast.walk(target) if isinstance(part, ast.Name)):
                    return inspect.cleandoc(following.value.value) if isinstance(following, ast.Expr) else ""
    return ""


def hooks_page():
    sections = []
    for node in _statements(hookspecs.__name__):
        if isinstance(node, ast.FunctionDef):
            signature = f"{node.name}({ast.unparse(node.args)}) -> {ast.unparse(node.returns)}"
            sections.append(f"## {node.name}\n\n`{signature}`\n\n{ast.get_docstring(node)}\n")
    return "\n".join([_HOOKS, *sections])


def sdk_page():
    sections = []
    for module in public_modules():
        rows = (f"| `{name}` | {_summary(docstring(module.__name__, name))} |\n" for name in module.__all__)
        table = f"| Name | Meaning |\n|---|---|\n{''.join(rows)}"
        sections.append(f"## {module.__name__}\n\n{inspect.getdoc(module)}\n\n{table}")
    return "\n".join([_SDK, *sections])


def _summary(text):
    return text.partition("\n\n")[0].replace("\n", " ").replace("|", "\\|")


PAGES = {"hooks.md": hooks_page, "sdk.md": sdk_page}

if __name__ == "__main__":
    for name, write in PAGES.items():
        (DOCS / name).write_text(write())
