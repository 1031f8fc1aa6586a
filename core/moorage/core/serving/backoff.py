"""Stops a model that crashes at every load from being loaded again and again."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from moorage.core.errors import OverloadedError, Problem
from moorage.core.scheduler import backoff_seconds
from moorage.core.types.models import Model

_LONGEST_SECONDS = 300


class _Crashes(NamedTuple):
    model: Model
    in_a_row: int
    message: str
    retry_at: float


class CrashBackoff:
    """The first crash costs no wait; each further one doubles it. A changed model or config starts afresh."""

    def __init__(self) -> None:
        self._crashes: dict[str, _Crashes] = {}

    def crashed(self, model: Model, cause: str, now: float) -> None:
        last = self._crashes.get(model.name)
        count = last.in_a_row + 1 if last and last.model == model else 1
        wait = backoff_seconds(count, _LONGEST_SECONDS) if count > 1 else 0
        loads = f"{count} loads" if count > 1 else "load"
        message = f'Model "{model.name}" failed at its last {loads}. {cause}'
        self._crashes[model.name] = _Crashes(model, count, message, now + wait)

    def check(self, model: Model, now: float) -> None:
        last = self._crashes.get(model.name)
        if last and last.model == model and (wait := math.ceil(last.retry_at - now)) > 0:
            raise OverloadedError(last.message, f"It will not be tried again for {wait} s.", retry_after=wait)

    def clear(self, name: str) -> None:
        self._crashes.pop(name, None)

    def keep_only(self, models: Sequence[Model]) -> None:
        """Forget the models that are gone or changed. A listed one lacks what was prepared for its load."""
        kept = {model.name: (model.digest, model.settings) for model in models}
        self._crashes = {
            n: c for n, c in self._crashes.items() if kept.get(n) == (c.model.digest, c.model.settings)
        }

    def problems(self) -> list[Problem]:
        remedy = "The server's log has its last lines. Mend or replace the model, then request it again."
        return [
            Problem(code="load_crashed", message=c.message, remedy=remedy, model=name)
            for name, c in self._crashes.items()
        ]
