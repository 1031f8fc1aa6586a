"""Keys, senders and limits, against a server of our own on loopback."""

import asyncio
import json
import socket
import ssl
import time
from contextlib import suppress

import h2.connection
import h2.events
import httpx
import hypercorn
import pytest
import trustme

from moorage.core.config.keys import with_key_file
from moorage.core.server.connections import serving
from moorage.sdk import Config, ConfigError, ServerSettings
from moorage.sdk.testing import LiveServer, wait_until
from tests.core import talk
from tests.toy import Toy

ADMIN = {"Authorization": "Bearer admin-secret"}
ANN = {"x-api-key": "first-secret"}
BOB = {"Authorization": "bearer second-secret"}
SETTINGS = """
api_keys = ["admin-secret", { key = "first-secret", name = "first" }]
api_keys_file = "keys.txt"
origins = ["https://*.example.org"]
hosts = ["models.example.org"]

[limits]
body = "1MiB"
inputs = 2
stop_strings = 2
slow_client = 2
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home, toy = tmp_path_factory.mktemp("home"), Toy(tmp_path_factory.mktemp("toy"))
    (home / "keys.txt").write_bytes(b"\xef\xbb\xbf# the team\r\n\r\nsecond-secret second\r\n")
    with LiveServer(
        talk.LEAN + SETTINGS + talk.TOY_ONLY + toy.model("toy", "parallel = 1"), home, toy.env
    ) as live:
        yield live


def connect(server):
    return socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=60)


def post(body, length=None):
    head = "POST /moorage/chat HTTP/1.1\r\nHost: localhost\r\nx-api-key: first-secret\r\nContent-Length: "
    return f"{head}{length or len(body)}\r\n\r\n{body}".encode()


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer wrong"}, {"x-api-key": ""}])
def test_each_dialect_refuses_in_its_own_shape(server, headers):
    ollama, openai, anthropic = (
        server.http.post(path, json={}, headers=headers)
        for path in ("/api/chat", "/v1/chat/completions", "/v1/messages")
    )
    assert {reply.status_code for reply in (ollama, openai, anthropic)} == {401}
    assert "API key" in ollama.json()["error"]
    assert "API key" in openai.json()["error"]["message"]
    assert anthropic.json()["error"]["type"] == "authentication_error"


@pytest.mark.parametrize(
    "path", ["/api/tags", "/v1/models", "/moorage/devices", "/metrics", "/no/such/route"]
)
def test_every_route_but_liveness_needs_a_key(server, path):
    assert server.http.get(path).status_code == 401


def test_liveness_needs_no_key(server):
    assert server.http.head("/").status_code == 200
    assert server.http.get("/health").json() == {"status": "ok", "problems": []}


def test_managing_models_needs_an_admin_key(server):
    for path in ("/moorage/unload", "/api/pull", "/api/create", "/api/copy"):
        assert server.http.post(path, json={"model": "toy"}, headers=ANN).status_code == 403
    assert server.http.post("/moorage/unload", json={"model": "toy"}, headers=ADMIN).status_code == 200


def test_keys_are_counted_apart_and_see_only_their_own(server):
    talk.chat(server, "toy", "count 3", headers=BOB)
    with talk.streaming(server, "toy", "endless", headers=ANN) as events:
        talk.until(events, "text")
        (request,) = talk.status(server, ADMIN)["requests"]
        assert talk.status(server, BOB)["requests"] == []
        assert server.http.delete(f"/moorage/requests/{request['id']}", headers=BOB).status_code == 404
    assert talk.status(server, BOB)["usage"] == {
        "second": {"requests": 1, "prompt_tokens": 7, "completion_tokens": 3}
    }
    assert "-secret" not in str(server.log())


def test_the_command_line_finds_the_key_in_the_config(server):
    assert server.cli("run", "toy", "hello").stdout == "hello\n"


@pytest.mark.parametrize(
    ("header", "value", "status"),
    [
        ("Host", "localhost:11434", 200),
        ("Host", "host.docker.internal:11434", 200),
        ("Host", "[::1]", 200),
        ("Host", "models.example.org", 200),
        ("Host", "rebound.example.com", 403),
        ("Host", "localhost.example.com", 403),
        ("Host", "[bad", 403),
        ("Origin", "http://localhost:3000", 200),
        ("Origin", "vscode-webview://abc", 200),
        ("Origin", "https://chat.example.org", 200),
        ("Origin", "https://example.com", 403),
        ("Origin", "http://localhost.example.com", 403),
        ("Origin", "null", 403),
    ],
)
def test_foreign_hosts_and_origins_are_refused(server, header, value, status):
    reply = server.http.get("/api/version", headers=ADMIN | {header: value})
    assert reply.status_code == status
    if header == "Origin":
        assert reply.headers.get("Access-Control-Allow-Origin") == (value if status == 200 else None)


def test_a_browsers_preflight_needs_no_key(server):
    asking = {"Origin": "http://localhost:3000", "Access-Control-Request-Method": "POST"}
    reply = server.http.options(
        "/api/chat", headers=asking | {"Access-Control-Request-Headers": "authorization"}
    )
    assert reply.headers["Access-Control-Allow-Headers"] == "authorization"


def test_a_wrong_method_names_the_right_one(server):
    reply = server.http.get("/api/chat", headers=ADMIN)
    assert (reply.status_code, reply.json()) == (405, {"error": "/api/chat does not take GET. Use POST."})


def test_an_unknown_route_is_refused_in_the_shape_of_its_neighbours(server):
    assert "no route" in server.http.post("/v1/images/generations", headers=ADMIN).json()["error"]["message"]
    assert server.http.get("/api/version/", headers=ADMIN, follow_redirects=True).status_code == 200


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_over_the_limit_is_refused(server, chunked):
    data = json.dumps(talk.body("toy", "x" * 5_000_000)).encode()
    reply = server.http.post("/api/chat", content=iter([data]) if chunked else data, headers=ADMIN)
    assert reply.status_code == 413
    assert "1 MiB" in reply.json()["error"]


@pytest.mark.parametrize(
    ("path", "fields", "key"),
    [
        ("/api/embed", {"input": ["a", "b", "c"]}, "inputs"),
        ("/api/generate", {"prompt": "a", "options": {"stop": ["a", "b", "c"]}}, "stop_strings"),
        ("/api/generate", {"prompt": "a", "options": {"stop": ["a" * 2000]}}, "stop_length"),
    ],
)
def test_a_limit_is_named_when_it_is_passed(server, path, fields, key):
    reply = server.http.post(path, json={"model": "toy", **fields}, headers=ADMIN)
    assert reply.status_code == 413
    assert f"`{key}`" in reply.json()["error"]


def test_a_client_that_stops_sending_is_dropped(server):
    with connect(server) as in_body, connect(server) as in_headers:
        in_body.sendall(post("{", length=100))
        in_headers.sendall(b"POST /api/chat HTTP/1.1\r\nHo")
        assert b"stopped arriving" in in_body.makefile("rb").read()
        assert b"200" not in in_headers.makefile("rb").read()


class Http2:
    """A client that leaves every frame to the test."""

    def __init__(self, connection):
        self.connection = connection
        self.frames = h2.connection.H2Connection()
        self.frames.initiate_connection()

    def ask(self, method, path, body=None, headers=ANN, *, end=True):
        stream = self.frames.get_next_available_stream_id()
        head = {":method": method, ":path": path, ":scheme": "http", ":authority": "localhost"}
        self.frames.send_headers(stream, list((head | headers).items()))
        self.frames.send_data(stream, json.dumps(body).encode() if body else b"", end_stream=end)
        return stream

    def flush(self):
        self.connection.sendall(self.frames.data_to_send())

    def wait_for(self, kind, stream):
        while True:
            self.flush()
            data = self.connection.recv(2**16)
            assert data, "The server hung up."
            events = self.frames.receive_data(data)
            for event in events:
                if isinstance(event, h2.events.DataReceived):
                    self.frames.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            if any(isinstance(event, kind) and event.stream_id == stream for event in events):
                return


def test_an_idle_http2_connection_is_closed(server):
    with connect(server) as first, connect(server) as second:
        unused, cancelled = Http2(first), Http2(second)
        unused.flush()
        stream = cancelled.ask("POST", "/moorage/chat", talk.body("toy", "endless"))
        cancelled.wait_for(h2.events.DataReceived, stream)
        cancelled.frames.reset_stream(stream)
        cancelled.flush()
        for connection in (first, second):
            connection.makefile("rb").read()


def test_an_http2_connection_serves_any_number_of_requests(server):
    with connect(server) as connection:
        client = Http2(connection)
        for _ in range(1002):
            client.wait_for(h2.events.StreamEnded, client.ask("GET", "/api/version"))


def test_a_body_that_arrives_after_its_answer_harms_no_other_http2_request(server):
    asking = {"origin": "http://localhost", "access-control-request-method": "POST"}
    with connect(server) as connection:
        client = Http2(connection)
        early = client.ask("OPTIONS", "/api/chat", headers=asking, end=False)
        client.wait_for(h2.events.StreamEnded, early)
        client.frames.send_data(early, b"late", end_stream=True)
        client.wait_for(h2.events.StreamEnded, client.ask("GET", "/api/version"))


def test_a_body_that_no_route_reads_does_not_block_the_connection(server):
    head = b"GET /health HTTP/1.1\r\nHost: localhost\r\n"
    with connect(server) as connection:
        connection.sendall(
            head
            + b"Transfer-Encoding: chunked\r\n\r\n"
            + b"1\r\na\r\n" * 30
            + b"0\r\n\r\n"
            + head
            + b"Connection: close\r\n\r\n"
        )
        assert connection.makefile("rb").read().count(b"HTTP/1.1 200") == 2


async def test_a_reply_cut_short_with_another_request_behind_it_leaves_no_task():
    async def gives_up(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})

    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        async with serving(gives_up, listener, hypercorn.Config(), None, lambda: 0.5):
            before = asyncio.all_tasks()
            reader, writer = await asyncio.open_connection(*address)
            writer.write(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n" * 2)
            with suppress(ConnectionError):
                await reader.read()
            writer.close()
            while left := asyncio.all_tasks() - before:
                await asyncio.wait(left)


def is_cut(connection, chatter):
    """Whatever a client sends also holds off the kernel's own timeout."""
    try:
        connection.send(chatter)
    except ConnectionError:
        return True


def test_a_client_that_stops_reading_stalls_nobody_and_is_dropped(server):
    with connect(server) as deaf:
        deaf.sendall(post(json.dumps(talk.body("toy", "flood"))))
        assert deaf.recv(12) == b"HTTP/1.1 200"
        assert talk.text_of(talk.chat(server, "toy", "next", headers=ANN)) == "next"
        assert wait_until(lambda: is_cut(deaf, b"\r\n"))


def test_an_http2_client_that_keeps_its_window_shut_is_dropped(server):
    with connect(server) as deaf:
        client = Http2(deaf)
        client.ask("POST", "/moorage/chat", talk.body("toy", "flood"))
        client.flush()
        received = 0
        while received < 2**15:
            received += len(deaf.recv(2**15))
        client.frames.increment_flow_control_window(1)  # Of the connection; the stream's own stays shut.
        nudge = client.frames.data_to_send()

        def drained_and_cut():
            with suppress(BlockingIOError, ConnectionError):
                deaf.recv(2**20)
            return is_cut(deaf, nudge)

        deaf.setblocking(False)
        assert wait_until(drained_and_cut)


@pytest.mark.slow
def test_a_client_that_reads_slowly_gets_the_whole_reply(server):
    with server.http.stream("POST", "/moorage/chat", json=talk.body("toy", "flood"), headers=ANN) as reply:
        for number, line in enumerate(reply.iter_lines()):
            last = line
            if number % 64 == 0:  # In all, twice as long as `slow_client`.
                time.sleep(0.5)
    assert json.loads(last)["type"] == "finished"


def test_tls_and_http2(serve, tmp_path):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    issued.private_key_pem.write_to_path(tmp_path / "key.pem")
    tls = f'tls_certificate = "{tmp_path}/cert.pem"\ntls_key = "{tmp_path}/key.pem"\n'
    server = serve(talk.LEAN + tls + "[limits]\nslow_client = 2\n" + talk.TOY_ONLY)
    silent = connect(server)
    trust = ssl.create_default_context()
    authority.configure_trust(trust)
    with httpx.Client(verify=trust, http2=True, trust_env=False) as client:
        reply = client.get(f"{server.url}/api/version")
    assert (reply.status_code, reply.http_version, reply.url.scheme) == (200, "HTTP/2", "https")
    assert server.cli("ps").returncode == 0
    with silent, suppress(ConnectionError):
        silent.settimeout(30)  # under the event loop's own deadline for a handshake
        assert silent.recv(1) == b""


@pytest.mark.parametrize(("text", "fault"), [("", "holds no key"), ("a\nsecret with four words\n", "line 2")])
def test_a_bad_key_file_is_an_error_that_shows_no_key(tmp_path, text, fault):
    (tmp_path / "keys").write_text(text)
    with pytest.raises(ConfigError, match=fault) as raised:
        with_key_file(Config(home="", server=ServerSettings(api_keys_file=str(tmp_path / "keys"))))
    assert "secret" not in str(raised.value).replace(str(tmp_path), "")
