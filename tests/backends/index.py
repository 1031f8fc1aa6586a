"""Wheel indexes on loopback: the engine's own, with a flavour in each folder, and a package index."""

import base64
import hashlib
import io
import re
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def make_wheel(name, version, files, metadata=""):
    """Returns its file name and its bytes."""
    stem = f"{name.replace('-', '_')}-{version}"
    described = {
        f"{stem}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{metadata}",
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{stem}.dist-info/RECORD": "",
    }
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for path, data in (files | described).items():
            archive.writestr(path, data)
    return f"{stem}-py3-none-any.whl", content.getvalue()


class Index(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.ranges = []
        """Where each request for one of the engine's wheels began."""
        self.login = None
        """As `user:password`. Every request must then carry it."""
        self.drop_at = None
        """No byte of such a wheel is sent from here on."""
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def publish(self, page, name, content, sha256=None):
        """As the engine's index does, it links to files that lie elsewhere."""
        path = f"/files/{page}/{name}"
        digest = hashlib.sha256(content).hexdigest() if sha256 is None else sha256
        link = f'<a href="{self.url}{path}{digest and "#sha256=" + digest}">{name}</a><br>'
        self.files |= {path: content, f"/{page}/": f"<html><body>{link}</body></html>".encode()}

    def handle_error(self, request, client_address):
        """A client hangs up as soon as it knows a file's size."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        given = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
        if self.server.login not in (None, given):
            self.send_error(401)
            return
        if (content := self.server.files.get(self.path)) is None:
            self.send_error(404)
            return
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        start, end = (int(asked[1]), int(asked[2]) + 1) if asked else (0, len(content))
        self.send_response(206 if asked else 200)
        self.send_header("Content-Type", "text/html" if self.path.endswith("/") else "application/zip")
        self.send_header("Content-Length", str(end - start))
        self.send_header("Content-Range", f"bytes {start}-{end - 1}/{len(content)}")
        self.end_headers()
        if "llama_cpp_python-" in self.path:
            self.server.ranges.append(start)
            end = min(end, self.server.drop_at or end)
        if self.command == "GET":
            self.wfile.write(content[start:end])

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass
