"""Proxies on loopback: a real nginx, and one that does what its plain `proxy_pass` does."""

import socket
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from moorage.sdk.testing import wait_until


@contextmanager
def nginx(program, location, folder):
    """Gives its port, once it listens."""
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    folders = "".join(f"{kind}_temp_path .;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (folder / "nginx.conf").write_text(
        "daemon off; master_process off; pid pid; events {}"
        f"http {{ access_log off; {folders} server {{ listen 127.0.0.1:{port};\n{location} }} }}"
    )

    def listens():
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            return True

    with subprocess.Popen([program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            wait_until(listens)
            yield port
        finally:
            process.terminate()


@contextmanager
def proxy(target, path):
    """Gives its port. It drops `path`, sends the target's name as `Host`, and puts its own in `Server`."""

    class Forward(BaseHTTPRequestHandler):
        def forward(self):
            if not self.path.startswith(f"{path}/"):
                return self.send_error(404)
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            headers = {name: value for name, value in self.headers.items() if name.lower() != "host"}
            url = target + self.path.removeprefix(path)
            reply = httpx.request(
                self.command, url, headers=headers, content=body, timeout=60, trust_env=False
            )
            self.send_response(reply.status_code)
            for name, value in reply.headers.items():
                if name not in ("server", "date", "transfer-encoding"):
                    self.send_header(name, value)
            self.end_headers()
            return self.wfile.write(reply.content)

        do_GET = do_HEAD = do_POST = forward  # noqa: N815

    with ThreadingHTTPServer(("127.0.0.1", 0), Forward) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server.server_port
        server.shutdown()
