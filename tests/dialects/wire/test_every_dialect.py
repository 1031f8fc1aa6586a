"""What holds on every route, whichever API it belongs to."""

import json
import socket

import httpx
import pytest

from moorage import sdk
from moorage.sdk.web import ReplyReader
from moorage.sdk.web._body import MOST_CONTAINERS
from tests.dialects.clients import GENERATING, HELLO
from tests.dialects.wire.scripted import CRASH, HANG, STARTED, ScriptedReply, says, server_events

every_route = pytest.mark.parametrize(("path", "body"), GENERATING.items(), ids=list(GENERATING))
streamed_or_not = pytest.mark.parametrize("stream", [True, False])


@every_route
@streamed_or_not
def test_headers_give_the_placement_and_the_warnings(http, path, body, stream):
    response = http.post(path, json=body | {"stream": stream, "modle": "x"})
    assert response.status_code == 200
    assert response.headers["X-Moorage-Placement"] == "20/31"
    assert '"modle" is not a known field' in response.headers["X-Moorage-Warning"]
    assert 'Did you mean "model"?' in response.headers["X-Moorage-Warning"]


@every_route
def test_strict_requests_turn_a_warning_into_400_before_any_work(http, host, path, body):
    host.be_strict()
    refused = http.post(path, json=body | {"modle": "x"})
    assert refused.status_code == 400
    assert "modle" in refused.text
    assert not host.requests
    assert http.post(path, json=body | {"modle": None, "other": [], "stream": None}).status_code == 200


@every_route
@streamed_or_not
def test_a_refusal_has_its_own_status_even_when_streamed(http, host, path, body, stream):
    host.script = [sdk.Warned("early", "A word."), sdk.BadRequestError("It is wrong.").event()]
    response = http.post(path, json=body | {"stream": stream})
    assert response.status_code == 400
    assert "It is wrong." in response.text
    assert host.replies[0].closed.wait(30)


@every_route
def test_a_full_queue_is_503(http, host, path, body):
    host.script = [sdk.OverloadedError("The queue is full.", retry_after=7).event()]
    response = http.post(path, json=body)
    assert response.status_code == 503
    assert "The queue is full." in response.text


@every_route
def test_a_stream_that_fails_keeps_its_text_and_ends_with_one_error(http, host, path, body):
    host.script = [STARTED, sdk.Text("one"), sdk.Text("two"), sdk.Text("three"), CRASH]
    text = http.post(path, json=body | {"stream": True}).text
    events = server_events(text) or [json.loads(line) for line in text.splitlines()]
    assert "three" in str(events[:-1])
    assert ["The runner died." in str(event) for event in events] == [False] * (len(events) - 1) + [True]


@every_route
def test_a_warning_that_comes_late_is_in_the_stream(http, host, path, body):
    host.script = says("Hello", sdk.Warned("late", "A late\nword."))
    assert "A late" in http.post(path, json=body | {"stream": True}).text


@every_route
@streamed_or_not
@pytest.mark.parametrize("script", [[HANG], [STARTED, sdk.Text("Hello"), HANG]], ids=["queued", "running"])
def test_a_client_that_leaves_cancels_its_request(url, host, path, body, stream, script):
    host.script = script
    data = json.dumps(body | {"stream": stream})
    with socket.create_connection(("127.0.0.1", httpx.URL(url).port)) as connection:
        connection.sendall(
            f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(data)}\r\n\r\n{data}".encode()
        )
        assert host.asked.wait(30)
        assert not host.replies[0].closed.is_set()
    assert host.replies[0].closed.wait(30)


@pytest.mark.parametrize("path", [path for path in GENERATING if path.startswith("/v1")])
def test_a_long_wait_keeps_an_event_stream_alive(http, host, path):
    host.script = [sdk.Heartbeat(), HANG]
    with http.stream("POST", path, json=GENERATING[path] | {"stream": True}) as response:
        assert response.headers["Content-Type"].startswith("text/event-stream")
        assert next(response.iter_lines()).startswith((":", "event: ping", "event: response.created"))


async def test_events_that_are_here_together_share_one_write():
    reader = ReplyReader(ScriptedReply(says("a", "b", "c")))
    chunks = reader.chunks(lambda event: getattr(event, "text", "").encode())
    assert [chunk async for chunk in chunks] == [b"abc"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_body_is_read_however_it_was_saved_or_labelled(http, host, encoding):
    host.be_strict()
    data = '{"model": "m",\r\n "prompt": "Grüße 🌊"}\r\n'.encode(encoding)
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    assert http.post("/api/generate", content=data, headers=headers).status_code == 200
    assert host.request.input.messages[0].text == "Grüße 🌊"


@pytest.mark.parametrize("broken", [b"\\ud83c", b"\xe9"])
def test_half_a_character_is_replaced_with_a_warning(http, host, broken):
    response = http.post("/api/generate", content=b'{"model": "m", "prompt": "cut %b here"}' % broken)
    assert host.request.input.messages[0].text == "cut \ufffd here"
    assert "U+FFFD" in response.headers["X-Moorage-Warning"]


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (b"", "no body"),
        (b'{"model": "m",\n "prompt": }', "not valid JSON, at line 2, column 12"),
        (b"{model: m}", "double quotes"),
        (b"[]", "no object"),
        (b'{"a": NaN}', "not finite"),
        (b'{"a": 1e999}', "not finite"),
        (b'{"a": 1%b}' % (b"0" * 400), "too long"),
        (b'{"a": %b}' % (b"[" * 64 + b"]" * 64), "more than 64 levels"),
        (b'{"a": %b' % (b"[" * 50_000), "more than 64 levels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_gets_one_clear_message(http, data, said):
    response = http.post("/api/chat", content=data)
    assert response.status_code == 400
    assert said in response.json()["error"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_too_many_values_are_refused_but_the_same_text_in_a_string_is_not(http, host, encoding):
    crowd = [{"a": '\\"'}] * MOST_CONTAINERS

    def post(**fields):
        return http.post("/api/generate", content=json.dumps({"model": "m", **fields}).encode(encoding))

    assert post(prompt="Hello", other=crowd).status_code == 413
    assert post(prompt=json.dumps(crowd)).status_code == 200
    assert json.loads(host.request.input.messages[0].text) == crowd


def test_a_bound_beyond_64_bits_becomes_a_float(http, host):
    schema = {"type": "integer", "maximum": 18446744073709552000, "minimum": 0}
    http.post("/api/generate", json=GENERATING["/api/generate"] | {"format": schema})
    assert host.request.format.schema == {"type": "integer", "maximum": 1.8446744073709552e19, "minimum": 0}


def test_a_field_name_cannot_break_or_flood_the_warning_header(http):
    body = {"x\r\nSet-Cookie: é": 1} | {f"{number}{'y' * 500}": 1 for number in range(200)}
    response = http.post("/api/chat", json=GENERATING["/api/chat"] | body | {"stream": False})
    assert "set-cookie" not in response.headers
    assert len(response.headers["X-Moorage-Warning"]) <= 2048
    assert len(response.json()["warnings"]) == 17


def test_a_field_in_every_message_earns_one_warning(http):
    body = {"model": "m", "stream": False, "messages": [HELLO[0] | {"contents": "x"}] * 3}
    assert http.post("/api/chat", json=body).json()["warnings"] == [
        '"messages[].contents" is not a known field, and has no effect. Did you mean "content"?'
    ]


def _with_image(path, image):
    part = {
        "/v1/chat/completions": {"type": "image_url", "image_url": {"url": image}},
        "/v1/responses": {"type": "input_image", "image_url": image},
        "/v1/messages": {"type": "image", "source": {"type": "base64", "data": image}},
    }.get(path)
    turn = {"role": "user", "content": [part]} if part else {"role": "user", "images": [image]}
    return {"model": "m", "input" if path == "/v1/responses" else "messages": [turn]}


seeing = pytest.mark.parametrize(
    "path", ["/api/chat", "/v1/chat/completions", "/v1/responses", "/v1/messages"]
)


@seeing
@pytest.mark.parametrize("image", ["+/8=", "-_8", "+/\n8=", "data:image/png;base64,+/8="])
def test_an_inline_image_is_decoded(http, host, path, image):
    http.post(path, json=_with_image(path, image))
    assert host.request.input.messages[0].content[0] == sdk.Image(b"\xfb\xff")


@seeing
@pytest.mark.parametrize(
    ("image", "said"), [("http://127.0.0.1/cat.png", "fetches none"), ("cat.png", "base64")]
)
def test_an_image_that_is_not_inline_is_refused(http, path, image, said):
    response = http.post(path, json=_with_image(path, image))
    assert response.status_code == 400
    assert said in response.text


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
def test_the_texts_of_one_message_do_not_run_together(http, host, path):
    parts = [{"type": "text", "text": text} for text in ("Add 1", "", "2 is enough")]
    turns = [{"role": "user", "content": parts}]
    http.post(path, json={"model": "m", "input" if path == "/v1/responses" else "messages": turns})
    assert host.request.input.messages[0].text == "Add 1\n\n2 is enough"


def test_nor_do_two_items_of_one_assistants_turn(http, host):
    said = [{"role": "assistant", "content": text} for text in ("Looking.", "Found it.")]
    http.post("/v1/responses", json={"model": "m", "input": [*HELLO, *said, *HELLO]})
    assert host.request.input.messages[1].text == "Looking.\n\nFound it."
