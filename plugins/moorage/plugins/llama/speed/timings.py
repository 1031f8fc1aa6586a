"""What has been timed on this machine, remembered in `cache/timings` so that it is timed once."""

import hashlib
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from moorage.plugins.llama.backends.combining import modules_of
from moorage.sdk import Backend, log
from moorage.sdk.backends import engine_version
from moorage.sdk.files import write_atomically

_T = TypeVar("_T")

_VERSION = 3
_LASTS = 90 * 86400
_LASTS_IF_DISTURBED = 600
_UNDISTURBED = 0.7
"""The least share of its threads' time that a timing must have had. They spin while they wait."""


class _Record(msgspec.Struct):
    version: int
    expires: float
    value: msgspec.Raw


class Timings:
    """With no `home`, they last as long as the process."""

    def __init__(self, backend: Backend, home: str | None) -> None:
        # A module's fingerprint also changes when it is merely copied, which leaves its speed as it was.
        sizes = [module.stat().st_size for module in modules_of(backend)]
        self._build = (
            engine_version(),
            backend.name,
            backend.details.get("built"),
            sizes or backend.fingerprint,
        )
        self._home = home
        self._known: dict[str, Any] = {}

    def recall(self, key: object, kind: type[_T]) -> _T | None:
        """Return a remembered result, or None. `key` is all that it depends on, beside the engine's build."""
        name = self._name(key)
        if name not in self._known and self._home:
            with suppress(OSError, msgspec.DecodeError):
                record = msgspec.json.decode(self._path(name).read_bytes(), type=_Record)
                if record.version == _VERSION and record.expires > time.time():
                    self._known[name] = msgspec.json.decode(record.value, type=kind)
        return self._known.get(name)

    def get(self, key: object, kind: type[_T], measure: Callable[[], _T], threads: int) -> _T:
        """Recall it, or else measure it. `threads` is how many that keeps busy; 0 for a GPU."""
        if (known := self.recall(key, kind)) is not None:
            return known
        name, started, used = self._name(key), time.perf_counter(), time.process_time()
        self._known[name] = value = measure()
        seconds = time.perf_counter() - started
        disturbed = time.process_time() - used < _UNDISTURBED * threads * seconds
        log.info("timed", what=kind.__name__, seconds=round(seconds, 2), disturbed=disturbed)
        if self._home:
            expires = time.time() + (_LASTS_IF_DISTURBED if disturbed else _LASTS)
            record = _Record(_VERSION, expires, msgspec.Raw(msgspec.json.encode(value)))
            with suppress(OSError):  # It is then timed again at the next load.
                write_atomically(self._path(name), msgspec.json.encode(record), durable=False)
        return value

    def _name(self, key: object) -> str:
        return hashlib.sha256(msgspec.json.encode([self._build, key])).hexdigest()[:32]

    def _path(self, name: str) -> Path:
        return Path(self._home or "", "cache", "timings", name)
