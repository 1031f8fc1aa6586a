"""One of the names that a loaded model serves."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from msgspec import structs

from moorage.core.errors import MoorageError
from moorage.core.serving.access import KeepAlives
from moorage.core.types.models import Model


@dataclass(eq=False)
class LoadedName:
    """It comes and goes as if it were loaded alone. The weights go with the last one."""

    model: Model
    keep_alives: KeepAlives = field(default_factory=dict)
    last_used: float = field(default_factory=time.monotonic)

    @property
    def keep_alive(self) -> float:
        configured = self.model.settings.keep_alive
        return max(self.keep_alives.values(), default=0) if configured is None else configured

    @property
    def pinned(self) -> bool:
        return self.model.settings.keep_alive == math.inf

    @property
    def expires(self) -> float:
        return self.last_used + self.keep_alive


@contextmanager
def renaming(loaded_as: str, asked_for: str) -> Iterator[None]:
    """A runner's failure has the name that it was loaded for, which a request for another must not learn."""
    try:
        yield
    except MoorageError as error:
        if loaded_as == asked_for or f'"{loaded_as}"' not in error.cause:
            raise
        cause = error.cause.replace(f'"{loaded_as}"', f'"{asked_for}"')
        raise structs.replace(error.event(), cause=cause).error() from error
