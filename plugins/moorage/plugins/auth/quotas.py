"""Counts what each key uses, by the key's name. The day's tokens are kept on disk, across restarts."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import msgspec

from moorage.sdk import ApiKey, RateLimitError, log
from moorage.sdk.files import write_atomically

_MINUTE, _DAY = 60, 86400
_SAVE_SECONDS = 1


class _Usage(msgspec.Struct, kw_only=True):
    version: Literal[1] = 1
    day: int
    """Since 1970, in UTC."""
    tokens: dict[str, int] = {}


class Quotas:
    def __init__(self, path: Path, clock: Callable[[], float] = time.time) -> None:
        self._path, self._clock = path, clock
        self._usage = self._read()
        self._unsaved = False
        self._requests: defaultdict[str, dict[str, float]] = defaultdict(dict)
        """When each request of the last minute was admitted, by its id, the oldest first."""

    def admit(self, key: ApiKey, request_id: str) -> None:
        """Raise `RateLimitError` if the key is over a quota. A request for several replies counts once."""
        now = self._clock()
        if key.tokens_per_day and (used := self._today().get(key.name, 0)) >= key.tokens_per_day:
            raise RateLimitError(
                f'The key "{key.name}" has used {used:,} of its {key.tokens_per_day:,} tokens for today.',
                "Try again after midnight UTC, or have its `tokens_per_day` raised.",
                retry_after=math.ceil(_DAY - now % _DAY),
            )
        if not key.requests_per_minute:
            return
        recent = self._requests[key.name]
        while recent and recent[oldest := next(iter(recent))] <= now - _MINUTE:
            del recent[oldest]
        if request_id not in recent and len(recent) >= key.requests_per_minute:
            wait = math.ceil([*recent.values()][-key.requests_per_minute] + _MINUTE - now)
            raise RateLimitError(
                f'The key "{key.name}" has made its {key.requests_per_minute:,} requests for this minute.',
                f"Try again in {wait} s, or have its `requests_per_minute` raised.",
                retry_after=wait,
            )
        recent.setdefault(request_id, now)

    def spend(self, key: ApiKey, tokens: int) -> None:
        import asyncio  # which a probe should not pay for

        if key.tokens_per_day and tokens:
            today = self._today()
            today[key.name] = today.get(key.name, 0) + tokens
            if not self._unsaved:
                asyncio.get_running_loop().call_later(_SAVE_SECONDS, self.save)
            self._unsaved = True

    def save(self) -> None:
        if self._unsaved:
            self._unsaved = False
            try:
                write_atomically(self._path, msgspec.json.encode(self._usage), durable=False)
            except OSError as error:
                log.warning("usage_not_saved", path=str(self._path), error=str(error))

    def _today(self) -> dict[str, int]:
        if (day := int(self._clock() // _DAY)) != self._usage.day:
            self._usage = _Usage(day=day)
        return self._usage.tokens

    def _read(self) -> _Usage:
        try:
            return msgspec.json.decode(self._path.read_bytes(), type=_Usage)
        except FileNotFoundError:
            pass
        except (OSError, ValueError, msgspec.DecodeError) as error:
            log.warning(
                "usage_unreadable", path=str(self._path), error=str(error), effect="counts start at 0"
            )
        return _Usage(day=0)
