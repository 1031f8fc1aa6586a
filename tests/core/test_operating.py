"""Certificates, the check before a start, the log of refusals, and the description of the routes."""

import signal
import ssl
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import jsonschema
import psutil
import pytest
import trustme

from moorage.core.config.loading import start
from moorage.sdk.config import StoreSettings
from moorage.sdk.testing import LiveServer, run_cli, wait_until
from tests.core import talk
from tests.dialects.clients import GENERATING

TLS = 'tls_certificate = "server.crt"\ntls_key = "server.key"\n'


def issue(folder, *, matching=True):
    first, second = (trustme.CA().issue_cert("127.0.0.1") for _ in range(2))
    first.cert_chain_pems[0].write_to_path(folder / "server.crt")
    (first if matching else second).private_key_pem.write_to_path(folder / "server.key")
    return first.cert_chain_pems[0].bytes().decode()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    issue(home := tmp_path_factory.mktemp("home"))
    keys = 'api_keys = [{ key = "secret", name = "ann" }]\ntrusted_proxies = ["127.0.0.1", "10.0.0.0/8"]\n'
    with LiveServer(talk.LEAN + TLS + keys + talk.TOY_ONLY, home) as live:
        yield live


def test_a_renewed_certificate_is_served_and_a_bad_pair_is_not(server):
    def served():
        return ssl.get_server_certificate(("127.0.0.1", server.http.base_url.port))

    renewed = issue(server.home)
    assert served() != renewed
    server.process.send_signal(signal.SIGHUP)
    server.wait_for("config_reloaded")
    assert served() == renewed
    issue(server.home, matching=False)
    server.process.send_signal(signal.SIGHUP)
    assert "TLS cannot be set up" in server.wait_for("reload_failed")["error"]
    assert served() == renewed


def test_a_tls_client_that_keeps_an_idle_connection_is_let_go_without_a_traceback(serve, tmp_path):
    issue(tmp_path)
    tls = TLS.replace('"server', f'"{tmp_path}/server')
    server = serve(f"{talk.LEAN}{tls}{talk.TOY_ONLY}[limits]\nslow_client = 1")
    server.http.get("/live")
    process = psutil.Process(server.process.pid)
    wait_until(lambda: [each.status for each in process.net_connections()] == [psutil.CONN_LISTEN], 20)
    assert server.http.get("/live").is_success and not server.log("http_trouble")


@pytest.mark.parametrize(
    ("forwarded", "address"),
    [
        ("198.51.100.1, 203.0.113.7, 10.1.2.3", "203.0.113.7"),
        ("2001:db8::1", "2001:db8::1"),
        ("x", "127.0.0.1"),
    ],
)
def test_each_line_of_a_request_has_the_address_that_a_trusted_proxy_gives(server, forwarded, address):
    headers = {"X-Forwarded-For": forwarded}
    server.http.get("/api/tags?key=wrong", headers=headers | {"x-api-key": "wrong"})
    server.http.post("/api/pull", headers=headers | {"x-api-key": "secret"})
    lines = [
        (each["status"], each["route"], each["key"], each["address"])
        for each in server.log("request_refused")
    ]
    assert lines[-2:] == [(401, "GET /api/tags", "", address), (403, "POST /api/pull", "ann", address)]
    talk.chat(server, "absent", "hi", headers=headers | {"x-api-key": "secret"})
    assert server.log("request_ended")[-1]["address"] == address
    assert not any(secret in str(server.log()) for secret in ("wrong", "secret"))


def test_no_other_peer_is_believed(serve):
    server = serve(talk.LEAN + 'trusted_proxies = ["10.0.0.0/8"]' + talk.TOY_ONLY)
    server.http.get("/absent", headers={"X-Forwarded-For": "203.0.113.7"})
    assert server.log("request_refused")[-1]["address"] == "127.0.0.1"


@pytest.mark.parametrize("path", GENERATING)
def test_openapi_describes_the_body_that_each_dialect_reads(server, path):
    document = server.http.get("/openapi.json", headers={"x-api-key": "secret"}).json()
    schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    validator = jsonschema.Draft202012Validator(schema | {"components": document["components"]})
    validator.validate(GENERATING[path])
    assert not validator.is_valid(GENERATING[path] | {"model": 1})
    assert document["paths"]["/ready"]["get"]["security"] == []


def test_the_check_finds_all_that_would_stop_a_start(tmp_path):
    def check(keys):
        result = run_cli("config", "check", home=tmp_path, config=f"[server]\n{keys}{talk.TOY_ONLY}")
        assert result.returncode == 1
        return result.stdout

    absent = check(TLS + 'api_keys_file = "keys"')
    assert absent.count("fault start_refused") == 2 and "No such file" in absent
    issue(tmp_path, matching=False)
    (tmp_path / "keys").write_text("# none yet")
    unfit = check(TLS + 'api_keys_file = "keys"')
    assert "MISMATCH" in unfit and "holds no key" in unfit


def test_the_check_minds_an_address_that_another_program_holds_but_not_the_servers_own(server, tmp_path):
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        env = {"MOORAGE_HOST": f"127.0.0.1:{other.server_port}"}
        taken = run_cli("config", "check", home=tmp_path, config=talk.TOY_ONLY, env=env)
        other.shutdown()
    assert taken.returncode == 1 and "is already in use" in taken.stdout
    issue(server.home)
    assert server.cli("config", "check").returncode == 0


def test_download_limits_hold_with_the_library_disabled(tmp_path):
    (tmp_path / "c.toml").write_text('[plugins]\ndisable = ["library"]\nlibrary.rate_limit = "2MB"')
    assert StoreSettings.of(start(str(tmp_path / "c.toml")).config).rate_limit == 2_000_000
