"""Checks TOML values against the types of the settings, and resolves their units.

msgspec alone would stop at the first fault, and could not name the model that has it.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from msgspec import inspect as types

from moorage.core.config.address import parse_listen
from moorage.core.config.document import Fault, Key, name_key
from moorage.core.config.quantities import parse_bytes, parse_count, parse_seconds, show_value
from moorage.core.config.suggestions import unknown_key
from moorage.core.errors import ConfigError, MoorageError
from moorage.core.types.settings import ModelSettings

_QUANTITIES = {"bytes": parse_bytes, "seconds": parse_seconds, "count": parse_count}
_INTEGER = re.compile(r"\s*[+-]?\d{1,30}\s*", re.ASCII)
_DECIMAL = re.compile(r"\s*[+-]?(\d{1,30}\.?\d*|\.\d+)\s*", re.ASCII)
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Checker:
    """Gathers every fault in `faults`. What it returns is sound only while there are none."""

    def __init__(self, folder_of: Callable[[Key], Path], model_tables: Iterable[type] = ()) -> None:
        """`folder_of` says where a key's relative path starts. `model_tables` hold plugins' model keys."""
        self._folder_of = folder_of
        self._model_tables = (ModelSettings, *model_tables)
        self.faults: list[Fault] = []

    def check(self, value: object, kind: object, key: Key = ()) -> Any:
        """`value` as plain data that converts to `kind`, with units resolved and no defaults added."""
        return self._value(value, types.type_info(kind), key)

    def _value(self, value: object, kind: types.Type, key: Key) -> object:
        try:
            return self._convert(value, kind, key)
        except MoorageError as error:
            self.faults.append(Fault(key, f"{name_key(key)}: {error.cause}", error.remedy))
            return None

    def _convert(self, value: object, kind: types.Type, key: Key) -> object:
        match kind, value:
            case types.Metadata(), _:
                unit = (kind.extra or {}).get("unit")
                return self._convert(self._resolve(value, unit, key), kind.type, key)
            case types.UnionType(), _:
                return self._union(value, kind, key)
            case types.StructType(), dict(table):
                return self._table(table, kind, key)
            case types.DictType(), dict(table):
                return {
                    self._value(name, kind.key_type, key): self._value(item, kind.value_type, (*key, name))
                    for name, item in table.items()
                }
            case types.CollectionType(), _:
                items = value if isinstance(value, list | tuple) else [value]  # brackets are optional for one
                return [self._value(item, kind.item_type, (*key, i)) for i, item in enumerate(items)]
        return _scalar(value, kind, secret="key" in str(key[-1:]) or key[-2:-1] == ("api_keys",))

    def _table(self, table: Mapping[str, object], kind: types.StructType, key: Key) -> dict[str, object]:
        fields = {field.encode_name: field for field in kind.fields}
        if kind.cls is ModelSettings:
            tables: Any = types.multi_type_info(self._model_tables)
            fields = {f.encode_name: f for each in tables for f in each.fields if f.encode_name != "extra"}
        self.faults += [
            unknown_key((*key, name), table[name], fields) for name in table if name not in fields
        ]
        self.faults += [
            Fault(key, f'{name_key(key)} has no "{name}".', "Add it.")
            for name, field in fields.items()
            if field.required and name not in table
        ]
        known = (name for name in table if name in fields)
        return {name: self._value(table[name], fields[name].type, (*key, name)) for name in known}

    def _union(self, value: object, kind: types.UnionType, key: Key) -> object:
        # TOML has no null.
        members = [member for member in kind.types if not isinstance(member, types.NoneType)]
        chosen = next((member for member in members if _is_natural(value, member)), members[0])
        return self._convert(value, chosen, key)

    def _resolve(self, value: object, unit: str | None, key: Key) -> object:
        if unit in _QUANTITIES:
            return _QUANTITIES[unit](value)
        if unit == "address" and type(value) in (str, int):
            parse_listen(str(value))
            return str(value).strip()
        if unit == "path" and isinstance(value, str):
            return self._path(value, key)
        if unit == "reference" and isinstance(value, str):
            return self._reference(value, key)
        return value

    def _path(self, text: str, key: Key) -> str:
        if not text.strip():
            raise ConfigError("it is empty.", "Give it a value, or remove it.")
        if re.search(r"[\0-\x1f]", text):
            raise ConfigError(
                f"{show_value(text)} has a control character.",
                "Put a Windows path in single quotes, so that its backslashes stay as they are.",
            )
        expanded = os.path.expanduser(text.strip())  # noqa: PTH111 (Path's raises for ~nobody)
        return str(self._folder_of(key) / expanded)

    def _reference(self, text: str, key: Key) -> str:
        """A model's name as it is; a path, made absolute."""
        path, name = self._path(text, key), text.strip()
        is_path = name.startswith(("~", "./", "../", ".\\", "..\\")) or os.path.isfile(path)  # noqa: PTH113
        return path if is_path else name


def _is_natural(value: object, kind: types.Type) -> bool:
    """Whether `kind` takes values of this sort as they are."""
    match kind:
        case types.Metadata():
            return _is_natural(value, kind.type)
        case types.StructType() | types.DictType():
            return isinstance(value, dict)
        case types.CollectionType():
            return isinstance(value, list | tuple)
        case types.LiteralType():
            return value in kind.values
    sorts = {str: types.StrType, bool: types.BoolType, int: types.IntType, float: types.FloatType}
    return sorts.get(type(value)) is type(kind)


def _scalar(value: object, kind: types.Type, secret: bool) -> object:
    plain = _unquote(value, kind)
    match kind:
        case types.BoolType():
            wanted, sound = "true or false", isinstance(plain, bool)
        case types.IntType():
            wanted, sound = f"a whole number{_limits(kind)}", type(plain) is int and _within(plain, kind)
        case types.FloatType():
            wanted, sound = f"a number{_limits(kind)}", type(plain) in (int, float) and _within(plain, kind)
        case types.StrType():
            wanted, sound = "text in quotes", isinstance(plain, str)
        case types.LiteralType():
            wanted = f"one of {', '.join(map(show_value, kind.values))}"
            sound = any(type(plain) is type(choice) and plain == choice for choice in kind.values)
        case types.StructType() | types.DictType():
            wanted, sound = "a table", False
        case _:  # a rarer type in a plugin's settings, which msgspec checks afterwards
            return value
    if not sound:
        raise ConfigError(f"{'this' if secret else show_value(value)} will not do.", f"It must be {wanted}.")
    return plain


def _unquote(value: object, kind: types.Type) -> Any:
    """What a string plainly means, where something else is wanted. Environment variables are all strings."""
    if not isinstance(value, str):
        return value
    word = value.strip().lower()
    match kind:
        case types.BoolType():
            return _TRUTHS.get(word, value)
        case types.IntType() if _INTEGER.fullmatch(value):
            return int(value)
        case types.FloatType() if _DECIMAL.fullmatch(value):
            return float(value)
        case types.LiteralType() if value not in kind.values:
            return next((choice for choice in kind.values if str(choice).lower() == word), value)
    return value


def _within(number: float, kind: types.IntType | types.FloatType) -> bool:
    return (
        (kind.ge is None or number >= kind.ge)
        and (kind.gt is None or number > kind.gt)
        and (kind.le is None or number <= kind.le)
        and (kind.lt is None or number < kind.lt)
        and (isinstance(number, float) or -(2**63) <= number < 2**63)  # as TOML has it
    )


def _limits(kind: types.IntType | types.FloatType) -> str:
    bounds = {"at least": kind.ge, "above": kind.gt, "at most": kind.le, "below": kind.lt}
    stated = " and ".join(f"{words} {bound:,.16g}" for words, bound in bounds.items() if bound is not None)
    return f", {stated}" if stated else ""
