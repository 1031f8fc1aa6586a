"""Stops a model that crashes at every load from being loaded again and again."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from moorage.core.errors import MoorageError, OverloadedError, Problem
from moorage.core.types.models import Model

_FIRST_SECONDS = 2
_LONGEST_SECONDS = 300


@dataclass
class _Record:
    model: Model
    error: MoorageError
    crashes: int
    until: float


class Backoff:
    """The first crash costs no wait; each further one doubles it. A changed model or config starts afresh."""

    def __init__(self) -> None:
        self._records: dict[str, _Record] = {}

    def crashed(self, model: Model, error: MoorageError, now: float) -> None:
        record = self._records.get(model.name)
        crashes = record.crashes + 1 if record and record.model == model else 1
        wait = min(_FIRST_SECONDS * 2 ** min(crashes - 2, 16), _LONGEST_SECONDS) if crashes > 1 else 0
        self._records[model.name] = _Record(model, error, crashes, now + wait)

    def clear(self, name: str) -> None:
        self._records.pop(name, None)

    def keep_only(self, models: Sequence[Model]) -> None:
        """Forget the crashes of a model that has been removed or changed."""
        self._records = {name: record for name, record in self._records.items() if record.model in models}

    def check(self, model: Model, now: float) -> None:
        record = self._records.get(model.name)
        if record and record.model == model and now < record.until:
            wait = math.ceil(record.until - now)
            raise OverloadedError(
                _story(record), f"It will not be tried again for {wait} s.", retry_after=wait
            )

    def problems(self) -> list[Problem]:
        remedy = (
            "The server's log has the runner's last lines. Mend or replace the model, then request it again."
        )
        return [
            Problem(code="load_crashed", message=_story(r), remedy=remedy) for r in self._records.values()
        ]


def _story(record: _Record) -> str:
    last_words = str(record.error.details.get("log", "")).rpartition("\n")[2]
    times = "its last load" if record.crashes == 1 else f"its last {record.crashes} loads"
    return f'Model "{record.model.name}" failed at {times}. {record.error.cause} {last_words}'.strip()
