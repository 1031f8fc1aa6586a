"""Compares a real server's memory figures with the driver's, and tests eviction from a full card."""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moorage.plugins.llama.selftest.results import Result, result_of
from moorage.sdk import GIB, KIB, MIB, Config, Device, MoorageError, format_bytes
from moorage.sdk.testing import LiveServer
from moorage.sdk.testing.hollow import Blueprint, write_hollow

CHECKS = ("memory", "unload", "eviction")

_FILLER = Blueprint(
    architecture="llama",
    blocks=16,
    width=256,
    feed_forward=256,
    heads=32,
    kv_heads=32,
    vocabulary=1024,
    context=2**22,
)
"""Nearly all KV cache, so that its context sets its size."""
_BYTES_PER_TOKEN = 256 * KIB
_FILLER_BYTES = 128 * MIB
"""More than its weights and compute buffers take."""
_LEFT_FREE = (192 * MIB, 640 * MIB)
"""The memory left free on a full card. The second value is for a driver that cannot allocate so much."""
_NOISE = 64 * MIB
_RETURN_SECONDS = 5


def check_memory(
    config: Config, subject: str, device: Device, backend: str, small: Path, folder: Path
) -> Iterator[Result]:
    """Run the checks, blocking the thread. A failure skips the checks after it."""
    pending = list(CHECKS)
    filler = write_hollow(folder / "filler.gguf", _FILLER)
    try:
        with LiveServer(_config(config, device, backend, small, filler), folder / "home") as server:
            for passed, detail in _checks(_Card(server, device)):
                yield result_of(subject, pending.pop(0), passed, detail)
    except (MoorageError, RuntimeError, TimeoutError) as error:
        yield Result(subject, pending[0], "FAULT", str(error))


class _Card:
    def __init__(self, server: LiveServer, device: Device) -> None:
        self._server, self.device = server, device

    def free_bytes(self) -> int:
        devices = self._call("GET", "/moorage/devices")["devices"]
        return next((each["free_bytes"] for each in devices if each["id"] == self.device.id), 0)

    def loaded(self) -> dict[str, int]:
        """The GPU memory that is reported for each model."""
        return {
            each["name"].partition(":")[0]: each["size_vram"]
            for each in self._call("GET", "/api/ps")["models"]
        }

    def ask(self, model: str, **fields: object) -> None:
        self._call("POST", "/api/generate", json={"model": model, "stream": False, **fields})

    def _call(self, method: str, path: str, **options: Any) -> Any:
        import httpx

        try:
            reply = self._server.http.request(method, path, **options)
        except httpx.HTTPError as error:
            raise MoorageError(f"The server gave no answer to {path}: {error}.") from error
        if reply.is_error:
            raise MoorageError(reply.json().get("error", reply.text))
        return reply.json()


def _checks(card: _Card) -> Iterator[tuple[bool, str]]:
    before = card.free_bytes()
    card.ask("measured")
    taken, reported = before - card.free_bytes(), card.loaded()["measured"]
    uncounted = taken - reported - card.device.context_bytes
    yield (
        taken >= reported - _NOISE and uncounted <= GIB,  # the default reserve
        f"reported {format_bytes(reported)}; the driver counts {format_bytes(max(taken, 0))}, of which "
        f"{format_bytes(card.device.context_bytes)} was expected for its context",
    )

    card.ask("measured", keep_alive=0)
    deadline = time.monotonic() + _RETURN_SECONDS
    while (kept := before - card.free_bytes()) > _NOISE and time.monotonic() < deadline:
        time.sleep(0.5)
    yield kept <= _NOISE, f"{format_bytes(max(kept, 0))} did not come back"

    try:
        card.ask("filler0")
    except MoorageError:
        card.ask("filler1")
    left = card.free_bytes()
    card.ask("small", prompt="a b c", raw=True, options={"num_predict": 2})
    loaded = list(card.loaded())
    yield (
        loaded == ["small"],
        f"with {format_bytes(left)} free, a load left {' and '.join(loaded)} on the card",
    )


def _config(config: Config, device: Device, backend: str, small: Path, filler: Path) -> str:
    """Of the user's settings, only those that say where the devices and the backends are."""
    room = device.free_bytes - device.context_bytes - _FILLER_BYTES
    models: dict[str, dict[str, object]] = {
        "small": {"source": str(small), "context": 256},
        "measured": {"source": str(filler), "context": 1024, "reserve": 0},
    }
    for number, left in enumerate(_LEFT_FREE):
        tokens = (room - left) // _BYTES_PER_TOKEN // 256 * 256
        models[f"filler{number}"] = {"source": str(filler), "context": max(tokens, 256), "reserve": 0}
    paths = [str(Path(config.home, "backends")), *config.backends.paths]
    pin = device.uuid or device.pci or device.id
    tables: dict[str, dict[str, Any]] = {
        "server": {"spare_child": False},
        "backends": {"paths": paths, "probe_timeout": min(config.backends.probe_timeout, 86400)},
        "defaults": {"placement": "gpu", "devices": [pin], "backend": backend, "threads": 1, "batch": 32},
        **{f"plugins.{name}": table for name, table in config.plugins.items() if name == device.provider},
        **{f"models.{name}": table for name, table in models.items()},
    }
    return "".join(
        f"[{name}]\n"
        + "".join(f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in table.items())
        for name, table in tables.items()
    )
