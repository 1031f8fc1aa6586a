"""Parses a reply's Markdown into a tree for the chat page, which builds elements from it and never HTML."""

import re
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode
from msgspec import Struct


class Blocks(Struct):
    nodes: list[Any]
    """One for each top-level block. A node is text, or `[tag, properties, children]`."""
    settled: int
    """How many of the blocks stay as they are when text is appended."""
    rest: str
    """The source of the other blocks."""


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:  # noqa: N802 (the library's name)
        return url.lower().startswith(("http://", "https://"))


_PARSER = _Parser("gfm-like", {"html": False, "maxNesting": 100})
assert _PARSER.linkify
_PARSER.linkify.set({"fuzzy_link": False, "fuzzy_email": False})  # or `main.py` would be a link


def parse(text: str) -> Blocks:
    """Not for two threads at once, because the linkifier keeps state."""
    blocks = SyntaxTreeNode(_PARSER.parse(text)).children
    lines = re.split(r"\r\n?|\n", text)
    # A block on the unfinished last line may still turn out to continue the one before it.
    starts = [block.map[0] for block in blocks if block.map and block.map[0] < len(lines) - 1]
    settled = max(len(starts) - 1, 0)
    return Blocks(_nodes(blocks), settled, "\n".join(lines[starts[-1] if settled else 0 :]))


def _nodes(nodes: list[SyntaxTreeNode]) -> list[Any]:
    return [converted for node in nodes for converted in _convert(node)]


def _convert(node: SyntaxTreeNode) -> list[Any]:
    children = _nodes(node.children)
    match node.type:
        case "inline":
            return children
        case "text" | "text_special":
            return [node.content]
        case "softbreak" | "hardbreak":
            return ["\n"]
        case "code_inline":
            return [["code", {}, [node.content]]]
        case "fence" | "code_block":
            return [
                ["pre", {"language": node.info.strip().partition(" ")[0]}, [node.content.removesuffix("\n")]]
            ]
        case (
            "link" | "image"
        ):  # an image becomes a link, so that a reply cannot make the browser fetch anything
            address = node.attrs.get("href") or node.attrs.get("src")
            return [["a", {"href": address}, children or [address]]] if address else children
        case "heading":  # the page has its own h1 and h2
            return [[f"h{min(int(node.tag[1]) + 2, 6)}", {}, children]]
    return [[node.tag, {key: value for key, value in node.attrs.items() if key == "start"}, children]]
