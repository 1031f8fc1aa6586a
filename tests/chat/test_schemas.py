import copy

import pytest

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


def test_json_alone_means_any_object_with_no_white_space():
    assert allows(None, '{"a":[1,{"b":null}]}')
    assert not allows(None, "[1]")
    assert not allows(None, '{"a": 1}')


def test_keys_that_a_schema_does_not_list_are_left_out_unless_it_asks():
    assert allows(PERSON, '{"name":"Ada","age":36}')
    assert not allows(PERSON, '{"name":"Ada","pet":"cat"}')
    assert allows(PERSON | {"additionalProperties": True}, '{"name":"Ada","pet":"cat"}')
    assert allows(PERSON | {"required": ["pet"]}, '{"pet":"cat"}')
    assert allows({"allOf": [PERSON, {"properties": {"pet": {}}, "required": ["pet"]}]}, '{"age":1,"pet":2}')


def test_a_schema_may_refer_to_itself():
    tree = {"type": "object", "properties": {"next": {"$ref": "#"}}}
    assert allows(tree, '{"next":{"next":{}}}')
    assert allows(chained(300), "[[]]")


def test_a_schema_cannot_loosen_the_compiler():
    with pytest.raises(BadRequestError, match="uniqueItems"):
        allows({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "[]")


def test_the_clients_schema_is_not_changed():
    schema = copy.deepcopy(PERSON)
    allows(schema, "{}")
    assert schema == PERSON


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"properties": {"a": {"type": "array", "uniqueItems": True}}}, "uniqueItems"),
        ({"not": {"type": "string"}}, '"not"'),
        ({"if": {"type": "string"}, "then": {"minLength": 1}}, '"if"'),
        ({"type": "string", "pattern": "(?=a)a"}, '"pattern"'),
        ({"type": "string", "format": "postcode"}, "format: postcode"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, '"oneOf"'),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "minimum"),
        ({"type": "text"}, "type: text"),
        ({"$ref": "other.json"}, '"$ref" points outside'),
        ({"$ref": "#/missing"}, "/missing"),
        (nested(40), '"items" is nested more than 32 deep'),
        (chained(5000), '"$ref" has too many targets'),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_by_keyword(schema, keyword):
    with pytest.raises(BadRequestError) as refusal:
        SUBJECT.render(reply_format=JsonFormat(schema))
    assert keyword in refusal.value.cause


def test_a_null_keyword_is_an_absent_one_unless_null_is_its_meaning():
    assert allows(PERSON | {"required": None, "enum": None}, '{"age":1}')
    assert allows({"const": None}, "null")
    assert not allows({"const": None}, "1")


@pytest.mark.parametrize("properties", [None, {"a": {"type": "string", "enum": None, "items": None}}])
def test_a_tool_as_go_clients_write_it_is_shown_and_enforced(family, properties):
    tool = Tool(name="t", parameters={"type": "object", "properties": properties, "required": None})
    assert family("ByteDance-Seed-OSS").render(tools=(tool,), tool_choice="required").warnings == ()


@pytest.mark.parametrize("choices", [None, 5])
def test_a_call_is_read_although_its_schema_has_no_list_for_an_enum(family, choices):
    tool = Tool(name="t", parameters={"properties": {"a": {"type": "integer", "enum": choices}}})
    reply = "<tool_call>\n<function=t>\n<parameter=a>\n7\n</parameter>\n</function>\n</tool_call>"
    assert parse(family("Qwen3-Coder").render(tools=(tool,)).parser, reply).calls == [("t", {"a": 7})]
