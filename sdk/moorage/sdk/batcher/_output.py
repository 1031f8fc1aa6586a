"""Turns a job's sampled tokens into text events and a final event."""

from typing import Literal

from moorage.sdk import Finished, Job, Logprob, Text, Usage
from moorage.sdk.batcher._detokenizer import Detokenizer

Reason = Literal["stop", "length"]


class Reply:
    """One job's output so far."""

    def __init__(self, job: Job, limit: int) -> None:
        self.limit = limit
        self.count = 0
        """Tokens so far. The one that ends the reply counts, but is not among `Finished.tokens`."""
        self._job = job
        self._ends = job.tokenizer.vocabulary.ends
        self._silent = _silent_tokens(job)
        self._text = Detokenizer(job.options.stop or ())
        self._tokens: list[int] = []
        self._logprobs: list[Logprob] = []

    def add(self, token: int, logprob: Logprob | None = None) -> Reason | None:
        """Emit any text that the token completes. Return the finish reason if the reply ends with it."""
        self.count += 1
        ends = token in self._ends
        if not ends:
            self._tokens.append(token)
        # An evaluation takes the last log probability for the reply's, and those before it for the prompt's.
        if logprob and (not ends or self._job.prompt_logprobs):
            self._logprobs.append(logprob)
        if token not in self._silent:
            self._emit(self._text.feed(self._job.tokenizer.piece(token)))
        if ends or self._text.stop is not None or self._job.stopped():
            return "stop"
        return "length" if self.count >= self.limit else None

    def finish(self, reason: Reason, usage: Usage) -> None:
        self._emit(self._text.finish())
        if self._logprobs and self._text.stop is None:
            self._job.emit(Text("", tuple(self._logprobs)))
        self._job.emit(Finished(reason=reason, usage=usage, stop=self._text.stop, tokens=tuple(self._tokens)))

    def _emit(self, text: str) -> None:
        if text:
            self._job.emit(Text(text, tuple(self._logprobs)))
            self._logprobs.clear()


def _silent_tokens(job: Job) -> set[int]:
    """Control tokens add no text, except markers, and those that a stop string is waiting for."""
    controls, ends = job.tokenizer.vocabulary.controls, job.tokenizer.vocabulary.ends
    markers = {controls[name] for name in job.markers if name in controls}
    stops = {controls[name] for name in job.options.stop or () if name in controls}
    return ((set(controls.values()) - stops) | ends) - markers
