"""What is stored. Times are seconds since the epoch."""

import math
import secrets
import time
from typing import Literal

from msgspec import Struct, field

Outcome = Literal["succeeded", "errored", "canceled", "expired"]


def new_id(prefix: str) -> str:
    """Ids sort by age, so that a list can go on from one that has been deleted."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(4)}"


class Record(Struct, kw_only=True):
    id: str
    key: str
    """The name of the API key that owns it."""
    created: float = field(default_factory=time.time)
    expires: float = math.inf
    """When it is deleted."""
    size: int = 0
    content: str = ""
    """The name under which its chunks are stored."""
    purpose: str = ""


class File(Record, kw_only=True, tag="file"):
    filename: str


class Job(Record, kw_only=True):
    """Its `size` is that of its unanswered lines and of its results."""

    endpoint: str
    window: float
    retention: float
    models: list[str] = []
    total: int = 0
    counts: dict[Outcome, int] = {}
    result_sizes: dict[str, int] = {}
    """By the name of their chunks."""
    ended: float | None = None
    outcome: Outcome | None = None
    """`succeeded` once every line has run. Otherwise, what became of the lines that had not."""

    @property
    def deadline(self) -> float:
        return self.created + self.window

    @property
    def unanswered(self) -> int:
        return self.total - sum(self.counts.values())


class Batch(Job, kw_only=True, tag="batch"):
    """OpenAI's. When it ends, its results become files."""

    input_file_id: str
    completion_window: str
    metadata: dict[str, str] | None = None
    file_ids: dict[str, str] = {}
    """By `output` and `error`."""
    tokens: tuple[int, ...] = (0, 0, 0, 0)
    """Input, cached, output and reasoning tokens."""


class MessageBatch(Job, kw_only=True, tag="message_batch"):
    """Anthropic's. Its results are its own content."""


class Line(Struct, frozen=True, kw_only=True):
    """One request of a job."""

    number: int
    """Its line in the file, or its index in `requests`."""
    custom_id: str | None = None
    model: str = ""
    prefix: bytes = b""
    """Lines that are sorted by this are next to those that start as they do."""
    data: bytes = b""
