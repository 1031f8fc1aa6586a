"""A registry and a hub on loopback. Like the real ones, they redirect large files to another host."""

import contextlib
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from functools import lru_cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

REVISION = "a" * 40
LAYER = "application/vnd.ollama.image."


@lru_cache(maxsize=8)  # the benchmark serves large files, many times each
def sha256(data):
    return hashlib.sha256(data).hexdigest()


@dataclass
class Reply:
    status: int = 200
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    stop_at: int | None = None
    """Hang up after this many bytes of the body."""
    hold: threading.Event | None = None
    """Wait for this before hanging up."""


@dataclass
class Seen:
    method: str
    path: str
    headers: dict
    sent: int = 0


class Server:
    """`fault(seen, reply)` may change any reply before it is sent."""

    def __init__(self):
        self.requests, self.fault = [], lambda seen, reply: reply
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.owner, self._server.handle_error = self, lambda *_: None
        self.host = f"127.0.0.1:{self._server.server_port}"
        self.url = f"http://{self.host}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    @property
    def sent(self):
        return sum(seen.sent for seen in self.requests)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        owner = self.server.owner
        seen = Seen(self.command, self.path, {name.lower(): value for name, value in self.headers.items()})
        owner.requests.append(seen)
        reply = owner.fault(seen, owner.answer(seen))
        self.send_response(reply.status)
        for name, value in ({"Content-Length": len(reply.body)} | reply.headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        body = memoryview(reply.body)[: 0 if self.command == "HEAD" else reply.stop_at]
        with contextlib.suppress(ConnectionError):
            for start in range(0, len(body), 65536):
                seen.sent += len(body[start : start + 65536])
                self.wfile.write(body[start : start + 65536])
        if reply.hold:
            reply.hold.wait(120)
        self.close_connection = reply.stop_at is not None

    do_HEAD = do_GET  # noqa: N815

    def log_message(self, *_):
        pass


def ranged(seen, data):
    if match := re.fullmatch(r"bytes=(\d+)-(\d*)", seen.headers.get("range", "")):
        start, end = int(match[1]), min(int(match[2] or len(data)), len(data) - 1)
        return Reply(206, data[start : end + 1], {"Content-Range": f"bytes {start}-{end}/{len(data)}"})
    return Reply(200, data, {"Accept-Ranges": "bytes"})


def as_json(value, status=200, headers=None):
    return Reply(status, json.dumps(value).encode(), {"Content-Type": "application/json", **(headers or {})})


class Cdn(Server):
    def __init__(self):
        super().__init__()
        self.files, self.honours_ranges = {}, True

    def add(self, data):
        self.files[sha256(data)] = data
        return sha256(data)

    def answer(self, seen):
        data = self.files[urlsplit(seen.path).path[1:]]
        return ranged(seen, data) if self.honours_ranges else Reply(200, data)


class Registry(Server):
    def __init__(self, cdn):
        super().__init__()
        self.cdn, self.manifests, self.token = cdn, {}, None

    def publish(self, name, *layers, config=None):
        """Each layer is a kind and its bytes. Gives the reference to pull."""

        def entry(media_type, data):
            return {"mediaType": media_type, "digest": f"sha256:{self.cdn.add(data)}", "size": len(data)}

        config = json.dumps({"model_format": "gguf", **(config or {})}).encode()
        self.manifests[name] = {
            "schemaVersion": 2,
            "mediaType": "application/vnd.docker.distribution.manifest.v2+json",
            "config": entry("application/vnd.docker.container.image.v1+json", config),
            "layers": [entry(LAYER + kind, data) for kind, data in layers],
        }
        return f"{self.host}/library/{name}"

    def answer(self, seen):
        if seen.path.startswith("/token?"):
            return as_json({"token": self.token})
        if self.token and seen.headers.get("authorization") != f"Bearer {self.token}":
            challenge = (
                f'Bearer realm="{self.url}/token",service="registry",scope="repository:library/m:pull"'
            )
            return as_json({"errors": [{"code": "UNAUTHORIZED"}]}, 401, {"WWW-Authenticate": challenge})
        match urlsplit(seen.path).path.split("/")[1:]:
            case ["v2", "library", model, "manifests", tag] if f"{model}:{tag}" in self.manifests:
                return as_json(self.manifests[f"{model}:{tag}"])
            case ["v2", "library", _, "blobs", digest] if digest[7:] in self.cdn.files:
                return Reply(307, headers={"Location": f"{self.cdn.url}/{digest[7:]}?signature=secret"})
        return as_json({"errors": [{"code": "MANIFEST_UNKNOWN"}]}, 404)


class Hub(Server):
    PAGE = 3

    def __init__(self, cdn):
        super().__init__()
        self.cdn, self.repositories, self.token = cdn, {}, None

    def publish(self, repository, files):
        self.repositories[repository] = files
        return f"hf.co/{repository}"

    def answer(self, seen):
        url = urlsplit(seen.path)
        admitted = self.token is None or seen.headers.get("authorization") == f"Bearer {self.token}"
        parts = unquote(url.path).removeprefix("/api/models").split("/")[1:]
        if (files := self.repositories.get("/".join(parts[:2]))) is None:
            return as_json({"error": "Invalid username or password."}, 401)
        match parts[2:]:
            case [] | ["revision", _]:
                siblings = [{"rfilename": path} for path in files]
                return as_json({"id": "/".join(parts[:2]), "sha": REVISION, "siblings": siblings})
            case ["tree", _]:
                start = int(parse_qs(url.query).get("cursor", [0])[0])
                page = [self._entry(path, data, admitted) for path, data in files.items()][start:]
                link = f'<{self.url}{url.path}?recursive=true&cursor={start + self.PAGE}>; rel="next"'
                return as_json(page[: self.PAGE], headers={"Link": link} if len(page) > self.PAGE else {})
            case ["resolve", _, *path] if "/".join(path) in files:
                return self._file(seen, "/".join(path), files["/".join(path)], admitted)
        return as_json({"error": "Entry not found"}, 404, {"X-Error-Code": "EntryNotFound"})

    def _entry(self, path, data, admitted=True):
        is_large = path.endswith((".gguf", ".safetensors"))
        in_git = f"a pointer to {sha256(data)}".encode() if is_large else data
        git_id = hashlib.sha1(b"blob %d\0%b" % (len(in_git), in_git)).hexdigest()
        entry = {"type": "file", "path": path, "size": len(data), "oid": git_id}
        if is_large:
            entry["lfs"] = {
                "oid": sha256(data) if admitted else "*" * 64,
                "size": len(data),
                "pointerSize": 134,
            }
        return entry

    def _file(self, seen, path, data, admitted):
        if not admitted:
            return as_json({"error": "restricted"}, 401, {"X-Error-Code": "GatedRepo"})
        entry = self._entry(path, data)
        if "lfs" not in entry:
            reply = ranged(seen, data)
            reply.headers |= {"X-Repo-Commit": REVISION, "ETag": f'"{entry["oid"]}"'}
            return reply
        linked = {"X-Repo-Commit": REVISION, "X-Linked-ETag": f'"{sha256(data)}"', "X-Linked-Size": len(data)}
        return Reply(302, headers={"Location": f"{self.cdn.url}/{self.cdn.add(data)}", **linked})
