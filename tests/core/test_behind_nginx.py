"""The example's nginx.conf, in a real nginx."""

import socket
import subprocess
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import httpx

from moorage.sdk.testing import wait_until
from tests.core import talk
from tests.dialects.clients import HELLO, ollama_client

EXAMPLE = Path(__file__).parents[2] / "examples/deployments/nginx.conf"


def test_replies_stream_under_a_path_prefix_and_the_log_has_the_clients_address(serve, toy, tools, tmp_path):
    nginx, settings = tools("nginx"), 'hosts = ["llm.example.org"]\ntrusted_proxies = ["127.0.0.1"]'
    server = serve(talk.LEAN + settings + talk.TOY_ONLY + toy.model("m"), toy.env)
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    location = EXAMPLE.read_text().replace("http://127.0.0.1:11434", server.url)
    folders = "".join(f"{kind}_temp_path .;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (tmp_path / "nginx.conf").write_text(
        "daemon off; master_process off; pid pid; events {}"
        f"http {{ access_log off; {folders} server {{ listen 127.0.0.1:{port};\n{location} }} }}"
    )
    proxy = subprocess.Popen([nginx, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"])
    site, url = f"llm.example.org:{port}", f"http://127.0.0.1:{port}/llm"
    transport = httpx.HTTPTransport(local_address="127.0.0.2")
    headers = {"Host": site, "Origin": f"http://{site}", "X-Forwarded-For": "203.0.113.7"}

    def is_ready():
        with suppress(httpx.ConnectError):
            return http.get("/ready").is_success

    try:
        with httpx.Client(base_url=url, headers=headers, transport=transport, timeout=60) as http:
            wait_until(is_ready)
            with talk.streaming(SimpleNamespace(http=http), "m", "endless") as events:
                talk.until(events, "text")
            ended = server.wait_for("request_ended")
            assert (ended["outcome"], ended["address"]) == ("cancelled", "127.0.0.2")
            assert http.post("/api/embed", json={"model": "m", "input": "x" * 2_000_000}).is_success
            assert "<html" in http.get("/", headers={"Accept": "text/html"}).text
        assert ollama_client(url).chat("m", HELLO).message.content == HELLO[0]["content"]
    finally:
        proxy.terminate()
        proxy.wait()
