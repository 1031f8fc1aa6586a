"""Remembers, across restarts, when each device last passed. It explains a failure; it never vouches."""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path

import msgspec
from msgspec import Struct

from moorage.core.devices.matching import identity
from moorage.core.files import write_atomically
from moorage.core.logs import log
from moorage.core.types.hardware import Device

_VERSION = 1
_PRECISION = timedelta(hours=1)  # a device that goes on working is not written down at every load


class _Pass(Struct, frozen=True, kw_only=True):
    backends: tuple[str, ...]
    at: datetime


class _File(Struct, frozen=True, kw_only=True):
    version: int
    devices: dict[str, _Pass]


class History:
    def __init__(self, home: str) -> None:
        self._path = Path(home, "verdicts.json")
        self._passes = self._read()

    def last_pass(self, device: Device) -> str:
        """A sentence on when the device last worked, or nothing."""
        last = self._passes.get(identity(device))
        if last is None:
            return ""
        backends = " and ".join(f'"{name}"' for name in last.backends)
        return f"It validated before, on {last.at:%Y-%m-%d at %H:%M} UTC, with backend {backends}."

    def record(self, devices: Iterable[Device]) -> None:
        now = datetime.now(UTC)
        news = {
            identity(device): _Pass(backends=device.backends, at=now)
            for device in devices
            if device.usable and device.kind != "cpu" and not self._knows(device, now)
        }
        if news:
            self._passes = self._passes | self._read() | news  # a command may have written meanwhile
            self._write()

    def _knows(self, device: Device, now: datetime) -> bool:
        last = self._passes.get(identity(device))
        return last is not None and last.backends == device.backends and now - last.at < _PRECISION

    def _read(self) -> dict[str, _Pass]:
        try:
            saved = msgspec.json.decode(self._path.read_bytes(), type=_File)
        except FileNotFoundError:
            return {}
        except (OSError, msgspec.DecodeError, UnicodeDecodeError) as error:
            log.warning("verdicts_unreadable", path=str(self._path), error=str(error))
            return {}
        if saved.version != _VERSION:
            log.warning("verdicts_unreadable", path=str(self._path), error=f"it has version {saved.version}")
            return {}
        return {key: last for key, last in saved.devices.items() if last.at.tzinfo}

    def _write(self) -> None:
        try:
            content = msgspec.json.encode(_File(version=_VERSION, devices=self._passes))
            write_atomically(self._path, content, durable=False)
        except OSError as error:
            log.warning("verdicts_not_saved", path=str(self._path), error=str(error))
