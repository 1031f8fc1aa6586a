import json

import openai
import pytest

from moorage import sdk
from tests.dialects.clients import CITY, HELLO, WEATHER_NESTED
from tests.dialects.wire.scripted import (
    CRASH,
    MODEL,
    STARTED,
    THINKS_AND_CALLS,
    TOO_LONG,
    call,
    says,
    server_events,
)

WITH_LOGPROBS = says(
    sdk.Text(
        "é", (sdk.Logprob(token=1, piece=b"\xc3", logprob=-1), sdk.Logprob(token=2, piece=b"\xa9", logprob=0))
    ),
    sdk.Text(
        "!",
        (sdk.Logprob(token=3, piece=b"!", logprob=-2, top=(sdk.Logprob(token=4, piece=b"?", logprob=-1),)),),
    ),
)
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions
TIME = {"type": "function", "function": {"name": "time"}}


def chat(http, **fields):
    return http.post("/v1/chat/completions", json={"model": "m", "messages": HELLO} | fields)


def test_the_joined_stream_equals_the_whole_reply(openai_api, host):
    host.script = THINKS_AND_CALLS
    asked = {"model": "m", "messages": HELLO, "tools": [{**WEATHER_NESTED}]}
    whole = openai_api.chat.completions.create(**asked)
    with openai_api.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        joined = stream.until_done().current_completion_snapshot
    for reply in (whole, joined):
        message = reply.choices[0].message
        assert (message.content, message.reasoning_content) == ("Let me look.", "Two cities.")
        assert [(call.id, json.loads(call.function.arguments)) for call in message.tool_calls] == [
            ("call_0", {"city": "Zürich"}),
            ("call_1", {"city": "Oslo"}),
        ]
        assert reply.choices[0].finish_reason == "tool_calls"
        assert (reply.usage.total_tokens, reply.usage.prompt_tokens_details.cached_tokens) == (15, 5)


def test_usage_is_streamed_only_when_asked_for(http):
    *chunks, done = server_events(chat(http, stream=True).text)
    assert done == "[DONE]"
    assert all(chunk["choices"] and "usage" not in chunk for chunk in chunks)


def test_several_choices_count_their_prompt_once_and_differ_in_seed(openai_api, http, host):
    whole = openai_api.chat.completions.create(model="m", messages=HELLO, n=3, seed=7)
    assert [choice.index for choice in whole.choices] == [0, 1, 2]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (12, 9)
    assert [request.options.seed for request in host.requests] == [7, 8, 9]
    *chunks, usage, done = server_events(
        chat(http, n=3, stream=True, stream_options={"include_usage": True}).text
    )
    choices = [chunk["choices"][0] for chunk in chunks]
    for index in range(3):
        assert (
            "".join(one["delta"].get("content", "") for one in choices if one["index"] == index)
            == "Hello there"
        )
    assert (usage["usage"]["total_tokens"], done) == (21, "[DONE]")


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("stream", [True, False])
def test_the_client_raises_when_a_reply_fails(openai_api, host, n, stream):
    host.script = [STARTED, sdk.Text("Hello"), CRASH]
    with pytest.raises(openai.APIError, match="The runner died"):
        list(openai_api.chat.completions.create(model="m", messages=HELLO, n=n, stream=stream))
    assert all(reply.closed.wait(30) for reply in host.replies)


def test_a_prompt_that_is_too_long_is_reported_as_agents_expect(openai_api, host):
    host.script = [TOO_LONG]
    with pytest.raises(
        openai.BadRequestError, match=r"maximum context length is 4096 tokens.*5000"
    ) as caught:
        openai_api.chat.completions.create(model="m", messages=HELLO)
    assert caught.value.code == "context_length_exceeded"


def test_sampling_fields_become_options(http, host):
    given = {
        "temperature": 0,
        "stop": "END",
        "logit_bias": {"5": -100},
        "repetition_penalty": 1.1,
        "top_k": 3,
    }
    chat(http, max_tokens=9, **given)
    assert host.request.options == sdk.Options(
        temperature=0, stop=("END",), logit_bias={5: -100}, repeat_penalty=1.1, top_k=3, num_predict=9
    )
    chat(http, max_tokens=9, max_completion_tokens=10**12)
    assert host.request.options.num_predict == 2**31 - 1


@pytest.mark.parametrize(
    ("fields", "think", "effort"),
    [
        ({}, None, None),
        ({"reasoning_effort": "none"}, False, None),
        ({"reasoning": {"effort": "low"}}, True, "low"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, False, None),
    ],
)
def test_thinking_can_be_set_in_each_usual_way(http, host, fields, think, effort):
    chat(http, **fields)
    assert (host.request.input.think, host.request.input.effort) == (think, effort)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"type": "text"}, None),
        ({"type": "json_object"}, sdk.JsonFormat()),
        (
            {"type": "json_schema", "json_schema": {"name": "x", "strict": True, "schema": CITY}},
            sdk.JsonFormat(CITY, strict=True),
        ),
        ({"type": "json_schema", "schema": CITY}, sdk.JsonFormat(CITY)),
    ],
)
def test_response_format(http, host, given, expected):
    host.be_strict()
    chat(http, response_format=given)
    assert host.request.format == expected


@pytest.mark.parametrize(
    ("given", "choice", "name", "offered"),
    [
        ("none", "none", None, ["weather", "time"]),
        ("required", "required", None, ["weather", "time"]),
        (TIME, "required", "time", ["weather", "time"]),
        (
            {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [TIME]}},
            "auto",
            None,
            ["time"],
        ),
    ],
)
def test_tool_choice(http, host, given, choice, name, offered):
    host.be_strict()
    chat(http, tools=[WEATHER_NESTED, TIME], tool_choice=given)
    asked = host.request.input
    assert (asked.tool_choice, asked.tool_name, [tool.name for tool in asked.tools]) == (
        choice,
        name,
        offered,
    )


def test_a_tools_schema_is_passed_on_whole(http, host):
    count = {"type": "integer", "minimum": 0, "default": False, "description": "", "x": None}
    schema = {
        "properties": {"count": count, "place": {"$ref": "#/$defs/p"}},
        "$defs": {"p": {"pattern": "^a"}},
    }
    chat(http, tools=[{"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}])
    assert host.request.input.tools == (sdk.Tool(name="f", parameters=schema, strict=True),)


def test_a_reply_can_be_sent_back_as_it_came(openai_api, host):
    host.be_strict()
    host.script = THINKS_AND_CALLS
    message = openai_api.chat.completions.create(model="m", messages=HELLO).choices[0].message
    result = {"role": "tool", "tool_call_id": "call_0", "content": [{"type": "text", "text": "Rain"}]}
    openai_api.chat.completions.create(model="m", messages=[*HELLO, message, result])
    _, assistant, tool = host.request.input.messages
    assert (assistant.text, assistant.thinking, len(assistant.tool_calls)) == (
        "Let me look.",
        "Two cities.",
        2,
    )
    assert (tool.role, tool.tool_call_id, tool.text) == ("tool", "call_0", "Rain")


def test_a_custom_tool_takes_and_gives_plain_text(openai_api, http, host):
    host.script = says(*call(0, "run", {"input": 'print("hi")\n'}), reason="tool_calls")
    tools = [{"type": "custom", "custom": {"name": "run"}}]
    message = openai_api.chat.completions.create(model="m", messages=HELLO, tools=tools).choices[0].message
    assert message.tool_calls[0].custom.input == 'print("hi")\n'
    history = [*HELLO, message.model_dump()]
    events = server_events(chat(http, messages=history, tools=tools, stream=True).text)
    start, piece = (event["choices"][0]["delta"]["tool_calls"][0] for event in events[1:3])
    assert start == {"index": 0, "id": "call_0", "type": "custom", "custom": {"name": "run", "input": ""}}
    assert piece == {"index": 0, "custom": {"input": 'print("hi")\n'}}
    assert json.loads(host.request.input.messages[1].tool_calls[0].arguments) == {"input": 'print("hi")\n'}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"model": 7}, "model"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": 7}]}, "messages[0].role"),
        (
            {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]},
            "messages[0].content[0].type",
        ),
        ({"temperature": -1}, "temperature"),
        ({"logit_bias": {"word": 1}}, "logit_bias"),
        ({"logit_bias": {"9" * 30: 1}}, "logit_bias"),
        ({"n": 0}, "n"),
        ({"modalities": ["audio"]}, "modalities[0]"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [WEATHER_NESTED], "tool_choice": TIME}, "tool_choice"),
    ],
)
def test_a_bad_field_is_named(http, fields, param):
    response = chat(http, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_chat_logprobs(openai_api, host):
    host.script = WITH_LOGPROBS
    reply = openai_api.chat.completions.create(model="m", messages=HELLO, logprobs=True, top_logprobs=1)
    content = reply.choices[0].logprobs.content
    assert bytes(byte for entry in content for byte in entry.bytes).decode() == "é!"
    assert (content[2].top_logprobs[0].token, host.request.logprobs) == ("?", 1)


def test_completion_logprobs_count_offsets_in_characters(openai_api, host):
    host.script = WITH_LOGPROBS
    table = openai_api.completions.create(model="m", prompt="Caf", logprobs=0).choices[0].logprobs
    assert (table.tokens, table.text_offset) == (["bytes:\\xc3", "bytes:\\xa9", "!"], [3, 4, 4])
    assert (table.top_logprobs[2], host.request.logprobs) == ({"?": -1, "!": -2}, 0)


def test_completions_take_lists_of_texts_or_tokens(openai_api, host):
    reply = openai_api.completions.create(model="m", prompt=["A", "B"], n=2, echo=True)
    assert [choice.text for choice in reply.choices] == ["AHello there"] * 2 + ["BHello there"] * 2
    assert (reply.usage.prompt_tokens, host.request.input) == (24, sdk.Completion(text="B", raw=True))
    reply = openai_api.completions.create(model="m", prompt=[1, 2], echo=True)
    assert (reply.choices[0].text, host.request.prefix) == ("<1><2>Hello there", (1, 2))


def test_a_model_that_does_not_score_its_prompt_is_not_passed_off_as_having_done_so(openai_api):
    with pytest.raises(openai.BadRequestError, match="gives no log probabilities for a prompt"):
        openai_api.completions.create(model="m", prompt="A", echo=True, logprobs=1)


@pytest.mark.parametrize(
    "fields", [{"best_of": 2}, {"echo": True, "logprobs": 1, "suffix": "B"}, {"prompt": ["A"] * 129}]
)
def test_a_completion_that_would_be_wrong_is_refused(http, host, fields):
    assert http.post("/v1/completions", json={"model": "m", "prompt": "A"} | fields).status_code == 400
    assert not host.requests


@pytest.mark.parametrize("encoding", [openai.omit, "float"], ids=["base64", "float"])
def test_embeddings(lax_openai_api, host, encoding):
    reply = lax_openai_api.embeddings.create(
        model="m", input=["a", "bcd"], dimensions=2, encoding_format=encoding
    )
    assert [item.embedding for item in reply.data] == [[1, 0.5], [3, 0.5]]
    assert (host.request.dimensions, host.request.truncate) == (2, False)


@pytest.mark.parametrize("tokens", [[1, 2], [[1, 2]]])
def test_token_ids_are_never_embedded(openai_api, tokens):
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        openai_api.embeddings.create(model="m", input=tokens)


def test_rerank_gives_the_best_first_with_their_indexes(http):
    body = {"model": "m", "query": "q", "documents": ["aa", "a", {"text": "aaa"}], "top_n": 2}
    assert http.post("/v1/rerank", json=body | {"return_documents": True}).json()["results"] == [
        {"index": 2, "relevance_score": 3, "document": {"text": "aaa"}},
        {"index": 0, "relevance_score": 2, "document": {"text": "aa"}},
    ]


def test_models(openai_api):
    assert list(openai_api.models.list()) == [openai_api.models.retrieve(MODEL.name)]
    with pytest.raises(openai.NotFoundError) as caught:
        openai_api.models.retrieve("other")
    assert caught.value.code == "model_not_found"


def test_a_schema_one_level_too_high_is_refused_rather_than_left_unenforced(http):
    shape = {"type": "json_schema", "json_schema": {"type": "object", "properties": {"a": {}}}}
    body = {"model": "m", "messages": HELLO, "response_format": shape}
    response = http.post("/v1/chat/completions", json=body)
    assert response.status_code == 400
    assert 'in "schema"' in response.json()["error"]["message"]


def test_ollamas_switch_turns_thinking_off(openai_api, host):
    openai_api.chat.completions.create(model="m", messages=HELLO, extra_body={"think": False})
    assert host.request.input.think is False
