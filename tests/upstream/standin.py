"""A stand-in for a program that speaks OpenAI's API. It says what it was sent, or what a message scripts.

`standin.py PORT [WORD ...]`: `loading` is never ready; `take=BYTES` holds that much of the first simulated
card; `brood` starts a detached process, and `brood-stubborn` one that ignores SIGTERM; `strict` refuses
fields that OpenAI lacks; `say=LINE` prints a line; `weights=BYTES` is the size that it lists for its model.
`single` serves one connection at a time, and takes 9 s over audio; `owner=NAME` is its model's `owned_by`.
`picky` refuses what vLLM would, with a context of 32,768 tokens and a template that wants strict turns.
A message `hostile KIND` gets one of the streams in `HOSTILE`.
"""

import fcntl
import itertools
import json
import os
import re
import struct
import subprocess
import sys
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer, ThreadingHTTPServer
from pathlib import Path

PORT, *WORDS = sys.argv[1:]
STUBBORN = """
import os, signal, time
os.fork() and os._exit(0)
os.setsid()
signal.signal(signal.SIGTERM, signal.SIG_IGN if {ignores} else signal.SIG_DFL)
print(os.getpid(), flush=True)
time.sleep(600)
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/health":
            self.answer(503 if "loading" in WORDS else 200, b"{}")
        elif self.path == "/v1/models" and "weights" in VALUES:
            self.answer(200, json.dumps({"data": [{"meta": {"size": int(VALUES["weights"])}}]}).encode())
        elif self.path == "/v1/models" and "owner" in VALUES:
            self.answer(200, json.dumps({"data": [{"owned_by": VALUES["owner"]}]}).encode())
        else:
            self.do_POST()

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        sent = {"path": self.path, "headers": dict(self.headers), "body": body.decode("latin-1")}
        sent |= {"environment": dict(os.environ), "brood": brood}
        if kind := next((kind for kind in HOSTILE if f'"hostile {kind}"' in sent["body"]), None):
            return self.stream(500 if kind == "verbose" else 200, HOSTILE[kind]())
        for field in ("cache_salt", "cache_prompt") if "strict" in WORDS else ():
            if field in sent["body"]:
                return self.answer(400, json.dumps({"error": f"Unrecognized argument: {field}"}).encode())
        if "single" in WORDS and self.path.startswith("/v1/audio"):
            time.sleep(9)
        if self.path == "/v1/score":
            return self.answer(200, b'{"data": [], "usage": {"prompt_tokens": 70, "completion_tokens": 7}}')
        if self.path == "/v1/embeddings":
            return self.answer(200, b'{"data": [{"index": 0, "embedding": [1.0]}]}')
        if self.path != "/v1/chat/completions":
            return self.answer(201, json.dumps(sent).encode())
        if "picky" in WORDS and (complaint := refusal(json.loads(body))):
            return self.answer(400, json.dumps({"error": {"message": complaint}}).encode())
        said = json.loads(body)["messages"][-1]["content"]
        if str(said).startswith("ponder"):
            return self.rfile.read()
        if said == "crash":
            self.answer(200, event({"choices": [{"delta": {"content": "one"}}]}))
            print("the last words", flush=True)
            os._exit(3)
        if str(said).startswith("{"):
            script = json.loads(said)
            chunks = b"".join(map(event, script.get("chunks", ())))
            return self.answer(script.get("status", 200), chunks or json.dumps(script["body"]).encode())
        choice = {"delta": {"content": json.dumps(sent)}, "finish_reason": "stop"}
        return self.answer(200, event({"choices": [choice]}) + b"data: [DONE]\n\n")

    def stream(self, status, chunks):
        self.answer(status, b"")
        with suppress(OSError):
            for chunk in chunks:
                self.wfile.write(chunk)

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/x-standin")
        self.send_header("Set-Cookie", "private")
        self.end_headers()
        self.wfile.write(body)


def refusal(body):
    roles = "".join(message["role"][0] for message in body["messages"])
    if not re.fullmatch("s?u(at+)*(au(at+)*)*", roles):
        return "Conversation roles must alternate user/assistant/user/assistant/..."
    if body.get("reasoning_effort", "low") not in ("low", "xhigh"):
        return f"Unexpected reasoning effort {body['reasoning_effort']}."
    tokens, limit = len(str(body["messages"])), body.get("max_tokens") or 0
    if tokens + limit > 32768:
        return (
            f"This model's maximum context length is 32768 tokens. However, you requested {limit} output "
            f"tokens and your prompt contains at least {32769 - limit} input tokens."
        )
    return None


def event(value):
    return b"data: %b\r\n\r\n" % json.dumps(value, ensure_ascii=False).encode()


def text(content, reason=None):
    return event({"choices": [{"delta": {"content": content}, "finish_reason": reason}]})


def pings(*first):
    yield from first
    for _ in range(600):
        yield b": ping\n\n" + event({"choices": [{"delta": {}}]})
        time.sleep(0.1)


HOSTILE = {
    "flood": lambda: itertools.repeat(text("x" * 2**16), 4096),
    "endless": lambda: itertools.repeat(text("on "), 10**6),
    "unbroken": lambda: itertools.repeat(b"x" * 2**16, 640),
    "verbose": lambda: itertools.repeat(b"x" * 2**16, 640),
    "pinging": pings,
    "lingering": lambda: pings(text("Whole", "stop"), b"data: [DONE]\n\n"),
    "lingering undone": lambda: pings(text("Whole", "stop")),
}
VALUES = dict(word.split("=") for word in WORDS if "=" in word)

print(VALUES.get("say", ""), flush=True)
brood = None
for word in WORDS:
    if word.startswith("brood"):
        source = STUBBORN.format(ignores=word == "brood-stubborn")
        brood = int(
            subprocess.Popen([sys.executable, "-c", source], stdout=subprocess.PIPE).stdout.readline()
        )
    elif word.startswith("take="):
        page = Path(os.environ["SIMULATED_MACHINE"], "ledger", str(os.getpid())).open("wb", buffering=0)  # noqa: SIM115
        fcntl.flock(page, fcntl.LOCK_EX)
        page.write(struct.pack("4q", int(word[5:]), 0, 0, 0))
(HTTPServer if "single" in WORDS else ThreadingHTTPServer)(("127.0.0.1", int(PORT)), Handler).serve_forever()
