import anthropic
import pytest

from moorage import sdk
from tests.dialects.clients import CITY, HELLO, WEATHER_ANTHROPIC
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

ASKED = {"model": "m", "messages": HELLO, "max_tokens": 64}


def create(http, **fields):
    return http.post("/v1/messages", json=ASKED | fields)


def test_the_stream_builds_the_same_message(anthropic_api, host):
    host.script = [sdk.Heartbeat(), *THINKS_AND_CALLS]
    whole = anthropic_api.messages.create(**ASKED)
    with anthropic_api.messages.stream(**ASKED) as stream:
        joined = stream.get_final_message()
    assert joined.model_dump(exclude={"id"}, exclude_none=True) == whole.model_dump(
        exclude={"id"}, exclude_none=True
    )
    thinking, text, first, second = whole.content
    assert (thinking.thinking, text.text, whole.stop_reason) == ("Two cities.", "Let me look.", "tool_use")
    assert (first.id, first.input, second.input) == ("call_0", {"city": "Zürich"}, {"city": "Oslo"})
    assert (whole.usage.input_tokens, whole.usage.cache_read_input_tokens) == (7, 5)


def test_the_events_come_in_the_documented_order(http):
    assert [event["type"] for event in server_events(create(http, stream=True).text)] == [
        "message_start",
        "content_block_start",
        "content_block_delta",
        "content_block_delta",
        "content_block_stop",
        "message_delta",
        "message_stop",
    ]


def test_tool_results_become_turns_ahead_of_the_users_text(anthropic_api, host):
    host.be_strict()
    host.script = THINKS_AND_CALLS
    with anthropic_api.messages.stream(**ASKED) as stream:
        reply = stream.get_final_message()
    results = [
        {"type": "tool_result", "tool_use_id": "call_0", "content": [{"type": "text", "text": "Rain"}]},
        {"type": "tool_result", "tool_use_id": "call_1", "content": "No such city", "is_error": True},
        {"type": "text", "text": "Go on."},
    ]
    history = [*HELLO, {"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    anthropic_api.messages.create(**ASKED | {"messages": history})
    messages = host.request.input.messages
    assert [(message.role, message.tool_call_id, message.text) for message in messages[1:]] == [
        ("assistant", "", "Let me look."),
        ("tool", "call_0", "Rain"),
        ("tool", "call_1", "Error: No such city"),
        ("user", "", "Go on."),
    ]
    assert (messages[1].thinking, messages[1].tool_calls[1].arguments) == ("Two cities.", '{"city":"Oslo"}')


def test_documents_and_search_results_are_read_as_text(http, host):
    blocks = [
        {"type": "document", "title": "Tides", "source": {"type": "text", "data": "High at noon."}},
        {
            "type": "search_result",
            "title": "Moon",
            "source": "almanac",
            "content": [{"type": "text", "text": "Full."}],
        },
    ]
    create(http, messages=[{"role": "user", "content": blocks}])
    assert host.request.input.messages[0].text == "Tides\n\nHigh at noon.\n\nMoon\n\nalmanac\n\nFull."


@pytest.mark.parametrize(
    ("ending", "reason", "sequence"),
    [
        ({"stop": "END"}, "stop_sequence", "END"),
        ({"stop": "<|the model's own|>"}, "end_turn", None),
        ({"reason": "length"}, "max_tokens", None),
    ],
)
def test_stop_reasons(anthropic_api, host, ending, reason, sequence):
    host.script = says("Hello", **ending)
    reply = anthropic_api.messages.create(**ASKED, stop_sequences=["END"])
    assert (reply.stop_reason, reply.stop_sequence) == (reason, sequence)


def test_a_call_that_was_cut_short_ends_the_message_with_no_input(anthropic_api, host):
    host.script = says(*call(0, "weather", '{"city": "Os'), reason="length")
    message = anthropic_api.messages.create(**ASKED)
    assert (message.stop_reason, message.content[-1].type, message.content[-1].input) == (
        "max_tokens",
        "tool_use",
        {},
    )


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"type": "none"}, ("none", None, True)),
        ({"type": "any", "disable_parallel_tool_use": True}, ("required", None, False)),
        ({"type": "tool", "name": "weather"}, ("required", "weather", True)),
    ],
)
def test_tool_choice(http, host, given, expected):
    create(http, tools=[WEATHER_ANTHROPIC], tool_choice=given)
    chat = host.request.input
    assert (chat.tool_choice, chat.tool_name, chat.parallel_tool_calls) == expected


@pytest.mark.parametrize(
    ("given", "think"),
    [(None, False), ({"type": "enabled", "budget_tokens": 1024}, True), ({"type": "adaptive"}, None)],
)
def test_thinking_is_off_unless_asked_for(http, host, given, think):
    create(http, thinking=given)
    assert host.request.input.think is think


def test_structured_output_and_sampling(http, host):
    create(http, output_config={"format": {"type": "json_schema", "schema": CITY}}, temperature=0, top_k=5)
    assert host.request.format == sdk.JsonFormat(CITY)
    assert host.request.options == sdk.Options(temperature=0, top_k=5, num_predict=64)


def test_a_hosted_tool_is_left_out_with_a_warning(http, host):
    response = create(http, tools=[{"type": "web_search_20250305", "name": "web_search"}, WEATHER_ANTHROPIC])
    assert "web_search_20250305" in response.headers["X-Moorage-Warning"]
    assert [tool.name for tool in host.request.input.tools] == ["weather"]


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"tool_choice": {"type": "any"}}, "tool_choice"),
        ({"tools": [WEATHER_ANTHROPIC], "tool_choice": {"type": "tool", "name": "time"}}, '"time"'),
        (
            {"messages": [{"role": "user", "content": [{"type": "document", "source": {"type": "base64"}}]}]},
            "source",
        ),
        ({"max_tokens": -1}, "max_tokens"),
    ],
)
def test_a_bad_field_is_named(http, fields, said):
    error = create(http, **fields).json()["error"]
    assert error["type"] == "invalid_request_error"
    assert said in error["message"]


def test_failures_are_raised_by_the_client(anthropic_api, host):
    host.script = [TOO_LONG]
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long: 5000 tokens > 4096 maximum"):
        anthropic_api.messages.create(**ASKED)
    host.script = [STARTED, sdk.Text("Hello"), CRASH]
    with pytest.raises(anthropic.APIError, match="The runner died"):
        list(anthropic_api.messages.create(**ASKED, stream=True))


def test_count_tokens_and_models(anthropic_api):
    assert anthropic_api.messages.count_tokens(model="m", messages=HELLO).input_tokens == 12
    assert list(anthropic_api.models.list()) == [anthropic_api.models.retrieve(MODEL.name)]


def test_a_budget_reaches_the_neutral_request(http, host):
    create(http, thinking={"type": "enabled", "budget_tokens": 1024})
    assert host.request.input.thinking_budget == 1024
