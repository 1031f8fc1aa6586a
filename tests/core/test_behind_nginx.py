"""The example's nginx.conf, in a real nginx."""

from pathlib import Path
from types import SimpleNamespace

import httpx

from moorage.sdk.testing import wait_until
from tests.core import talk
from tests.dialects.clients import HELLO, ollama_client
from tests.proxy import nginx

EXAMPLE = Path(__file__).parents[2] / "examples/deployments/nginx.conf"


def test_replies_stream_under_a_path_prefix_and_the_log_has_the_clients_address(serve, toy, tools, tmp_path):
    settings = 'hosts = ["llm.example.org"]\ntrusted_proxies = ["127.0.0.1"]'
    server = serve(talk.LEAN + settings + talk.TOY_ONLY + toy.model("m"), toy.env)
    location = EXAMPLE.read_text().replace("http://127.0.0.1:11434", server.url)
    with nginx(tools("nginx"), location, tmp_path) as port:
        site, url = f"llm.example.org:{port}", f"http://127.0.0.1:{port}/llm"
        transport = httpx.HTTPTransport(local_address="127.0.0.2")
        headers = {"Host": site, "Origin": f"http://{site}", "X-Forwarded-For": "203.0.113.7"}
        with httpx.Client(base_url=url, headers=headers, transport=transport, timeout=60) as http:
            wait_until(lambda: http.get("/ready").is_success)
            with talk.streaming(SimpleNamespace(http=http), "m", "endless") as events:
                talk.until(events, "text")
            ended = server.wait_for("request_ended")
            assert (ended["outcome"], ended["address"]) == ("cancelled", "127.0.0.2")
            assert http.post("/api/embed", json={"model": "m", "input": "x" * 2_000_000}).is_success
            assert "<html" in http.get("/", headers={"Accept": "text/html"}).text
        assert ollama_client(url).chat("m", HELLO).message.content == HELLO[0]["content"]
