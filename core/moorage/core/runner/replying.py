"""Passes one generation through its parser, on the way to the server."""

from collections.abc import Callable, Iterable

from msgspec import structs

from moorage.core.children.context import failure
from moorage.core.errors import Failed
from moorage.core.runner.outbox import Outbox
from moorage.core.runner.prompting import Prompt
from moorage.core.types.events import Finished, Logprob, Piece, Text, ToolCallStarted, Warned


class Replier:
    """Its `emit` is what the engine calls, on the decode thread."""

    def __init__(
        self, task: int, prompt: Prompt, outbox: Outbox, *, return_tokens: bool, on_end: Callable[[], None]
    ) -> None:
        self._task = task
        self._prompt = prompt
        self._parser = prompt.rendered.parser
        self._outbox = outbox
        self._return_tokens = return_tokens
        self._on_end = on_end
        self._logprobs: list[Logprob] = []
        self._silent = True
        self._called_tool = False
        self._ended = False

    def emit(self, event: Text | Warned | Finished | Failed) -> None:
        if self._ended:
            return
        try:
            if isinstance(event, Text):
                self._logprobs += event.logprobs
                self._pass(self._parser.feed(event.text) if self._parser else (event,))
            elif isinstance(event, Warned):
                self._outbox.add(self._task, event)
            else:
                self._end(self._finish(event) if isinstance(event, Finished) else event)
        except Exception as error:  # a parser's fault costs this reply, not the batch
            self._end(failure(error))

    def _pass(self, pieces: Iterable[Piece | Warned]) -> None:
        for piece in pieces:
            self._called_tool |= isinstance(piece, ToolCallStarted)
            if self._logprobs and isinstance(piece, Text):
                piece = Text(piece.text, tuple(self._logprobs))
            if not isinstance(piece, Warned):  # those of thinking and calls belong to no text
                self._logprobs = []
            self._outbox.add(self._task, piece, urgent=self._silent)
            self._silent = False

    def _finish(self, finished: Finished) -> Finished:
        if self._parser:
            self._pass(self._parser.finish())
        if self._logprobs:
            self._pass([Text("")])
        tokens: tuple[int, ...] = ()
        if self._return_tokens:
            tokens = (*(item for item in self._prompt.items if isinstance(item, int)), *finished.tokens)
        reason = "tool_calls" if self._called_tool and finished.reason == "stop" else finished.reason
        return structs.replace(finished, reason=reason, tokens=tokens)

    def _end(self, outcome: Finished | Failed) -> None:
        self._ended = True
        self._outbox.add(self._task, outcome, urgent=True)
        self._on_end()
