"""The config file as a JSON Schema, for editors. Its descriptions are the docstrings of the settings."""

import ast
import functools
import inspect
import itertools
import math
import textwrap
from collections.abc import Mapping
from typing import Any

from msgspec import NODEFAULT, to_builtins
from msgspec import inspect as types

from moorage.sdk import Manifest

Schema = dict[str, Any]

_NUMBER = r"(\d+\.?\d*|\.\d+)"
# Looser than the parsers, so that an editor does not reject a quantity that Moorage reads.
_SPELLINGS: dict[str, Schema] = {
    "bytes": {"type": ["integer", "string"], "minimum": 0, "pattern": rf"^\s*{_NUMBER}"},
    "count": {"type": ["integer", "string"], "minimum": 1, "pattern": rf"^\s*{_NUMBER}"},
    "seconds": {"type": ["number", "string"]},
    "address": {"type": ["string", "integer"]},
}
_SIMPLE = {
    types.StrType: "string",
    types.BoolType: "boolean",
    types.IntType: "integer",
    types.FloatType: "number",
}
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}


def config_schema(layout: type, manifests: Mapping[str, Manifest]) -> Schema:
    """The whole file, with a table for each of these plugins that has settings."""
    schema = _describe(types.type_info(layout))
    tables = {name: _describe(types.type_info(m.settings)) for name, m in manifests.items() if m.settings}
    for model in (schema["properties"]["defaults"], schema["properties"]["models"]["additionalProperties"]):
        del model["properties"]["extra"]
        for manifest in manifests.values():
            model["properties"] |= _describe(types.type_info(manifest.model_settings))["properties"]
    lists = {
        name: {"type": "array", "items": {"type": "string"}, "description": description}
        for name, description in (
            ("disable", "Plugins that are not to be loaded."),
            ("require", "Plugins without which the server does not start."),
        )
    }
    schema["properties"]["plugins"] |= {
        "properties": lists | tables,
        "additionalProperties": {"type": "object"},  # of plugins that are not running here
    }
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "Moorage config", **schema}


def _describe(kind: types.Type) -> Schema:
    match kind:
        case types.Metadata():
            unit = (kind.extra or {}).get("unit", "")
            return {**(_SPELLINGS.get(unit) or _describe(kind.type)), **(kind.extra_json_schema or {})}
        case types.UnionType():
            members = [_describe(member) for member in kind.types if not isinstance(member, types.NoneType)]
            return members[0] if len(members) == 1 else {"anyOf": members}
        case types.StructType():
            return _table(kind)
        case types.DictType():
            return {"type": "object", "additionalProperties": _describe(kind.value_type)}
        case types.CollectionType():
            return {"type": "array", "items": _describe(kind.item_type)}
        case types.LiteralType():
            return {"enum": list(kind.values)}
    bounds = {name: getattr(kind, short, None) for short, name in _BOUNDS.items()}
    facts = {"type": _SIMPLE.get(type(kind)), **bounds}
    return {name: value for name, value in facts.items() if value is not None}


def _table(kind: types.StructType) -> Schema:
    descriptions = _docstrings(kind.cls)
    properties = {}
    for field in kind.fields:
        schema = properties[field.encode_name] = _describe(field.type)
        if field.name in descriptions:
            schema["description"] = descriptions[field.name]
        if field.default not in (NODEFAULT, None) and schema.get("type") != "object":
            schema["default"] = "forever" if field.default == math.inf else to_builtins(field.default)
    required = [field.encode_name for field in kind.fields if field.required]
    table = {"type": "object", "properties": properties, "additionalProperties": False}
    return table | ({"required": required} if required else {})


@functools.cache
def _docstrings(cls: type) -> dict[str, str]:
    """The string below each attribute, which Python does not keep."""
    try:
        [definition] = ast.parse(textwrap.dedent(inspect.getsource(cls))).body
    except (OSError, TypeError, SyntaxError):  # a plugin need not ship its source
        return {}
    found = {}
    for statements in itertools.pairwise(ast.iter_child_nodes(definition)):
        match statements:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                found[name] = " ".join(text.split())
    return found
