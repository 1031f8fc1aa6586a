"""Grammars for values as a model writes them: in its family's notation, and in its own order.

The compiler of JSON Schemas knows only JSON, with properties in the schema's order. So plain objects and
arrays are laid out here, and it is given their leaves and whatever is not plain.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from moorage.plugins.chat.grammars.enforcing import compiles
from moorage.plugins.chat.grammars.lark import Lark, quote
from moorage.plugins.chat.grammars.schemas import (
    DEFINED,
    DEFINITIONS,
    Members,
    branches,
    choices_of,
    is_scalar,
    members_of,
    variants,
    walk,
)
from moorage.plugins.chat.grammars.strings import is_bare_string, string_rules
from moorage.plugins.chat.templates.base import Json

_MOST_MEMBERS = 64
_MOST_CONTAINERS = 24
"""For one tool. It bounds a schema that refers to itself."""
_LOOSE_STRING = (
    r'/"([^"\\\x00-\x08\x0b-\x1f]|\\["\\\/bfnrt]|\\u([0-9a-ce-fA-CE-F][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2}'
    r'|[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}))*"/'
)
"""Some models put bare line breaks in a string. The parser escapes them; forbidding them would lose them."""
_BARE_NAME = re.compile(r"[\w.$+-]+")


def names_in(forms: list[Members]) -> list[str]:
    return list(dict.fromkeys(name for members in forms for name in (*members.required, *members.optional)))


class JsonValues:
    """For one tool's arguments, whose whole schema is `root`."""

    _required_in_order = False
    _is_json = True
    """If not, alternatives are laid out here too, as the compiler would take them only as JSON."""

    def __init__(self, lark: Lark, root: Json) -> None:
        self.lark = lark
        self.root = root
        self._containers = _MOST_CONTAINERS
        references = (str(node["$ref"]) for node, _ in walk(root) if "$ref" in node)
        self._divisible = all(reference.startswith(DEFINED) for reference in references)

    def value(self, schema: Any) -> str:
        options = self.options(schema)
        containers = [option for option in options if not is_scalar(option)]
        if len(containers) > 1:  # they may begin alike, and the compiler's part cannot run beside another
            if not self._is_json and all(laid_out := [self._container(option) for option in containers]):
                scalars = (one for option in options if is_scalar(option) for one in self._spellings(option))
                return self.lark.rule(" | ".join([*laid_out, *scalars]))
            return self.lark.json(self._with_definitions({"anyOf": options}))
        return self.lark.rule(" | ".join(one for option in options for one in self._spellings(option)))

    def options(self, schema: Any) -> list[Json]:
        """The branches of `schema` that some value satisfies."""
        return [option for option in branches(schema, self.root) if compiles(self._with_definitions(option))]

    def plain(self, schema: Json) -> list[Members]:
        """The forms of an object that can be laid out here; none if it cannot."""
        forms = [schema] if self._required_in_order or members_of(schema) else variants(schema, self.root)
        found = [self._members(form) for form in forms if len(forms) == 1 or self.options(form)]
        return [] if None in found else [members for members in found if members]

    def _members(self, schema: Json) -> Members | None:
        """Less those that no value satisfies."""
        members = members_of(schema) if self._divisible else None
        if members is None or len(members.required) + len(members.optional) > _MOST_MEMBERS:
            return None
        if not all(map(self.options, members.required.values())):
            return None
        optional = {key: value for key, value in members.optional.items() if self.options(value)}
        return Members(members.required, optional, bool(self.options(members.others)) and members.others)

    def members(self, forms: list[Members], member: Callable[[str | None, Any], str], separator: str) -> str:
        """`member` writes one property, given its schema and its name; None for one that is not listed."""
        lark, choices = self.lark, []
        written: dict[str, str] = {}

        def rule(name: str | None, schema: Any) -> str:
            if (key := json.dumps([name, schema])) not in written:
                written[key] = lark.rule(member(name, schema))
            return written[key]

        for members in forms:
            required, optional = ([rule(*one) for one in group.items()] for group in members[:2])
            extra = "" if members.others is False else rule(None, members.others)
            choices.append(
                lark.any_order(required, optional, extra, separator, in_order=self._required_in_order)
            )
        return choices[0] if len(choices) == 1 else lark.rule(" | ".join(one or '""' for one in choices))

    def arguments(self) -> str:
        return self._object(self.root) or self.lark.json(self.root)

    def _spellings(self, schema: Json) -> list[str]:
        if is_scalar(schema) or not (container := self._container(schema)):
            return [self.lark.json(self._with_definitions(schema)), *self._extra_scalars(schema)]
        return [container]

    def _container(self, schema: Json) -> str:
        return self._array(schema) or self._object(schema)

    def _extra_scalars(self, schema: Json) -> list[str]:
        """The notation's ways to write a scalar, beside JSON's."""
        return [_LOOSE_STRING] if schema == {"type": "string"} else []

    def _key(self, name: str) -> str:
        return quote(json.dumps(name, ensure_ascii=False))

    def _other_key(self, listed: list[str]) -> str:
        return self.lark.quoted_name(listed)

    def _object(self, schema: Json) -> str:
        if not (self._containers and schema and (forms := self.plain(schema))):
            return ""
        other = self._other_key(names_in(forms))
        return self._bracketed("{}", forms, ":", lambda name: other if name is None else self._key(name))

    def _bracketed(
        self, brackets: str, forms: list[Members], sign: str, key: Callable[[str | None], str]
    ) -> str:
        self._containers -= 1
        space = self.lark.space

        def member(name: str | None, schema: Any) -> str:
            return f'{key(name)} {space} "{sign}" {space} {self.value(schema)} {space}'

        inside = self.members(forms, member, f'"," {space}')
        return f'"{brackets[0]}" {space} {inside} "{brackets[1]}"'

    def _array(self, schema: Json) -> str:
        least, most, items = schema.get("minItems", 0), schema.get("maxItems"), schema.get("items")
        items = items if self._is_json or isinstance(items, dict) else {} if items in (None, True) else None
        is_plain = schema.get("type") == "array" and schema.keys() <= {
            "type",
            "items",
            "minItems",
            "maxItems",
        }
        if not (is_plain and self._containers and isinstance(items, dict) and self.options(items)):
            return ""
        if not all(type(bound) is int and bound <= _MOST_MEMBERS for bound in (least, most or 0)) or most in (
            0,
            1,
        ):
            return ""
        self._containers -= 1
        space = self.lark.space
        item = f"{self.value(items)} {space}"
        more = f'("," {space} {item}){{{max(least - 1, 0)},{most - 1 if most else ""}}}'
        return f'"[" {space} ({item} {more}){"" if least else "?"} "]"'

    def _with_definitions(self, schema: Json) -> Json:
        if not any("$ref" in node for node, _ in walk(schema)):
            return schema
        return {**schema, **{key: self.root[key] for key in DEFINITIONS if key in self.root}}


class AnswerValues(JsonValues):
    """For an answer in a format, which no parser repairs.

    Required properties keep the schema's order, which programs use to have the reasoning come first. The
    others may come anywhere: in that order too, one that the model had passed could never be written.
    """

    _required_in_order = True

    def answer(self) -> str:
        options = self.options(self.root) if self._divisible else []
        return self.value(self.root) if options else self.lark.json(self.root)

    def _extra_scalars(self, schema: Json) -> list[str]:
        return []


class PythonValues(JsonValues):
    """`city='Oslo', metric=True`"""

    _is_json = False

    def arguments(self) -> str:
        """What is more than a list of named arguments goes in `(**{...})`, which means the same."""
        forms = self.plain(self.root)
        if not (forms and all(map(_BARE_NAME.fullmatch, names := names_in(forms)))):
            return f'"(**" {super().arguments()} ")"'
        return self._bracketed("()", forms, "=", lambda name: quote(name) if name else self.lark.name(names))

    def _extra_scalars(self, schema: Json) -> list[str]:
        if rules := string_rules(schema):
            unescaped = " & ".join(f"/{rule}/" for rule in (*rules, r"[^'\\\x00-\x09\x0b-\x1f]*"))
            return [self.lark.terminal(f""" "'" ({unescaped}) "'" """)]
        if not schema or is_bare_string(schema):
            words = [] if schema else ['"True" | "False" | "None"']
            return [r"/'([^'\\]|\\[^u])*'/", *words, *super()._extra_scalars(schema)]
        spellings = (repr(choice) for choice in choices_of(schema) if not isinstance(choice, dict | list))
        return [quote(spelling) for spelling in spellings if "\\" not in spelling]

    def _key(self, name: str) -> str:
        return super()._key(name) if "\\" in repr(name) else f"({super()._key(name)} | {quote(repr(name))})"


class BareKeysValues(JsonValues):
    """`{city:<|"|>Oslo<|"|>}`, where `mark` is the quote, and a string has no escapes."""

    _is_json = False

    def __init__(self, lark: Lark, root: Json, mark: str) -> None:
        super().__init__(lark, root)
        self._mark = mark

    def _spellings(self, schema: Json) -> list[str]:
        return super()._spellings(schema) if schema else [self.lark.recursive("any value", self._any_value)]

    def _any_value(self, value: str) -> str:
        space = self.lark.space
        item = f"{value} {space}"
        member = f'{self._other_key([])} {space} ":" {space} {item}'
        scalars = (self.value({"type": kind}) for kind in ("string", "number", "boolean", "null"))
        containers = (
            f'"{start}" {space} ({one} ("," {space} {one})*)? "{end}"'
            for start, one, end in (("[", item, "]"), ("{", member, "}"))
        )
        return " | ".join([*scalars, *containers])

    def _extra_scalars(self, schema: Json) -> list[str]:
        lark, mark = self.lark, self._mark
        if mark == '"':
            return super()._extra_scalars(schema)
        if not schema or is_bare_string(schema):
            return [f"{lark.literal(mark)} {lark.text_through(mark, lark.string(schema, mark))}"]
        return [
            lark.literal(mark + choice + mark) for choice in choices_of(schema) if isinstance(choice, str)
        ]

    def _key(self, name: str) -> str:
        bare = [quote(name)] if _BARE_NAME.fullmatch(name) else []
        return f"({' | '.join([*bare, super()._key(name), *self._extra_scalars({'const': name})])})"

    def _other_key(self, listed: list[str]) -> str:
        keys = [self.lark.name(listed), super()._other_key(listed)]
        return f"({' | '.join(keys if listed else [*keys, *self._extra_scalars({'type': 'string'})])})"
