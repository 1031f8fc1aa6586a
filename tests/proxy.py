"""A proxy on loopback that does what a plain `proxy_pass` does in nginx."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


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
