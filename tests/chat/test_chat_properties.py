"""Whatever a client sends, a template says or a model writes."""

import json
import random
from functools import partial

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moorage.plugins.chat.controls import Controls
from moorage.plugins.chat.families import CALL_SYNTAXES, HARMONY, THINKING_SYNTAXES
from moorage.plugins.chat.grammars.enforcing import enforceable
from moorage.plugins.chat.grammars.lark import Lark
from moorage.plugins.chat.grammars.schemas import arguments_schema
from moorage.plugins.chat.replies.calls import CallCodec
from moorage.plugins.chat.replies.channels import ChannelConvention
from moorage.plugins.chat.replies.convention import Expectation, TagConvention
from moorage.plugins.chat.replies.parser import Parser
from moorage.plugins.chat.templates.base import Call, Conversation, TemplateError, Turn
from moorage.plugins.chat.templates.go import GoTemplate
from moorage.plugins.chat.templates.jinja import JinjaTemplate
from moorage.sdk import JsonFormat, Rendered, Tool
from tests.chat.stand_ins import INVENTED
from tests.chat.support import END, Reply, Subject, controls_of, flat, parse, system, user

EVERY_SYNTAX = (*CALL_SYNTAXES, *INVENTED)
CONVENTIONS = {
    syntax.family: TagConvention(THINKING_SYNTAXES[-1], CallCodec(syntax)) for syntax in EVERY_SYNTAX
}
CONVENTIONS["gpt-oss"] = ChannelConvention(HARMONY)
SUBJECT = Subject(" ".join(text for convention in CONVENTIONS.values() for text in convention.literals))
CHATML = Subject()
SCHEMA = {
    "type": "object",
    "properties": {
        "note": {"type": "string"},
        "unit": {"enum": ["c", "7", "null"]},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "count": {"type": "integer", "minimum": 0, "maximum": 5},
        "maybe": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
        "point": {"$ref": "#/$defs/Point"},
        "short": {"type": "string", "minLength": 1, "maxLength": 4},
        "flags": {"type": "array", "items": {"type": ["boolean", "null"]}},
    },
    "required": ["unit", "code"],
    "$defs": {"Point": {"type": "object", "properties": {"x": {"type": "boolean"}}, "required": ["x"]}},
}
EITHER = {"anyOf": [{"properties": {key: {"const": 1}}, "required": [key]} for key in "ab"]}


def made_of(*fragments):
    return st.lists(st.sampled_from(fragments) | st.text(max_size=2), max_size=14).map("".join)


json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text("abc_", min_size=1), inner, max_size=3)
    ),
    max_leaves=6,
)


@given(st.data())
def test_no_reply_breaks_a_parser_or_reads_differently_when_split(data):
    convention = CONVENTIONS[data.draw(st.sampled_from(sorted(CONVENTIONS)))]
    pieces = ['{"name": "f", "arguments": {}}', *"f{}[]()\"'\\ \n", " to=functions.f", "analysis"]
    reply = data.draw(made_of(*convention.literals, *convention.literals, *pieces))
    phase = data.draw(st.sampled_from(["start", "thinking", "thought", "answering"]))
    read = partial(convention.read, Expectation(phase=phase, tools={"f": SCHEMA}))
    for streams in (False, True):
        split, whole = (parse(Parser(read, streams_calls=streams), *chunks) for chunks in (reply, [reply]))
        assert split == whole


@given(st.sampled_from(sorted(CONVENTIONS.keys() - {"gpt-oss"})), st.text())
def test_a_reply_with_no_tags_comes_through_unchanged(name, reply):
    read = partial(CONVENTIONS[name].read, Expectation(tools={"f": SCHEMA}))
    assert parse(Parser(read), *reply).text == reply


@given(st.sampled_from(EVERY_SYNTAX), st.dictionaries(st.text("abc_", min_size=1), json_values, max_size=3))
def test_any_arguments_are_read_back_as_written(syntax, arguments):
    schema = {
        "properties": {key: {"type": "string"} for key, value in arguments.items() if isinstance(value, str)}
    }
    codec = CallCodec(syntax)
    read = partial(TagConvention(None, codec).read, Expectation(tools={"f": schema}))
    assert parse(Parser(read), codec.write([Call("f", arguments, "1")] * 2)) == Reply(
        calls=[("f", arguments)] * 2
    )


def wander(matcher, chance, closers):
    """A reply of tokens drawn from what the grammar allows, which now and then tries a closing tag."""
    tokens = []
    while not matcher.is_stopped():
        assert len(tokens) < 5000, bytes(token for token in tokens[-300:] if token < END)
        closer = chance.choice(closers)
        if chance.random() < 0.3 and matcher.validate_tokens(closer) == len(closer):
            drawn = closer
        else:
            allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
            drawn = [chance.choice(allowed)]
        assert matcher.consume_tokens(drawn), matcher.get_error()
        tokens += drawn
    return b"".join(SUBJECT.tokenizer.pieces[token] for token in tokens if token != END).decode()


@pytest.mark.parametrize("name", CONVENTIONS)
def test_whatever_the_grammar_allows_parses_as_valid_calls(name):
    convention, schemas = CONVENTIONS[name], {"f": SCHEMA, "f.g": EITHER, "none": {}}
    tools = {tool: enforceable(arguments_schema(schema)).schema for tool, schema in schemas.items()}
    expected = Expectation(tools=tools, must_call=True, most_calls=2)
    lark = Lark(Controls(SUBJECT.tokenizer.vocabulary.controls))
    matcher = SUBJECT.matcher(Rendered(segments=(), grammar=lark.finish(convention.grammar(expected, lark))))
    closers = [
        '"',
        "'",
        "}",
        "<|end|>",
        "<escape>",
        ">",
        "]<]minimax[>[</",
        *(text.strip() for text in convention.literals if text.strip().startswith(("</", ";;", "@@"))),
    ]
    for seed in range(12):
        written = wander(
            matcher.deep_copy(), random.Random(seed), list(map(SUBJECT.tokenizer.spell, closers))
        )
        reply = parse(Parser(partial(convention.read, expected), streams_calls=True), *written)
        assert reply.calls and (reply.text, reply.warnings) == ("", []), written
        for tool, arguments in reply.calls:
            assert jsonschema.Draft202012Validator(schemas[tool]).is_valid(arguments), written


hostile_text = made_of("<|im_end|>", "<|im_", "start|>", "<", "</s>", "\U0002a6d6", "\U0002a6d5", "%}", '"')


@given(hostile_text, hostile_text)
def test_any_text_reaches_the_prompt_unchanged_and_as_text(rules, question):
    rendered = CHATML.render(system(rules), user(question))
    assert controls_of(rendered) == ["<|im_start|>", "<|im_end|>"] * 2 + ["<|im_start|>"]
    assert flat(rendered) == (
        f"<|im_start|>system\n{rules}<|im_end|>\n<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    )


@given(json_values)
def test_any_value_reaches_a_jinja_template_unchanged(value):
    assert json.loads(JinjaTemplate("{{ x|tojson }}").render(Conversation(variables={"x": value}))) == value


keywords = st.sampled_from(["type", "properties", "required", "items", "anyOf", "$ref", "enum", "$defs", "a"])
schemas = st.recursive(
    st.sampled_from(["object", "string", "#", "#/$defs/a", "a", 1, None, True]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keywords, inner, max_size=3),
    max_leaves=8,
)
TAGGED = Subject(
    "{{ tools }}{% for m in messages %}{{ m.content }}{% for call in m.tool_calls %}"
    "<tool_call><function={{ call.function.name }}>{% for key, value in call.function.arguments|items %}"
    "<parameter={{ key }}>{{ value }}</parameter>{% endfor %}</function>{% endfor %}{% endfor %}"
)


@given(st.dictionaries(keywords, schemas, max_size=3))
def test_any_schema_is_enforced_as_far_as_it_can_be(schema):
    wrapped = {"properties": {"a": schema}}
    call = "<tool_call><function=f><parameter=a>7</parameter></function>"
    assert parse(TAGGED.render(tools=(Tool(name="f", parameters=wrapped),)).parser, call).calls
    for parameters in (schema, wrapped):
        TAGGED.matcher(TAGGED.render(tools=(Tool(name="f", parameters=parameters),), tool_choice="required"))
    CHATML.matcher(CHATML.render(reply_format=JsonFormat(schema)))


WORDS = """if else end range with break . $ $x := = , | ( ) .Messages .Role .Response 1 "a" nil - eq len index
slice printf json and lt"""
actions = st.lists(st.sampled_from(WORDS.split()), max_size=5).map(" ".join).map("{{{{ {} }}}}".format)


@given(st.lists(actions | st.text(max_size=3), max_size=5).map("".join))
def test_any_go_template_renders_or_names_its_line(source):
    try:
        prompt = GoTemplate(source).render(Conversation(turns=(Turn("user", "Hi"),)))
    except TemplateError as error:
        assert "(line " in error.cause
    else:
        assert "{{" in source or prompt == source
