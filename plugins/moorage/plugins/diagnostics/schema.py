"""The config file as a JSON Schema, for editors. Its descriptions are the docstrings of the settings."""

import ast
import inspect
import itertools
import math
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from moorage.sdk import Manifest

Schema = dict[str, Any]

_NUMBER = r"(\d+\.?\d*|\.\d+)"
# Looser than the parsers, so that an editor does not reject a quantity that Moorage reads.
_SPELLINGS: dict[str, Schema] = {
    "bytes": {"type": ["integer", "string"], "minimum": 0, "pattern": rf"^\s*{_NUMBER}"},
    "count": {"type": ["integer", "string"], "minimum": 1, "pattern": rf"^\s*{_NUMBER}"},
    "seconds": {"type": ["number", "string"], "minimum": None},  # a negative one means forever
    "address": {"type": ["string", "integer"]},
}


def config_schema(layout: type, manifests: Mapping[str, Manifest]) -> Schema:
    """The whole file, with a table for each of these plugins that has settings."""
    schema = _describe(layout)
    tables = {name: _describe(m.settings) for name, m in manifests.items() if m.settings}
    for model in (schema["properties"]["defaults"], schema["properties"]["models"]["additionalProperties"]):
        del model["properties"]["extra"]
        for manifest in manifests.values():
            model["properties"] |= _describe(manifest.model_settings).get("properties", {})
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


def _describe(kind: type) -> Schema:
    """msgspec's schema of a struct, written out in place and adapted to TOML."""
    classes = list(dict.fromkeys(_structs_in(msgspec.inspect.type_info(kind))))
    references, tables = msgspec.json.schema_components(
        classes, schema_hook=lambda _: {"$comment": "Any value."}, ref_template="{name}"
    )
    for cls, reference in zip(classes, references, strict=True):
        properties, texts = tables[reference["$ref"]]["properties"], _docstrings(cls)
        for field in msgspec.structs.fields(cls):
            properties[field.encode_name].setdefault("description", texts.get(field.name))

    def adapt(schema: Schema) -> Schema:
        if "$ref" in schema:  # a table's keys have their own defaults
            schema = tables[schema["$ref"]] | schema | {"$ref": None, "title": None, "default": None}
        members = [adapt(member) for member in schema.get("anyOf", ()) if member != {"type": "null"}]
        inner = {key: adapt(schema[key]) for key in ("items", "additionalProperties") if schema.get(key)}
        inner |= {"properties": {name: adapt(each) for name, each in schema.get("properties", {}).items()}}
        schema = schema | inner | _SPELLINGS.get(schema.get("x-unit", ""), {}) | {"x-unit": None}
        schema = (
            members[0] | schema | {"anyOf": None}
            if len(members) == 1
            else schema | {"anyOf": members or None}
        )
        if schema.get("default") == math.inf:
            schema["default"] = "forever"
        return {key: value for key, value in schema.items() if value not in (None, {}, [])}

    return adapt(references[0])


def _structs_in(info: object) -> Iterator[type]:
    """msgspec describes a type by structs and tuples, which hold the descriptions of its parts."""
    if isinstance(info, msgspec.inspect.StructType):
        yield info.cls
    parts = msgspec.structs.astuple(info) if isinstance(info, msgspec.Struct) else info
    for part in parts if isinstance(parts, tuple) else ():
        yield from _structs_in(part)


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
