"""Resident memory at rest and with a model loaded, and the cost of refusing a huge prompt."""

import argparse
import json
import tempfile
import time
from pathlib import Path

import psutil

from moorage.sdk import MIB
from moorage.sdk.testing import LiveServer

_SETTLE_SECONDS = 6  # until the spare child is back


def report(label: str, server: LiveServer) -> None:
    time.sleep(_SETTLE_SECONDS)
    process = psutil.Process(server.process.pid)
    own, *children = (each.memory_full_info() for each in (process, *process.children()))
    sizes = " + ".join(f"{each.rss / MIB:.0f}" for each in (own, *children))
    shared_once = sum(each.pss for each in (own, *children)) / MIB
    print(f"{label}: {sizes} MiB resident (server + children); {shared_once:.0f} MiB proportional")


def peak_mib(server: LiveServer) -> int:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) // 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    config = f"[models.m]\nsource = {json.dumps(str(parser.parse_args().model.resolve()))}\ncontext = 2048\n"
    with tempfile.TemporaryDirectory() as home, LiveServer(config, Path(home)) as server:
        server.http.get("/health")
        report("idle", server)
        asked = {
            "model": "m",
            "prompt": "Why is the sky blue?",
            "stream": False,
            "options": {"num_predict": 64},
        }
        server.http.post("/api/generate", json=asked).raise_for_status()
        report("loaded", server)
        for megabytes in (50, 30):
            body = json.dumps(asked | {"prompt": "word " * (megabytes * 200_000)}).encode()
            began, before = time.perf_counter(), peak_mib(server)
            status = server.http.post("/api/generate", content=body).status_code
            seconds = time.perf_counter() - began
            print(
                f"{megabytes} MB prompt: {status} in {seconds:.2f} s; peak up {peak_mib(server) - before} MiB"
            )


if __name__ == "__main__":
    main()
