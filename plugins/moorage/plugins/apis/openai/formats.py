"""The fields that constrain an answer: OpenAI's, and those that clients of llama-server and vLLM send."""

import json
from typing import Annotated, Any, Literal

from msgspec import Struct, field

from moorage.plugins.apis.sampling import Sampling
from moorage.sdk import BadRequestError, JsonFormat, Limits
from moorage.sdk.web import Harmless, Wire, decode_json, refused

Json = dict[str, Any]
_NoRegex = Annotated[Any, refused('Use "grammar", or a JSON Schema with a "pattern".')]


class TextFormat(Wire, tag="text"):
    pass


class Schema(Wire, kw_only=True):
    schema: Json | None = None
    strict: bool = False
    name: Harmless = None
    description: Harmless = None
    properties: Annotated[Any, refused('Put the JSON Schema one level down, in "schema".')] = None


class ObjectFormat(Schema, tag="json_object"):
    pass


class SchemaFormat(Schema, kw_only=True, tag="json_schema"):
    """Chat completions nest the schema, and responses do not. Either is taken anywhere."""

    json_schema: Schema | None = None


Format = TextFormat | ObjectFormat | SchemaFormat


class StructuredOutputs(Wire, kw_only=True):
    json: Json | str | None = None
    json_object: bool = False
    grammar: str | None = None
    choice: tuple[str, ...] = ()
    regex: _NoRegex = None


class Constraining(Sampling, kw_only=True):
    response_format: Format | None = None
    # llama-server's
    json_schema: Json | None = None
    grammar: str | None = None
    grammar_lazy: Annotated[Any, refused('Use "tools", or a grammar for the whole answer.')] = None
    # Ollama's
    format: Literal["json"] | Json | None = None
    # vLLM's
    structured_outputs: StructuredOutputs = field(default_factory=StructuredOutputs)
    guided_json: Json | str | None = None
    guided_grammar: str | None = None
    guided_choice: tuple[str, ...] = ()
    guided_regex: _NoRegex = None


class Constraint(Struct, frozen=True):
    format: JsonFormat | None = None
    grammar: str | None = None


def constraint_of(body: Constraining, own: Format | None = None) -> Constraint:
    """`own` is a format from where only this route has one."""
    vllm = body.structured_outputs
    given = (shape for shape in (own, body.response_format) if isinstance(shape, Schema))
    shapes = [getattr(shape, "json_schema", None) or shape for shape in given]
    schemas = (body.json_schema, _decoded(body.guided_json or vllm.json), body.format)
    found = [Constraint(JsonFormat(shape.schema, shape.strict)) for shape in shapes if shape.schema]
    found += [Constraint(JsonFormat(schema)) for schema in schemas if isinstance(schema, dict)]
    if not found and (shapes or vllm.json_object or body.format):
        found.append(Constraint(JsonFormat()))
    grammars = (body.grammar, body.guided_grammar, vllm.grammar, _one_of(body.guided_choice or vllm.choice))
    found += [Constraint(grammar=grammar) for grammar in grammars if grammar]
    if any(other != found[0] for other in found):
        raise BadRequestError("The request has more than one schema or grammar for its answer.", "Keep one.")
    return found[0] if found else Constraint()


def _decoded(schema: Json | str | None) -> Json | None:
    return decode_json(schema.encode(), Limits().nesting)[0] if isinstance(schema, str) else schema


def _one_of(choices: tuple[str, ...]) -> str:
    alternatives = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
    return alternatives and f"root ::= {alternatives}"
