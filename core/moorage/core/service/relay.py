"""Passes one generation's events from its runner to its caller, and keeps the books on them."""

import asyncio
from collections.abc import Callable

from msgspec import structs

from moorage.core.service.activity import Activity, Visit
from moorage.core.service.berth import Berth
from moorage.core.types.events import Event, Started, Usage, Warned

_DOUBT_SECONDS = 1.0


class Relay:
    """A machine that was lost while its model stood idle shows only when the runner next computes.

    So on remote devices a request counts as started a little later, and until then it can be served anew.
    """

    def __init__(self, activity: Activity, visit: Visit, berth: Berth, emit: Callable[[Event], None]) -> None:
        self._activity, self._visit, self._berth, self._emit = activity, visit, berth, emit
        self._held: tuple[Started, asyncio.TimerHandle] | None = None

    def __call__(self, event: Event) -> None:
        if isinstance(event, Warned):
            self._activity.warn(self._visit, event)
        elif not isinstance(event, Started):
            self.release()
            self._activity.count_piece(self._visit)
            self._emit(event)
        elif any(device.kind == "remote" for device in self._berth.choice.devices):
            self._held = event, asyncio.get_running_loop().call_later(_DOUBT_SECONDS, self.release)
        else:
            self._start(event)

    def release(self) -> None:
        """Pass on the start, if it is still held."""
        if held := self._held:
            self.close()
            self._start(held[0])

    def close(self) -> None:
        if self._held:
            self._held[1].cancel()
            self._held = None

    def _start(self, event: Started) -> None:
        self._visit.started, self._visit.usage = True, Usage(prompt_tokens=event.prompt_tokens)
        self._emit(structs.replace(event, placement=self._berth.placement))
