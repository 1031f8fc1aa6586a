"""Whatever a client sends gets an answer or a 400, and whatever a model writes survives each dialect."""

import contextlib
import copy
import json
from array import array

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from moorage import sdk
from moorage.plugins.apis.images import inline_image
from moorage.plugins.apis.ollama.environment import VARIABLES, settings_from
from moorage.sdk.web import decode_json, floats, reply_headers
from tests.dialects import agents
from tests.dialects.clients import GENERATING, HELLO, WEATHER_NESTED
from tests.dialects.wire.scripted import call, says, server_events

scalars = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
)
names = st.sampled_from(["type", "name", "text", "function", "content", "tools"]) | st.text(max_size=3)
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(names, inner), max_leaves=6)

_SAMPLING = {"temperature": 1, "seed": 1, "stop": ["x"], "logit_bias": {"1": 1}}
BODIES = {
    "/api/chat": agents.langchain("m") | {"num_ctx": 1, "think": True},
    "/api/generate": GENERATING["/api/generate"] | {"options": _SAMPLING, "images": ["AA"], "context": [1]},
    "/api/embed": {"model": "m", "input": ["a"], "dimensions": 1, "keep_alive": "1m"},
    "/v1/chat/completions": GENERATING["/v1/chat/completions"]
    | _SAMPLING
    | {"tools": [WEATHER_NESTED], "tool_choice": {"type": "function", "function": {"name": "weather"}}},
    "/v1/completions": {"model": "m", "prompt": [[1]], "n": 2, "logprobs": 1, "max_tokens": 1},
    "/v1/responses": agents.codex("m"),
    "/v1/embeddings": {"model": "m", "input": ["a"]},
    "/v1/rerank": {"model": "m", "query": "q", "documents": ["a", {"text": "b"}], "top_n": 1},
    "/v1/messages": agents.claude_code("m", "1"),
}


def places(value):
    """Every container and key in `value`."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


@given(path=st.sampled_from(list(BODIES)), data=st.data(), value=values)
def test_any_value_in_any_place_gets_an_answer_or_400(http, shared_host, path, data, value):
    shared_host.reset()
    body = json.loads(json.dumps(BODIES[path]))
    found = list(places(body))
    parent, key = found[data.draw(st.integers(0, len(found) - 1))]
    parent[key] = copy.deepcopy(value)
    response = http.post(path, json=body)
    assert response.status_code in (200, 400)
    assert "The server failed" not in response.text
    for request in shared_host.requests:
        assert msgspec.msgpack.decode(msgspec.msgpack.encode(request), type=type(request)) == request


@given(st.binary() | st.text('{}[]":,\\ud80e1-').map(str.encode))
def test_any_bytes_are_an_object_or_a_bad_request(data):
    with contextlib.suppress(sdk.BadRequestError):
        assert isinstance(decode_json(b'{"a":%b}' % data, 8)[0], dict)


@given(st.text(st.characters(codec=None)))
def test_any_javascript_string_is_read_as_text_that_can_be_encoded(text):
    value, warnings = decode_json(json.dumps({"a": text}).encode(), 8)
    assert value["a"] == text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert bool(warnings) == (value["a"].count("\ufffd") > text.count("\ufffd"))


@given(st.text())
def test_any_text_is_an_image_or_a_bad_request(text):
    with contextlib.suppress(sdk.BadRequestError):
        assert inline_image(text, "images").data


@given(st.lists(st.floats(-2, 2, width=32) | st.floats(allow_nan=False, allow_infinity=False, width=32)))
def test_any_vector_reads_back_from_json_to_the_bit(numbers):
    vector = array("f", numbers).tobytes()
    assert array("f", json.loads(msgspec.json.encode(floats(vector)))).tobytes() == vector


@given(st.text())
def test_any_warning_makes_a_valid_header(message):
    value = reply_headers(None, [sdk.Warned("any", message)]).get("X-Moorage-Warning", "")
    assert value.isascii()
    assert value.isprintable()
    assert value == value.strip()


@given(st.sampled_from(list(VARIABLES)), st.text() | st.text("[]:/.01²"))
def test_any_variable_is_read_without_an_exception(variable, text):
    assert set(settings_from({variable: text}).values) <= {variable}


@given(st.lists(st.text(min_size=1), max_size=4), st.dictionaries(st.text(), st.text(), max_size=2))
def test_any_reply_survives_each_stream(http, shared_host, texts, arguments):
    shared_host.script = says(*texts, *call(0, "f", arguments), reason="tool_calls")
    body = {"model": "m", "messages": HELLO, "stream": True}

    messages = [
        json.loads(line)["message"] for line in http.post("/api/chat", json=body).content.splitlines()
    ]
    assert "".join(message["content"] for message in messages) == "".join(texts)
    assert messages[-2]["tool_calls"][0]["function"]["arguments"] == arguments

    chunks = server_events(http.post("/v1/chat/completions", json=body).text)[:-1]
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == "".join(texts)

    deltas = [event.get("delta", {}) for event in server_events(http.post("/v1/messages", json=body).text)]
    assert "".join(delta.get("text", "") for delta in deltas) == "".join(texts)
    assert json.loads("".join(delta.get("partial_json", "") for delta in deltas)) == arguments
