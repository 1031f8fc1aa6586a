"""What to charge for a request whose tokens the other program counts, or does not."""

import re

import msgspec

from moorage.sdk import Request, Usage

_BYTES_PER_TOKEN = 4
_COUNT = re.compile(rb'"(prompt|input|completion|output)_tokens"\s*:\s*(\d{1,12})')
_OVERLAP = 64


def estimate_prompt(request: Request) -> int:
    """By the length of its text. Images and sounds count for nothing."""
    parts = ("input", "inputs", "query", "documents", "json")
    return _estimate([getattr(request, part, None) for part in parts])


def _estimate(value: object) -> int:
    match value:
        case str() if not value.startswith("data:"):
            return -(-len(value.encode()) // _BYTES_PER_TOKEN)
        case tuple() | list():
            return sum(1 if type(item) is int else _estimate(item) for item in value)
        case dict():
            return sum(map(_estimate, value.values()))
        case msgspec.Struct():
            return sum(map(_estimate, msgspec.structs.astuple(value)))
    return 0


class UsageReader:
    """Finds the counts in an answer of unknown form, streamed or not, as OpenAI and Anthropic spell them."""

    def __init__(self) -> None:
        self._tail, self._prompt, self._completion = b"", 0, 0

    def feed(self, chunk: bytes) -> None:
        data = self._tail + chunk
        self._tail = data[-_OVERLAP:]
        for kind, count in _COUNT.findall(data):
            if kind in (b"prompt", b"input"):
                self._prompt = max(self._prompt, int(count))
            else:
                self._completion = max(self._completion, int(count))

    def usage(self, estimated_prompt: int) -> Usage:
        return Usage(prompt_tokens=self._prompt or estimated_prompt, completion_tokens=self._completion)
