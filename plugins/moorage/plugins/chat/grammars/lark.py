"""Builds a grammar. Each method returns an expression, and defines whatever rules that needs."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from itertools import groupby

from moorage.plugins.chat.controls import Controls
from moorage.plugins.chat.grammars.schemas import is_scalar
from moorage.plugins.chat.grammars.strings import string_rules
from moorage.plugins.chat.templates.base import Json

ANY_TEXT = "/(?s:.*)/"
_SPACE = r"[ \t]{1,8}|[ \t]?(\r?\n){1,2}( {0,64}|\t{0,16})"
"""Allows any usual indentation, but is bounded so that a model cannot write white space for ever."""
TAG = r"<\|\w+\|>\w+<\|\w+\|>|\]<\]\w+\[>\[<[^<>\s]*>?|<[^<>\s]*>|\[[A-Z_/]+\]"
"""The shapes of a tag: a word between two tokens, `<tag>` after a namespace's token or alone, and `[TAG]`."""
_PHRASE = re.compile(rf"{TAG}|<?[^<\s]+(?: \w[^<\s]*)*|<")


class Lark:
    """`ignored_controls` are control tokens that mean nothing to the parser, so free text may hold them."""

    def __init__(self, controls: Controls, ignored_controls: Collection[int] = ()) -> None:
        self._controls = controls
        self._ignored_controls = ignored_controls
        self._options = ""
        self._names: dict[tuple[str, str], str] = {}
        self._recursive: dict[str, str] = {}

    def finish(self, start: str) -> str:
        rules = (f"{name}{options}: {body}\n" for (body, options), name in self._names.items())
        return f"{self._options}start: {start}\n{''.join(rules)}"

    def rule(self, body: str) -> str:
        return self._define("rule", body)

    def recursive(self, key: str, body: Callable[[str], str]) -> str:
        """A rule that refers to itself: `body` is given its name. It is defined once for each `key`."""
        if key not in self._recursive:
            name = self._recursive[key] = f"recursive_{len(self._recursive)}"
            self._names[f"({body(name)})", ""] = name
        return self._recursive[key]

    def terminal(self, body: str) -> str:
        return self._define("TEXT", body)

    def trigger(self, body: str) -> str:
        """A terminal that takes over from free text as soon as it has matched."""
        return self._define("rule", body, "[lazy]")

    def literal(self, text: str) -> str:
        """Exactly `text`, with the spelling of a control token standing for that token."""
        parts = self._controls.split(text)
        return " ".join(quote(part) if token is None else f"<[{token}]>" for part, token in parts)

    def spaced(self, text: str) -> str:
        """The tags and phrases of `text`, with the model's own white space between them."""
        parts = ["", *map(self.literal, _PHRASE.findall(text)), ""]
        return f" {self.space} ".join(parts[not text[:1].isspace() : None if text[-1:].isspace() else -1])

    @property
    def space(self) -> str:
        return self.terminal(f"/{_SPACE}/") + "?"

    @property
    def margin(self) -> str:
        """The white space before and after an answer."""
        return self.terminal(r"/[ \r\n]{1,3}/") + "?"

    def text(self, without: str = "", tags: Sequence[str] = ()) -> str:
        """Free text. It may hold `tags`, even where they have control tokens."""
        return f"{self.passages(without, tags)} {self._characters(without)}"

    def passages(self, without: str = "", tags: Sequence[str] = ()) -> str:
        """Free text, as far as its last control token."""
        ends = [self.literal(tag) for tag in tags if self.has_control(tag)]
        ends += [_ranges(self._ignored_controls)] if self._ignored_controls else []
        return f"({self._characters(without)} ({' | '.join(ends)}))*" if ends else ""

    def has_control(self, text: str) -> bool:
        return bool(self._controls.within(text))

    def text_through(self, marker: str, body: str = ANY_TEXT, *, exact: bool = False) -> str:
        """Characters that match the terminal `body`, and then `marker`, which they do not hold.

        Unless it is `exact`, the white space in `marker` is the model's own.
        """
        (first, token), *rest = self._controls.split(marker)
        if token is not None:
            return f"{self.terminal(body)} {self.literal(marker)}"
        if rest:  # the control token that follows ends the text
            return f"{self.terminal(f'{body} {quote(first)}')} {self.literal(marker.removeprefix(first))}"
        return self.trigger(f"{body} {quote(marker) if exact else self.spaced(marker)}")

    def opening_with(self, marker: str) -> str:
        """`marker` at the start of a reply, even of one that might otherwise be free text."""
        body = f"{self.margin} {self.literal(marker)}"
        return body if self._controls.within(marker) else self.trigger(body)

    def string(self, schema: Json, without: str) -> str:
        """A terminal for the characters of a string that has no quotes, where `is_bare_string`."""
        rules = [f"/{rule}/" for rule in string_rules(schema) or ()]
        return self.terminal(" & ".join([*rules, self._characters(without)])) if rules else ANY_TEXT

    def quoted_name(self, without: Collection[str]) -> str:
        taken = "".join(f" & ~{quote(json.dumps(name, ensure_ascii=False))}" for name in without)
        return self.terminal(rf'/"[^"\\\x00-\x1f]*"/{taken}')

    def name(self, without: Collection[str]) -> str:
        """A property's name that has no quotes."""
        taken = "".join(f" & ~{quote(name)}" for name in without)
        return self.terminal(f"/[A-Za-z_][A-Za-z0-9_.-]{{0,63}}/{taken}")

    def json(self, schema: Json) -> str:
        """JSON that satisfies a schema which `enforceable` has given."""
        return self.rule("%json " + json.dumps(with_options(schema)))

    def nested(self, grammar: str) -> str:
        """Embed a client's grammar. Token forcing is turned off, as a short grammar can force megabytes."""
        self._options = '%llguidance {"no_forcing": true}\n'
        return self.rule(f"%lark {{\n{grammar}\n}}")

    def any_order(
        self, required: Sequence[str], optional: Sequence[str], extra: str, separator: str, *, in_order: bool
    ) -> str:
        """Each of `required` once, each of `optional` once at most, and `extra` as often as the model likes.

        With `in_order`, the required ones keep their order among themselves.

        The rules' parameter has a bit for each of them that has been written, so they may be 64 at most.
        """
        if not (members := [*required, *optional]):
            return f"({extra} ({separator} {extra})*)?" if extra else ""
        number = len(self._names)
        member, more = f"member_{number}", f"more_{number}"
        choices = []
        for bit, one in enumerate(members):
            waits = in_order and 0 < bit < len(required)
            free = f"and(bit_clear({bit}), bit_set({bit - 1}))" if waits else f"bit_clear({bit})"
            choices.append(f"{one} {more}::set_bit({bit}) %if {free}")
        choices += [f"{extra} {more}::_"] if extra else []
        done = f" %if is_ones([0:{len(required)}])" if required else ""
        left = "" if extra else f" %if not(is_ones([0:{len(members)}]))"
        self._names["\n  | ".join(choices), "::_"] = member
        self._names[f'""{done}\n  | {separator} {member}::_{left}', "::_"] = more
        return self.rule(f"{member}::0" + ("" if required else ' | ""'))

    def _characters(self, without: str) -> str:
        if not without:
            return ANY_TEXT
        return self.terminal(f"{ANY_TEXT} & ~({ANY_TEXT} {quote(without)} {ANY_TEXT})")

    def _define(self, kind: str, body: str, options: str = "") -> str:
        return self._names.setdefault((body, options), f"{kind}_{len(self._names)}")


def with_options(schema: Json) -> Json:
    """The compiler's options, in place of any that the client's schema has."""
    layout = {"whitespace_flexible": False} if is_scalar(schema) else {"whitespace_pattern": _SPACE}
    return {**schema, "x-guidance": {**layout, "lenient": True, "json_allow_general_unicode_escapes": True}}


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _ranges(tokens: Collection[int]) -> str:
    runs = (list(run) for _, run in groupby(enumerate(sorted(tokens)), key=lambda pair: pair[1] - pair[0]))
    return f"<[{','.join(f'{run[0][1]}-{run[-1][1]}' for run in runs)}]>"
