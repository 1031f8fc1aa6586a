"""Passes one generation through its parser, on the way to the server."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate

import msgspec
from msgspec import structs

from moorage.core.errors import Failed
from moorage.core.process.context import failure
from moorage.core.runner.outbox import Outbox
from moorage.core.runner.prompt import Prompt
from moorage.core.stop_strings import StopStrings
from moorage.core.types.events import (
    Finished,
    Logprob,
    Piece,
    PromptLogprobs,
    Text,
    Thinking,
    ToolArguments,
    ToolCallStarted,
    Warned,
)
from moorage.core.types.prompts import Tokenizer

_TEXT_ONLY = Warned(
    "logprobs_incomplete",
    "Log probabilities are given for the answer's text, not for thinking or tool calls.",
)


class OutputProcessor:
    """Its `emit` is what the engine calls, on the decode thread."""

    def __init__(
        self,
        task: int,
        prompt: Prompt,
        tokenizer: Tokenizer,
        outbox: Outbox,
        *,
        stops: Sequence[str],
        return_tokens: bool,
        on_end: Callable[[], None],
    ) -> None:
        self._task = task
        self._prompt = prompt
        self._parser = prompt.rendered.parser
        self._tokenizer = tokenizer
        controls, markers = tokenizer.vocabulary.controls, prompt.rendered.markers
        anywhere = [stop for stop in stops if not self._parser or (stop in controls and stop not in markers)]
        self.engine_stops = (*anywhere, *prompt.rendered.stop)
        """A control token that means nothing to the parser ends the turn, even amid thinking."""
        self._answer_stops = StopStrings(stop for stop in stops if stop not in anywhere)
        self._fed_bytes = self._parsed_bytes = 0
        self._thinking: list[range] = []
        """The bytes of the reply that the parser has taken for thinking."""
        self._outbox = outbox
        self._return_tokens = return_tokens
        self._on_end = on_end
        self._logprobs: list[Logprob] = []
        self._silent = True
        self._arguments: list[str] | None = None
        """Those of the latest tool call."""
        self._in_text = True
        self._warned = False
        self._ended = False

    def emit(self, event: PromptLogprobs | Text | Warned | Finished | Failed) -> None:
        if self._ended:
            return
        try:
            if isinstance(event, Text):
                self._logprobs += event.logprobs
                self._fed_bytes += len(event.text.encode())
                self._pass(self._until_stop(self._parser.feed(event.text)) if self._parser else (event,))
            elif isinstance(event, PromptLogprobs | Warned):
                self._outbox.add(self._task, event)
            else:
                self._end(self._finish(event) if isinstance(event, Finished) else event)
        except Exception as error:  # a parser's fault costs this reply, not the batch
            self._end(failure(error))

    def stopped(self) -> bool:
        return self._answer_stops.stop is not None

    def _until_stop(self, pieces: Iterable[Piece | Warned]) -> Iterator[Piece | Warned]:
        for piece in pieces:
            if self.stopped():
                return
            if isinstance(piece, Text):
                if text := self._answer_stops.feed(piece.text):
                    yield Text(text)
                continue
            if held := self._answer_stops.finish():
                yield Text(held)
            yield piece

    def _pass(self, pieces: Iterable[Piece | Warned]) -> None:
        for piece in pieces:
            if isinstance(piece, ToolCallStarted):
                self._arguments = []
            elif isinstance(piece, ToolArguments) and self._arguments is not None:
                self._arguments.append(piece.text)
            if not isinstance(piece, Warned):
                self._note_bytes(piece)
                piece = self._with_logprobs(piece) if self._logprobs else piece
                self._in_text = isinstance(piece, Text)
            self._outbox.add(self._task, piece, urgent=self._silent)
            self._silent = False

    def _note_bytes(self, piece: Piece) -> None:
        """All that was fed since the last piece belongs to this one."""
        start, self._parsed_bytes = self._parsed_bytes, self._fed_bytes
        if isinstance(piece, Thinking):
            goes_on = self._thinking and self._thinking[-1].stop == start
            self._thinking.append(range(self._thinking.pop().start if goes_on else start, self._fed_bytes))

    def _reasoning_tokens(self, tokens: Sequence[int]) -> int:
        markers, controls = self._prompt.rendered.markers, self._tokenizer.vocabulary.controls
        silent = {token for spelling, token in controls.items() if spelling not in markers}
        lengths = (0 if token in silent else len(self._tokenizer.piece(token)) for token in tokens[:-1])
        return sum(any(start in span for span in self._thinking) for start in accumulate(lengths, initial=0))

    def _with_logprobs(self, piece: Piece) -> Piece:
        """Text takes those that have gathered, less any of the tags that closed thinking or a call."""
        gathered, self._logprobs = self._logprobs, []
        if isinstance(piece, Text):
            while (
                not self._in_text
                and sum(len(one.piece) for one in gathered[1:]) >= len(piece.text.encode()) > 0
            ):
                del gathered[0]
            return Text(piece.text, tuple(gathered))
        if not self._warned:
            self._warned = True
            self._outbox.add(self._task, _TEXT_ONLY)
        return piece

    def _finish(self, finished: Finished) -> Finished:
        if self._parser:
            cut_short = getattr(self._parser, "cut_short", None) if finished.reason == "length" else None
            self._pass(self._until_stop((cut_short or self._parser.finish)()))
        if held := self._answer_stops.finish():
            self._pass([Text(held)])
        if self.stopped():
            finished = structs.replace(finished, reason="stop", stop=self._answer_stops.stop)
        elif self._logprobs and self._in_text:
            self._pass([Text("")])
        tokens: tuple[int, ...] = ()
        if self._return_tokens:
            tokens = (*(item for item in self._prompt.items if isinstance(item, int)), *finished.tokens)
        if self._thinking and finished.tokens:
            usage = structs.replace(finished.usage, reasoning_tokens=self._reasoning_tokens(finished.tokens))
            finished = structs.replace(finished, usage=usage)
        if finished.reason == "stop" and self._arguments is not None:
            # Every API takes `length` to mean that the last call is not whole, whatever cut it.
            finished = structs.replace(
                finished, reason="tool_calls" if _is_json(self._arguments) else "length"
            )
        return structs.replace(finished, tokens=tokens)

    def _end(self, outcome: Finished | Failed) -> None:
        self._ended = True
        self._outbox.add(self._task, outcome, urgent=True)
        self._on_end()


def _is_json(pieces: list[str]) -> bool:
    try:
        msgspec.json.decode("".join(pieces) or "{}", type=msgspec.Raw)
    except msgspec.DecodeError:
        return False
    return True
