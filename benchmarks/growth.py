"""How costs grow with the queue, the store and a request's images: `python -m benchmarks.growth`.

Each is measured at a usual size and at ten times that, on loopback, and held under a cap. Time is CPU time,
so other work on the machine matters little. It needs Linux.
"""

import asyncio
import base64
import json
import resource
import socket
import sys
import tempfile
import time
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import httpx
import psutil

from benchmarks.store import MODELS, Figure, fill_store
from moorage.sdk import KIB, MIB
from moorage.sdk.terminal import print_table
from moorage.sdk.testing import LiveServer, wait_until
from tests.core import talk
from tests.engine import tiny
from tests.engine.test_vision import picture
from tests.toy import Toy

_LINEAR = 2
"""How much more each item may cost at ten times the size."""
_IMAGES_MIB = 100
_QUEUED_KIB = 150


def cpu_seconds(pid: int) -> float:
    return sum(psutil.Process(pid).cpu_times()[:2])


def resident(pid: int) -> int:
    return psutil.Process(pid).memory_info().rss


def has_queued(server: LiveServer, size: int) -> bool:
    time.sleep(size / 1000)  # a status costs in proportion to the queue, and is not what is measured
    return len(talk.status(server)["requests"]) > size


def queue(home: Path) -> Iterator[Figure]:
    """Requests wait behind a runner that hangs. It is killed, and the next serves them all."""
    toy, costs = Toy(home), {}
    patience = "max_queue = 9999\nqueue_timeout = 3600\nstall_timeout = 3600"
    config = talk.LEAN + patience + talk.TOY_ONLY + toy.model("m", "parallel = 1")
    body = json.dumps(talk.body("m", "hi") | {"stream": False})
    message = (
        f"POST /api/chat HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    with LiveServer(config, home, toy.env) as server:
        pid, address = server.process.pid, ("127.0.0.1", server.http.base_url.port)
        for size in (64, 512, 5120):
            with ExitStack() as sockets:
                with talk.streaming(server, "m", "hang") as events:
                    talk.until(events, "started")
                    spent, held, clients = cpu_seconds(pid), resident(pid), []
                    for _ in range(size):
                        clients.append(sockets.enter_context(socket.create_connection(address)))
                        clients[-1].sendall(message)
                    wait_until(partial(has_queued, server, size), 600)
                    each = (resident(pid) - held) / size / KIB
                    psutil.Process(talk.loaded(server)["m"]["pid"]).kill()
                assert all(client.recv(12) == b"HTTP/1.1 200" for client in clients)
                costs[size] = 1000 * (cpu_seconds(pid) - spent) / size
    yield Figure(
        "CPU for each of 5,120 queued", costs[5120], _LINEAR * costs[512], "ms", f"of 512: {costs[512]:.2f}"
    )
    yield Figure("memory for each of them", each, _QUEUED_KIB, "KiB")


def store(home: Path) -> Iterator[Figure]:
    """Each name has a manifest of its own."""
    asyncio.run(fill_store(home))
    library, costs = next(home.glob("models/manifests/*/library")), {}
    with LiveServer(talk.LEAN + "[plugins.library]\nollama_stores = []", home) as server:
        server.http.get("/health")
        for size in (1000, 10_000):
            for number in range(len(list(library.iterdir())), size):
                (folder := library / f"model-{number}").mkdir()
                (folder / "latest").write_bytes((library / f"model-{number % MODELS}/latest").read_bytes())
            assert len(server.http.get("/api/tags").json()["models"]) == size
            spent = cpu_seconds(server.process.pid)
            for _ in range(3):
                server.http.get("/api/tags")
            costs[size] = 1000 * (cpu_seconds(server.process.pid) - spent) / 3 / size
    note = f"of 1,000: {costs[1000]:.2f}"
    yield Figure("CPU to list each of 10,000 models", costs[10_000], _LINEAR * costs[1000], "ms", note)


def images(home: Path, files: list[Path] | None) -> Iterator[Figure]:
    model, projector = files or (
        tiny.write_model(home / "m.gguf"),
        tiny.write_projector(home / "p.gguf", kind="idefics3"),
    )
    table = f'source = "{model.resolve()}"\nprojector = "{projector.resolve()}"\ncontext = 2048\nthreads = 1'
    with LiveServer(f"{talk.LEAN}[limits]\nimages = 320\n[models.m]\n{table}", home) as server:

        def ask(count: int, seconds: float = 600) -> int:
            files = (picture((n % 256, n // 256, 0), (64, 64), "JPEG").data for n in range(count))
            message = {
                "role": "user",
                "content": "Hi",
                "images": [base64.b64encode(f).decode() for f in files],
            }
            body = {"model": "m", "messages": [message], "stream": False, "options": {"num_predict": 1}}
            return server.http.post("/api/chat", json=body, timeout=seconds).status_code

        assert ask(0) == 200
        runner = talk.loaded(server)["m"]["pid"]
        for count in (32, 320):
            spent, held = cpu_seconds(runner), resident(runner)
            assert ask(count) == 400
            yield Figure(f"CPU to refuse {count} images", cpu_seconds(runner) - spent, 1, "s")
            yield Figure("what the runner then keeps", (resident(runner) - held) / MIB, _IMAGES_MIB, "MiB")
        if files:  # a generated projector is through with an image before a client could leave
            with suppress(httpx.ReadTimeout):
                ask(1, seconds=3)
            spent = cpu_seconds(runner)
            wait_until(lambda: not talk.status(server)["requests"])
            assert ask(0) == 200
            yield Figure(
                "CPU from a client's leaving an image to the next reply", cpu_seconds(runner) - spent, 10, "s"
            )


def main() -> int:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument(
        "--vision", nargs=2, type=Path, metavar=("MODEL", "PROJECTOR"), help="else a generated one"
    )
    vision = parser.parse_args().vision
    resource.setrlimit(resource.RLIMIT_NOFILE, (8192, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    figures: list[Figure] = []
    for measure in (queue, store, lambda home: images(home, vision)):
        with tempfile.TemporaryDirectory() as home:
            figures += measure(Path(home))
    rows = [(f.what, f"{f.value:.2f} {f.unit}", f"{f.limit:.2f} {f.unit}", f.note) for f in figures]
    print_table(("", "MEASURED", "CAP", ""), rows)
    return int(any(figure.value >= figure.limit for figure in figures))


if __name__ == "__main__":
    sys.exit(main())
