"""What a job's caller sees: text, then an ending."""

from typing import Literal

from moorage.sdk import Finished, Job, Logprob, Text, Usage
from moorage.sdk.batcher.text import ReplyText

Reason = Literal["stop", "length"]


class Reply:
    """Turns a job's tokens into its events."""

    def __init__(self, job: Job, limit: int) -> None:
        self.limit = limit
        self.count = 0
        """Tokens so far. The one that ends the reply counts, but is not among `Finished.tokens`."""
        self._job = job
        self._vocabulary = vocabulary = job.tokenizer.vocabulary
        stops, controls = job.options.stop or (), vocabulary.controls
        self._spelled = {controls[name] for name in job.markers if name in controls}
        """Control tokens that reach the text: markers, and those that a stop string names."""
        self._spelled |= {controls[name] for name in stops if name in controls} - vocabulary.ends
        self._text = ReplyText(stops)
        self._tokens: list[int] = []
        self._logprobs: list[Logprob] = []

    def add(self, token: int, logprob: Logprob | None = None) -> Reason | None:
        """Emit what the token makes certain. Return a reason if it is the last."""
        self.count += 1
        ends = token in self._vocabulary.ends
        if not ends:
            self._tokens.append(token)
            if logprob:
                self._logprobs.append(logprob)
        piece = self._job.tokenizer.piece(token)
        if token in self._spelled or not (ends or self._is_control(token, piece)):
            self._emit(self._text.feed(piece))
        if ends or self._text.stop is not None:
            return "stop"
        return "length" if self.count >= self.limit else None

    def finish(self, reason: Reason, usage: Usage) -> None:
        self._emit(self._text.finish())
        if self._logprobs and self._text.stop is None:
            self._job.emit(Text("", tuple(self._logprobs)))
        self._job.emit(Finished(reason=reason, usage=usage, stop=self._text.stop, tokens=tuple(self._tokens)))

    def _is_control(self, token: int, piece: bytes) -> bool:
        return self._vocabulary.controls.get(piece.decode(errors="replace")) == token

    def _emit(self, text: str) -> None:
        if text:
            self._job.emit(Text(text, tuple(self._logprobs)))
            self._logprobs.clear()
