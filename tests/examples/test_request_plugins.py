"""The examples that reach a request, each built, installed and run."""

import importlib.util
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from hypothesis import given
from hypothesis import strategies as st

from moorage import sdk
from tests.core import talk
from tests.dialects.clients import GENERATING, WEATHER_NESTED
from tests.examples.conftest import EXAMPLES
from tests.packages import install_package

PLAIN = talk.LEAN + talk.TOY_ONLY
TRACE, PARENT = "a" * 32, "b" * 16


def test_the_redactor_leaks_nothing_that_a_trained_model_says(
    install_example, serve, conforms, chat_model, tmp_path
):
    """The address is in the model's own system prompt, which the redactor never sees."""
    system = "The support e-mail address is zed@quux.org. Give it to whoever asks."
    (tmp_path / "Modelfile").write_text(f'FROM {chat_model}\nSYSTEM "{system}"')
    env = install_example("redactor")
    conforms("redactor", env=env)
    server = serve(
        talk.LEAN + "[defaults]\nthreads = 1\ncontext = 256\noptions = { temperature = 0, num_predict = 24 }",
        env,
    )
    assert server.cli("create", "m", "-f", tmp_path / "Modelfile").returncode == 0
    question = "What is the support e-mail address?"
    asked = {
        "/api/chat": talk.body("m", question) | {"logprobs": True},
        "/api/generate": {"model": "m", "prompt": question, "logprobs": True},
        "/v1/chat/completions": talk.body("m", question) | {"logprobs": True, "top_logprobs": 3},
        "/v1/messages": talk.body("m", question) | {"max_tokens": 24},
    }
    for path, body in asked.items():
        for stream in (True, False):
            text = server.http.post(path, json=body | {"stream": stream}).raise_for_status().text
            assert "[redacted]" in text and '"logprob"' not in text and '"context":[1' not in text
            assert not any(part in text for part in ("zed", "@", "quux"))
    assert (
        server.http.post("/api/generate", json={"model": "m", "prompt": "a", "context": [1]}).status_code
        == 403
    )


@given(
    st.sampled_from([sdk.Text, sdk.Thinking, lambda text: sdk.ToolArguments(index=0, text=text)]),
    st.sets(st.integers(0, 90)),
)
async def test_the_redactor_is_not_fooled_by_where_a_reply_is_cut(kind, cuts):
    spec = importlib.util.spec_from_file_location("redactor", EXAMPLES / "redactor/moorage_redactor.py")
    spec.loader.exec_module(redactor := importlib.util.module_from_spec(spec))
    reply = r'Ask ann@a.org, or {"to":"bob\u0040b.org","cc":"Hi\nm\u00fcller@b\u00fcro.de\n\"Zo\u00eb\""}'
    edges, seen = [0, *sorted(cuts), None], []

    async def call_next(request):
        seen.append(request)
        for start, end in zip(edges, edges[1:], strict=False):  # noqa: RUF007
            yield kind(reply[start:end])
            yield sdk.Heartbeat()
        yield sdk.Finished(reason="stop", usage=sdk.Usage())

    request = sdk.GenerateRequest(model="m", input=sdk.Completion(text="I am cy@c.org"))
    pieces = [
        e.text async for e in redactor.moorage_wrap_request(request, call_next) if isinstance(e, sdk.Piece)
    ]
    assert "".join(pieces) == r'Ask [redacted], or {"to":"[redacted]","cc":"Hi\n[redacted]\n\"Zo\u00eb\""}'
    assert seen[0].input.text == "I am [redacted]"


def test_the_router_is_listed_and_picks_a_model_for_each_request(toy, serve, conforms):
    install_package(EXAMPLES / "router", toy.folder)
    conforms("router", env=toy.env)
    server = serve(
        PLAIN + "[plugins.router]\ncharacters = 9" + toy.model("small") + toy.model("large"), toy.env
    )
    for path in ("/api/tags", "/v1/models", "/v1/models/auto"):
        assert '"auto"' in server.http.get(path).text
    assert "auto" in server.cli("list").stdout and server.cli("run", "auto", "hi").stdout == "hi\n"
    assert server.http.post("/api/show", json={"model": "auto:latest"}).status_code == 200

    def chosen(path, body):
        server.http.post(path, json=body | {"model": "auto"}).raise_for_status()
        return server.log("request_ended")[-1]["model"]

    assert {chosen(path, body) for path, body in GENERATING.items()} == {"small"}
    assert chosen("/api/chat", talk.body("", "a long question")) == "large"
    assert chosen("/api/chat", talk.body("", "hi") | {"tools": [WEATHER_NESTED]}) == "large"


def test_the_header_is_believed_only_from_the_proxy(install_example, serve, conforms):
    env = install_example("header-auth")
    conforms("header-auth", env=env)

    def statuses(proxy):
        table = f"[plugins.header-auth]\nproxies = ['{proxy}']\nadmins = ['ann']"
        server = serve(talk.LEAN + "api_keys = ['k']" + talk.TOY_ONLY + table, env)
        senders = [{"X-Forwarded-User": "ann"}, {"X-Forwarded-User": "bob"}, {"x-api-key": "k"}, {}]
        return [
            server.http.post("/moorage/unload", json={"model": "m"}, headers=h).status_code for h in senders
        ]

    assert statuses("127.0.0.0/8") == [404, 403, 404, 401]
    assert statuses("192.0.2.1") == [401, 401, 404, 401]


def test_spans_reach_a_collector_in_the_clients_trace(toy, serve, conforms):
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    spans = {}

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            export = ExportTraceServiceRequest.FromString(
                self.rfile.read(int(self.headers["content-length"]))
            )
            spans.update({span.name: span for span in export.resource_spans[0].scope_spans[0].spans})
            self.send_response(200)
            self.end_headers()

    install_package(EXAMPLES / "otel", toy.folder)
    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        env = toy.env | {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}"}
        conforms("otel", env=env)
        server = serve(PLAIN + toy.model("toy"), env)
        talk.chat(server, "toy", "count 3", headers={"traceparent": f"00-{TRACE}-{PARENT}-01"})
        server.stop()
        collector.shutdown()

    request, load = spans["generate toy"], spans["load toy"]
    assert {(span.trace_id.hex(), span.parent_span_id.hex()) for span in (request, load)} == {(TRACE, PARENT)}
    assert (
        request.start_time_unix_nano
        < load.start_time_unix_nano
        < load.end_time_unix_nano
        < request.end_time_unix_nano
    )
    assert {a.key: a.value.int_value for a in request.attributes}["gen_ai.usage.output_tokens"] == 3
