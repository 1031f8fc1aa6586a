"""Models that come in several files: `m-00001-of-00003.gguf` and its fellows."""

import re
from pathlib import Path
from typing import NamedTuple

_NAME = re.compile(r"(.+)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE)


class Shard(NamedTuple):
    """The parts of a shard's file name."""

    stem: str
    number: int
    total: int
    suffix: str

    @classmethod
    def parse(cls, name: str) -> "Shard | None":
        match = _NAME.fullmatch(name)
        if match is None or not 1 <= int(match[2]) <= int(match[3]):
            return None
        return cls(match[1], int(match[2]), int(match[3]), match[4])

    def names(self) -> list[str]:
        """The name of every shard of this model, in order."""
        return [f"{self.stem}-{n:05}-of-{self.total:05}{self.suffix}" for n in range(1, self.total + 1)]


def shards_of(path: Path) -> list[Path]:
    """Every file of the model that `path` is, or is a part of, whether or not they exist."""
    shard = Shard.parse(path.name)
    return [path.with_name(name) for name in shard.names()] if shard else [path]
