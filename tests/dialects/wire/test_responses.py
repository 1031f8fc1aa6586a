import json

import openai
import pytest

from moorage import sdk
from moorage.plugins.apis.openai.responses.store import Store
from tests.dialects.clients import CITY, HELLO, WEATHER_FLAT
from tests.dialects.wire.scripted import CRASH, STARTED, THINKS_AND_CALLS, call, says, server_events


def respond(http, **fields):
    return http.post("/v1/responses", json={"model": "m", "input": "Hello"} | fields)


def without_ids(response):
    return [{**item, "id": None} for item in response["output"]]


def test_the_stream_builds_the_same_response(openai_api, http, host):
    host.script = [sdk.Heartbeat(), *THINKS_AND_CALLS]
    with openai_api.responses.stream(model="m", input="Hello", tools=[WEATHER_FLAT]) as stream:
        events = list(stream)
        final = stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [item.type for item in final.output] == ["reasoning", "message", "function_call", "function_call"]
    assert (final.output[0].summary[0].text, final.output_text) == ("Two cities.", "Let me look.")
    assert [event.snapshot for event in events if event.type == "response.output_text.delta"][
        -1
    ] == "Let me look."
    assert json.loads(final.output[3].arguments) == {"city": "Oslo"}
    assert (final.usage.total_tokens, final.usage.input_tokens_details.cached_tokens) == (15, 5)

    raw = server_events(respond(http, stream=True).text)
    assert [event["item"] for event in raw if event["type"] == "response.output_item.done"] == (
        raw[-1]["response"]["output"]
    )
    assert without_ids(raw[-1]["response"]) == without_ids(respond(http).json())


def test_output_items_go_back_in_as_one_turn(openai_api, host):
    host.be_strict()
    host.script = THINKS_AND_CALLS
    output = openai_api.responses.create(model="m", input="Hello").output
    result = {"type": "function_call_output", "call_id": "call_1", "output": "Snow"}
    openai_api.responses.create(model="m", instructions="Be brief.", input=[*HELLO, *output, result])
    system, user, assistant, tool = host.request.input.messages
    assert (system.role, system.text, user.text) == ("system", "Be brief.", "Hello")
    assert (assistant.thinking, assistant.text) == ("Two cities.", "Let me look.")
    assert [call.id for call in assistant.tool_calls] == ["call_0", "call_1"]
    assert (tool.role, tool.tool_call_id, tool.text) == ("tool", "call_1", "Snow")


def test_custom_and_namespaced_calls_come_back_as_the_client_named_them(openai_api, host):
    tools = [
        {"type": "custom", "name": "patch"},
        {"type": "namespace", "name": "sky", "description": "About the sky.", "tools": [WEATHER_FLAT]},
    ]
    host.script = says(
        *call(0, "patch", {"input": "+a\n"}), *call(1, "sky__weather", {}), reason="tool_calls"
    )
    *_, last = events = list(openai_api.responses.create(model="m", input="Hello", tools=tools, stream=True))
    custom, function = last.response.output
    assert [tool.name for tool in host.request.input.tools] == ["patch", "sky__weather"]
    assert host.request.input.tools[1].description.startswith("About the sky.")
    assert (custom.type, custom.input, function.namespace, function.name) == (
        "custom_tool_call",
        "+a\n",
        "sky",
        "weather",
    )
    assert [event.delta for event in events if event.type == "response.custom_tool_call_input.delta"] == [
        "+a\n"
    ]

    openai_api.responses.create(model="m", input=[*HELLO, custom, function], tools=tools)
    assert [(call.name, call.arguments) for call in host.request.input.messages[1].tool_calls] == [
        ("patch", '{"input":"+a\\n"}'),
        ("sky__weather", "{}"),
    ]


def test_a_reply_at_its_limit_is_incomplete(openai_api, host):
    host.script = says("Hel", reason="length")
    *_, last = openai_api.responses.create(model="m", input="Hello", max_output_tokens=1, stream=True)
    assert (last.type, last.response.incomplete_details.reason) == (
        "response.incomplete",
        "max_output_tokens",
    )
    assert (last.response.output[0].status, host.request.options.num_predict) == ("incomplete", 1)


def test_a_failure_is_a_failed_response_and_the_client_raises(openai_api, http, host):
    host.script = [STARTED, sdk.Text("Hello"), CRASH]
    last = server_events(respond(http, stream=True).text)[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "server_error")
    with pytest.raises(openai.APIError, match="The runner died"):
        list(openai_api.responses.create(model="m", input="Hello", stream=True))


def test_fields_reach_the_neutral_request(http, host):
    host.be_strict()
    respond(
        http,
        text={"format": {"type": "json_schema", "name": "city", "schema": CITY, "strict": True}},
        tools=[WEATHER_FLAT],
        tool_choice={"type": "function", "name": "weather"},
        truncation="auto",
        include=["message.output_text.logprobs"],
    )
    request = host.request
    assert (request.format, request.overflow, request.logprobs) == (sdk.JsonFormat(CITY, True), "truncate", 0)
    assert (request.input.tool_choice, request.input.tool_name) == ("required", "weather")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "c"}, "conversation"),
        ({"background": True}, "background"),
        ({"input": [{"type": "item_reference", "id": "x"}]}, "input"),
        ({"input": ""}, "input"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice"),
    ],
)
def test_what_needs_other_state_or_a_hosted_tool_is_refused(http, fields, param):
    response = respond(http, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def said(host):
    return [(message.role, message.text) for message in host.request.input.messages]


@pytest.mark.parametrize("stream", [False, True])
def test_a_conversation_goes_on_from_a_previous_response(openai_api, host, stream):
    first = openai_api.responses.create(model="m", instructions="Once.", input="One", stream=stream)
    first = list(first)[-1].response if stream else first
    second = openai_api.responses.create(model="m", input="Two", previous_response_id=first.id)
    openai_api.responses.create(model="m", input="Three", previous_response_id=second.id)
    answer = ("assistant", "Hello there")
    assert said(host) == [("user", "One"), answer, ("user", "Two"), answer, ("user", "Three")]
    assert openai_api.responses.retrieve(second.id) == second


def test_an_item_reference_is_resolved_and_one_that_is_gone_ends_nothing(http, host):
    (item,) = respond(http).json()["output"]
    references = [{"type": "item_reference", "id": name} for name in (item["id"], "msg_gone")]
    reply = respond(http, input=[*HELLO, *references, *HELLO])
    assert said(host) == [("user", "Hello"), ("assistant", "Hello there"), ("user", "Hello")]
    assert "not stored" in reply.headers["X-Moorage-Warning"]


@pytest.mark.parametrize("why", ["store", "key", "deleted", "config"])
def test_what_is_not_stored_for_this_key_is_not_found(http, host, why):
    if why == "config":
        host.config = sdk.Config(home="unused", plugins={"openai": {"store": 0}})
    first = respond(http, store=why != "store").json()
    assert first["store"] == (why in ("key", "deleted"))
    if why == "key":
        host.caller = sdk.Caller(request_id="test", key="other")
    if why == "deleted":
        assert http.delete(f"/v1/responses/{first['id']}").json()["deleted"]
    error = respond(http, previous_response_id=first["id"]).json()["error"]
    assert error["code"] == "previous_response_not_found"
    assert http.get(f"/v1/responses/{first['id']}").status_code == 404
    respond(http, input=[{"type": "item_reference", "id": first["output"][0]["id"]}, *HELLO])
    assert said(host) == [("user", "Hello")]


def test_a_full_store_takes_from_the_key_that_holds_most(host):
    host.config = sdk.Config(home="unused", plugins={"openai": {"store": 10_000}})
    store = Store(host)
    store.put("quiet", {"a": "x"})
    for number in range(50):
        store.put("busy", {str(number): "x" * 1000, "huge": "x" * 10_000})
    kept = [number for number in range(50) if store.get("busy", str(number))]
    assert (store.get("quiet", "a"), kept, store.get("busy", "huge")) == ("x", list(range(43, 50)), None)


def test_a_custom_tools_input_streams_however_it_is_split(http, host):
    text = 'a "b"\\\n\U0001f642é'
    started, *_ = call(0, "patch", {})
    host.script = says(
        started, *(sdk.ToolArguments(index=0, text=one) for one in json.dumps({"input": text}))
    )
    events = server_events(respond(http, tools=[{"type": "custom", "name": "patch"}], stream=True).text)
    assert [event["delta"] for event in events if "delta" in event] == list(text)


def test_a_call_that_the_limit_cuts_is_incomplete(http, host):
    host.script = says(*call(0, "weather", '{"city": "Os'), reason="length")
    response = respond(http).json()
    assert (response["status"], response["output"][0]["status"]) == ("incomplete", "incomplete")


def test_input_tokens(openai_api):
    assert openai_api.responses.input_tokens.count(model="m", input="Hello").input_tokens == 12
