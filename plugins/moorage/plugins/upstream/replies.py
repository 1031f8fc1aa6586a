"""A stream in OpenAI's form, as neutral events."""

import math
import time
from collections.abc import Iterator
from typing import Literal

import msgspec

from moorage import sdk
from moorage.plugins.upstream import wire
from moorage.plugins.upstream.bodies import OversizedError
from moorage.plugins.upstream.calls import ToolCalls
from moorage.plugins.upstream.errors import UpstreamError, error_of
from moorage.plugins.upstream.usage import estimated

_STOPS = {"stop", "tool_calls", "function_call", "eos", "eos_token", "stop_sequence", "end_turn", "tool_use"}
_LENGTHS = {"length", "max_tokens", "model_length"}
_LARGEST_REPLY = 64 * sdk.MIB
_PIECE_BYTES = 128
"""What holding a piece of a reply costs, beside its text."""
_SPARE_CHUNKS = 8
_LONGEST_TOKEN = 256
"""In characters. A reply with more for each token of its limit has certainly passed that limit."""


class ReplyTranslator:
    def __init__(self, name: str, request: sdk.GenerateRequest) -> None:
        self._subject, self._name, self._request = f'The server of model "{name}"', name, request
        self.reason: str | None = None
        """Why the reply ended, once it has."""
        self.overran = False
        """Whether the program went on past the token limit, so that the rest must not be read."""
        self._texts: list[str] = []
        self._has_logprobs = False
        self._calls = ToolCalls()
        self._stop: object = None
        self._usage = wire.Usage()
        self._chunks = self._thinking_chunks = self._characters = self._bytes = 0
        """`_chunks` counts those that had a piece of the reply, and so at least one token."""
        self._began = self._first_piece_at = time.monotonic()

    def feed(self, chunk: wire.Chunk) -> list[sdk.Piece]:
        if chunk.error:
            raise error_of(self._name, 500, {"error": chunk.error})
        self._usage = chunk.usage or self._usage
        self._stop = (chunk.verbose and chunk.verbose.stopping_word) or self._stop
        pieces: list[sdk.Piece] = []
        for choice in (chunk.choices or ())[:1]:
            self._end(choice.finish_reason)
            self._stop = choice.stop_reason or self._stop
            pieces += self._pieces_of(choice)
        if pieces and not self._admit(pieces):
            self._end("length")
            self.overran = True
            return []
        return list(self._calls.in_order(pieces))

    def finish(self, *, tells_cached: bool) -> Iterator[sdk.Piece | sdk.Warned | sdk.Finished]:
        reason, stop = self._reason(), self._stop if isinstance(self._stop, str) else None
        yield from self._calls.in_order((), is_last=True)
        for what in self._unheeded(whole=reason == "stop" and not stop):
            yield sdk.Warned("option_overridden", f"{self._subject} passed over {what}.")
        told = self._usage
        prompt = told.prompt_tokens or sdk.estimate_prompt_tokens(self._request)
        completion = self._chunks if told.completion_tokens is None else told.completion_tokens
        reasoning = (told.completion_tokens_details or wire.Details()).reasoning_tokens
        cached = (told.prompt_tokens_details or wire.Details()).cached_tokens if tells_cached else 0
        usage = sdk.Usage(
            prompt_tokens=prompt,
            cached_tokens=min(cached or 0, prompt),
            completion_tokens=completion or self._chunks,
            reasoning_tokens=min(reasoning or self._thinking_chunks, completion or self._chunks),
            estimated=not told.prompt_tokens or not (told.completion_tokens or not self._chunks),
            prompt_seconds=self._first_piece_at - self._began,
            completion_seconds=time.monotonic() - self._first_piece_at,
        )
        if usage.estimated:
            yield estimated(self._name)
        yield sdk.Finished(reason=reason, usage=usage, stop=stop)

    def _end(self, reason: str | None) -> None:
        """A later chunk cannot make a whole reply of one that was aborted or cut."""
        if reason and (self.reason is None or self.reason.lower() in _STOPS):
            self.reason = reason

    def _admit(self, pieces: list[sdk.Piece]) -> bool:
        """Count a chunk's pieces. False if the reply already has all the tokens that were asked for."""
        limit = self._request.options.num_predict
        most = math.inf if limit is None or limit < 0 else limit
        # A program may spread one token's text, or a call's opening, over a few chunks.
        if self._chunks >= 2 * most + _SPARE_CHUNKS or self._characters > _LONGEST_TOKEN * (
            most + _SPARE_CHUNKS
        ):
            return False
        self._characters += sum(len(getattr(piece, "text", "")) for piece in pieces)
        self._bytes += sum(_PIECE_BYTES + len(msgspec.msgpack.encode(piece)) for piece in pieces)
        if self._bytes > _LARGEST_REPLY:
            raise OversizedError("its reply", _LARGEST_REPLY)
        self._first_piece_at = self._first_piece_at if self._chunks else time.monotonic()
        self._chunks += 1
        self._thinking_chunks += isinstance(pieces[0], sdk.Thinking)
        return True

    def _reason(self) -> Literal["stop", "length", "tool_calls"]:
        if self.reason is None:
            raise UpstreamError(
                f"{self._subject} ended its stream before the end of the reply.", "Read its log."
            )
        if self.reason.lower() in _STOPS:
            return "tool_calls" if self._calls.opened else "stop"
        if self.reason.lower() in _LENGTHS:
            return "length"
        cause = f'{self._subject} did not complete the reply: its finish_reason was "{self.reason[:80]}".'
        if self.reason == "content_filter":
            raise sdk.BadRequestError(cause, "Change the request.")
        raise UpstreamError(cause, "Try again, and read its log.")

    def _unheeded(self, *, whole: bool) -> Iterator[str]:
        """A server need not refuse a field that it does not know, so its reply is checked."""
        if self.overran:
            yield "the token limit, so its reply was cut"
        if self._request.logprobs is not None and self._texts and not self._has_logprobs:
            yield "the request for log probabilities"
        if self._request.format and whole:
            try:
                msgspec.json.decode("".join(self._texts), type=msgspec.Raw)
            except msgspec.DecodeError:
                yield "the format: the reply is not JSON"

    def _pieces_of(self, choice: wire.Choice) -> Iterator[sdk.Piece]:
        delta, most = choice.delta or wire.Delta(choice.text), self._request.logprobs
        if thinking := delta.reasoning_content or delta.reasoning:
            yield sdk.Thinking(thinking)
        if text := (delta.content or "") + (delta.refusal or ""):
            entries = _logprobs(choice.logprobs) if choice.logprobs and most is not None else ()
            self._has_logprobs |= bool(entries)
            if self._request.format or not self._texts:
                self._texts.append(text)
            yield sdk.Text(text, tuple(_logprob(entry, most or 0) for entry in entries))
        for call in delta.tool_calls or ():
            yield from self._calls.feed(call)


def _logprobs(given: wire.Logprobs) -> list[wire.Logprob]:
    tokens = given.tokens or []
    tops = given.top_logprobs or [None] * len(tokens)
    return given.content or [
        wire.Logprob(token, logprob, top_logprobs=[wire.Logprob(*pair) for pair in (top or {}).items()])
        for token, logprob, top in zip(tokens, given.token_logprobs or (), tops, strict=False)
    ]


def _logprob(entry: wire.Logprob, alternatives: int) -> sdk.Logprob:
    return sdk.Logprob(
        token=-1 if entry.id is None else entry.id,
        piece=bytes(entry.bytes) if entry.bytes else entry.token.encode(),
        logprob=-math.inf if entry.logprob is None else entry.logprob,
        top=tuple(_logprob(other, 0) for other in (entry.top_logprobs or ())[:alternatives]),
    )
