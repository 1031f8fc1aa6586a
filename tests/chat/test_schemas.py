import copy
import json
import re
from decimal import Decimal
from pathlib import Path
from typing import Literal
from uuid import uuid4

import pytest
from pydantic import UUID4, AnyUrl, BaseModel

from moorage.sdk import BadRequestError, JsonFormat, Tool
from tests.chat.support import Subject, parse

SUBJECT = Subject()
PERSON = {"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}


def allows(schema, reply):
    return SUBJECT.allows(SUBJECT.render(reply_format=JsonFormat(schema)), reply)


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


def chained(length):
    links = {f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}}


def test_json_alone_means_any_object():
    assert allows(None, '{"a":[1,{"b":null}]}')
    assert not allows(None, "[1]")


@pytest.mark.parametrize("layout", [{}, {"separators": (",", ":")}, {"indent": 4}, {"indent": "\t"}])
@pytest.mark.parametrize("schema", [None, PERSON])
def test_the_model_picks_its_own_white_space_and_escapes(schema, layout):
    assert allows(schema, " " + json.dumps({"name": "Zoë 🙂", "age": 3}, **layout) + "\n")


@pytest.mark.parametrize("stall", ["\n" * 4, " " * 9, "\n" + " " * 65, "\n \n \n "])
@pytest.mark.parametrize("form", ['_{"age":1}', '{_"age":1}', '{"age":_1}', '{"age":1_}', '{"age":1}_'])
def test_white_space_is_bounded_everywhere(form, stall):
    assert not allows(PERSON, form.replace("_", stall))


def test_keys_that_a_schema_does_not_list_are_left_out_unless_it_asks():
    assert allows(PERSON, '{"name":"Ada","age":36}')
    assert not allows(PERSON, '{"name":"Ada","pet":"cat"}')
    assert allows(PERSON | {"additionalProperties": True}, '{"name":"Ada","pet":"cat"}')
    assert allows(PERSON | {"required": ["pet"]}, '{"pet":"cat"}')
    assert allows({"allOf": [PERSON, {"properties": {"pet": {}}, "required": ["pet"]}]}, '{"age":1,"pet":2}')


def test_required_properties_keep_their_order_and_an_optional_one_is_never_lost():
    assert allows(PERSON | {"required": ["age"]}, '{"age":30,"name":"Ann"}')
    assert not allows(PERSON | {"required": ["name", "age"]}, '{"age":30,"name":"Ann"}')
    assert not allows(PERSON, '{"name":"A\nB"}')


def test_a_schema_may_refer_to_itself():
    tree = {"type": "object", "properties": {"next": {"$ref": "#"}}}
    assert allows(tree, '{"next":{"next":{}}}')
    assert allows(chained(300), "[[]]")


def test_a_schema_cannot_set_the_compilers_options():
    assert not allows(PERSON | {"x-guidance": {"whitespace_pattern": "x+"}}, "{xxx}")


def test_the_clients_schema_is_not_changed():
    schema = copy.deepcopy(PERSON)
    allows(schema, "{}")
    assert schema == PERSON


@pytest.mark.parametrize(
    ("schema", "keyword", "good"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems", "[1]"),
        ({"not": {"type": "string"}}, '"not"', "1"),
        ({"if": {"type": "string"}, "then": {"minLength": 1}}, '"if"', "1"),
        ({"type": "string", "pattern": "(?=a)a"}, '"pattern"', '"a"'),
        ({"type": "string", "format": "path"}, 'format "path"', '"/a"'),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, '"oneOf"', "1.5"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "minimum", "2"),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, "minimum", "-2"),
        ({"type": "text"}, '"type"', '"a"'),
        ({"$ref": "other.json"}, '"$ref"', "1"),
        ({"$ref": "#/missing"}, '"$ref"', "1"),
        ({"patternProperties": {"a": {}, "b": {}}, "additionalProperties": False}, "patternProp", '{"ab":1}'),
        ({"type": "object", "propertyNames": {"format": "uuid"}}, "propertyNames", "{}"),
        ({"$ref": "#/properties/a"}, '"$ref" to itself', "1"),
        (nested(40), "nested more than 32 deep", "[[]]"),
    ],
)
def test_what_cannot_be_enforced_is_named_and_the_rest_is_unless_strict(schema, keyword, good):
    whole = {"properties": {"a": schema, "b": {"type": "boolean"}}, "required": ["a", "b"]}
    (warning,) = SUBJECT.render(reply_format=JsonFormat(whole)).warnings
    assert warning.code == "schema_not_enforced" and keyword in warning.message
    assert allows(whole, f'{{"a":{good},"b":true}}')
    assert not allows(whole, f'{{"a":{good},"b":1}}')
    with pytest.raises(BadRequestError, match=re.escape(keyword)):
        SUBJECT.render(reply_format=JsonFormat(whole, strict=True))


def test_a_chain_of_references_that_would_overflow_the_compilers_stack_is_dropped():
    (warning,) = SUBJECT.render(reply_format=JsonFormat(chained(5000))).warnings
    assert "5001 targets" in warning.message


NUMBERS = {"type": "object", "additionalProperties": {"type": "number"}}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (NUMBERS | {"propertyNames": {"type": "string"}}, '{"a":1}', '{"a":"1"}'),
        (NUMBERS | {"propertyNames": {"type": "string", "enum": ["a", "b"]}}, '{"b":1}', '{"c":1}'),
        (NUMBERS | {"propertyNames": {"pattern": "^x"}}, '{"xy":1}', '{"y":1}'),
        ({"type": "object", "properties": [], "required": {}}, "{}", "[]"),
        ({"type": "array", "uniqueItems": False}, "[1,1]", "1"),
        ({"type": "STRING", "enum": ["a"], "nullable": True}, "null", '"b"'),
        (
            {"type": "dict", "properties": {"a": {"type": "float"}, "b": {"type": "any"}}},
            '{"b":[]}',
            '{"a":[]}',
        ),
        ({"type": "object", "properties": {"a": {"type": "", "required": True}}}, '{"a":1}', "{}"),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, '"a"', "1"),
        ({"type": "string", "const": None}, '"a"', "null"),
        ({"$ref": "#/$defs/a", "nullable": True, "$defs": {"a": {"type": "string"}}}, "null", "1"),
        ({"$schema": "our-own", "type": "null"}, "null", "1"),
        ({"$ref": "#/components/a", "components": {"a": {"type": "INTEGER"}}}, "1", "1.5"),
    ],
)
def test_what_schema_generators_write_is_enforced_whole(schema, good, bad):
    rendered = SUBJECT.render(reply_format=JsonFormat(schema, strict=True))
    assert (SUBJECT.allows(rendered, good), SUBJECT.allows(rendered, bad)) == (True, False)


class Node(BaseModel):
    tags: set[str]
    where: Path
    price: Decimal
    key: UUID4
    pair: tuple[int, str]
    counts: dict[Literal["a", "b"], int]
    url: AnyUrl
    children: list["Node"] = []


def test_a_pydantic_model_is_enforced_as_far_as_it_can_be():
    fields = {
        "tags": {"a"},
        "where": "/a",
        "price": "1.5",
        "key": uuid4(),
        "pair": (1, "a"),
        "counts": {"a": 1},
    }
    node = Node(**fields, url="http://a.example/")
    written = node.model_copy(update={"children": [node]}).model_dump_json(indent=2)
    assert allows(Node.model_json_schema(), written)
    assert not allows(Node.model_json_schema(), written.replace('"a": 1', '"c": 1'))


def test_a_null_keyword_is_an_absent_one_unless_null_is_its_meaning():
    assert allows(PERSON | {"required": None, "enum": None}, '{"age":1}')
    assert allows({"const": None}, "null")
    assert not allows({"const": None}, "1")


@pytest.mark.parametrize("properties", [None, [], {"a": {"type": "string", "enum": None, "items": None}}])
def test_a_tool_as_go_clients_write_it_is_shown_and_enforced(family, properties):
    tool = Tool(name="t", parameters={"type": "object", "properties": properties, "required": None})
    assert family("ByteDance-Seed-OSS").render(tools=(tool,), tool_choice="required").warnings == ()


@pytest.mark.parametrize("choices", [None, 5])
def test_a_call_is_read_although_its_schema_has_no_list_for_an_enum(family, choices):
    tool = Tool(name="t", parameters={"properties": {"a": {"type": "integer", "enum": choices}}})
    reply = "<tool_call>\n<function=t>\n<parameter=a>\n7\n</parameter>\n</function>\n</tool_call>"
    assert parse(family("Qwen3-Coder").render(tools=(tool,)).parser, reply).calls == [("t", {"a": 7})]
