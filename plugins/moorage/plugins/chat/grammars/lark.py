"""Builds a grammar. Each method returns an expression, and defines whatever rules that needs."""

import json

from moorage.plugins.chat.controls import Controls
from moorage.plugins.chat.templates.base import Json

_ANY_TEXT = "/(?s:.*)/"


class Lark:
    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        self._names: dict[tuple[str, str], str] = {}

    def finish(self, start: str) -> str:
        rules = (f"{name}{options}: {body}\n" for (body, options), name in self._names.items())
        return f"start: {start}\n{''.join(rules)}"

    def rule(self, body: str, options: str = "") -> str:
        return self._define("rule", body, options)

    def literal(self, text: str) -> str:
        """Exactly `text`, with the spelling of a control token standing for that token."""
        parts = self._controls.split(text)
        return " ".join(_quote(part) if token is None else f"<[{token}]>" for part, token in parts)

    def gap(self) -> str:
        """The line breaks that a model may put after a tag: few, so that it cannot stall on them."""
        return r"/\n{1,2}/?"

    def text(self, without: str = "") -> str:
        """Any text, which never includes a control token."""
        if not without:
            return _ANY_TEXT
        return self._define("TEXT", f"{_ANY_TEXT} & ~({_ANY_TEXT} {_quote(without)} {_ANY_TEXT})")

    def text_through(self, marker: str) -> str:
        """Any text, up to and including the first `marker`."""
        (first, token), *rest = self._controls.split(marker)
        if token is not None:
            return f"{_ANY_TEXT} {self.literal(marker)}"
        body = f"{_ANY_TEXT} {_quote(first)}"
        if rest:  # the control token that follows ends the text
            return f"{self._define('TEXT', body)} {self.literal(marker.removeprefix(first))}"
        return self.rule(body, "[lazy]")

    def json(self, schema: Json, *, spaced: bool = False) -> str:
        """JSON that satisfies a schema which `enforceable` has passed.

        White space is fixed, so a model cannot stall on it and the engine can write it unasked. `spaced` is
        how templates write past calls: a call in that form is found in the prefix cache on the next turn.
        """
        return self.rule("%json " + json.dumps(with_layout(schema, spaced=spaced)))

    def _define(self, kind: str, body: str, options: str = "") -> str:
        return self._names.setdefault((body, options), f"{kind}_{len(self._names)}")


def with_layout(schema: Json, *, spaced: bool) -> Json:
    space = " " if spaced else ""
    layout = {"whitespace_flexible": False, "item_separator": "," + space, "key_separator": ":" + space}
    return {**schema, "x-guidance": layout}


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
