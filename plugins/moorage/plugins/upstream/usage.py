"""What to charge for a request whose tokens the other program counts, or does not."""

import re

from moorage.sdk import Usage, Warned

_COUNT = re.compile(rb'"(prompt|input|completion|output)_tokens"\s*:\s*(\d{1,9})')
_OVERLAP = 64


def estimated(model: str) -> Warned:
    message = f'The server of model "{model}" did not count its tokens, so the usage is an estimate.'
    return Warned("usage_estimated", message)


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
        prompt = self._prompt or estimated_prompt
        return Usage(prompt_tokens=prompt, completion_tokens=self._completion, estimated=not self._prompt)
