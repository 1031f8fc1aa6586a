"""OpenAI's streams and errors, as neutral events and errors."""

import re
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from moorage import sdk
from moorage.plugins.upstream.usage import estimate_prompt

_LONGEST_MESSAGE = 1000
_TOO_LONG = re.compile(r"maximum context length is (\d+) tokens.*?(\d+)(?: input)? tokens", re.DOTALL)


class UpstreamError(sdk.MoorageError):
    code, status = "upstream_failed", 502


async def server_sent_data(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Each event's data. httpx's own lines also end at separators that a reply's text may hold."""
    rest = b""
    async for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        for field, _, data in (line.partition(b":") for line in lines):
            if field == b"data" and data.strip() not in (b"", b"[DONE]"):
                yield data


def from_infill(chunk: dict[str, Any]) -> dict[str, Any]:
    """A chunk of llama-server's `/infill`, as one of a completion."""
    choice = {"text": chunk.get("content"), "logprobs": {"content": chunk.get("completion_probabilities")}}
    if chunk.get("stop"):
        choice["finish_reason"] = "length" if chunk["stop_type"] == "limit" else "stop"
    usage = {
        "prompt_tokens": chunk.get("tokens_evaluated"),
        "completion_tokens": chunk.get("tokens_predicted"),
    }
    return {"choices": [choice], "usage": usage, "error": chunk.get("error"), "__verbose": chunk}


class ReplyTranslator:
    def __init__(self, name: str, request: sdk.GenerateRequest) -> None:
        self._name, self._request = name, request
        self._texts: list[sdk.Text] = []
        self._calls: list[object] = []
        """The upstream's index of each call so far."""
        self._reason: str | None = None
        self._stop: object = None
        self._usage: dict[str, Any] = {}
        self._pieces = 0
        self._began = self._first_piece_at = time.monotonic()

    def feed(self, chunk: dict[str, Any]) -> Iterator[sdk.Piece]:
        if chunk.get("error"):
            raise error_of(self._name, 500, chunk)
        self._usage = chunk.get("usage") or self._usage
        self._stop = (chunk.get("__verbose") or {}).get("stopping_word") or self._stop
        for choice in chunk.get("choices") or ():
            self._reason = choice.get("finish_reason") or self._reason
            self._stop = choice.get("stop_reason") or self._stop
            for piece in self._pieces_of(choice):
                self._first_piece_at = self._first_piece_at if self._pieces else time.monotonic()
                self._pieces += 1
                yield piece

    def finish(self) -> Iterator[sdk.Warned | sdk.Finished]:
        if self._reason is None:
            cause = f'The server of model "{self._name}" ended its stream before the end of the reply.'
            raise UpstreamError(cause, "Read its log.")
        usage = sdk.Usage(
            prompt_tokens=int(self._usage.get("prompt_tokens") or estimate_prompt(self._request)),
            cached_tokens=int((self._usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0),
            completion_tokens=int(self._usage.get("completion_tokens") or self._pieces),
            prompt_seconds=self._first_piece_at - self._began,
            completion_seconds=time.monotonic() - self._first_piece_at,
        )
        reason: Literal["stop", "length", "tool_calls"] = "tool_calls" if self._calls else "stop"
        stop = self._stop if isinstance(self._stop, str) else None
        reason = "length" if self._reason == "length" else reason
        for what in self._unheeded(whole=reason == "stop" and not stop):
            yield sdk.Warned("option_overridden", f'The server of model "{self._name}" passed over {what}.')
        yield sdk.Finished(reason=reason, usage=usage, stop=stop)

    def _unheeded(self, *, whole: bool) -> Iterator[str]:
        """A server need not refuse a field that it does not know, so its reply is checked."""
        if self._request.logprobs is not None and self._texts and not any(t.logprobs for t in self._texts):
            yield "the request for log probabilities"
        if self._request.format and whole:
            try:
                msgspec.json.decode("".join(text.text for text in self._texts), type=msgspec.Raw)
            except msgspec.DecodeError:
                yield "the format: the reply is not JSON"

    def _pieces_of(self, choice: dict[str, Any]) -> Iterator[sdk.Piece]:
        delta = choice.get("delta") or {"content": choice.get("text")}
        if thinking := delta.get("reasoning_content") or delta.get("reasoning"):
            yield sdk.Thinking(thinking)
        if text := delta.get("content"):
            logprobs, most = _logprobs(choice.get("logprobs") or {}), self._request.logprobs
            self._texts.append(sdk.Text(text, tuple(replace(one, top=one.top[:most]) for one in logprobs)))
            yield self._texts[-1]
        for call in delta.get("tool_calls") or ():
            function, index = call.get("function") or {}, call.get("index", call.get("id"))
            if index not in self._calls:
                identifier = call.get("id") or f"call_{secrets.token_hex(8)}"
                yield sdk.ToolCallStarted(index=len(self._calls), id=identifier, name=function["name"])
                self._calls.append(index)
            if arguments := function.get("arguments"):
                yield sdk.ToolArguments(index=self._calls.index(index), text=arguments)


def error_of(name: str, status: int, said: Any, retry_after: str = "") -> sdk.MoorageError:
    """A fault of the request stays the client's. Any other, a refused key included, is the upstream's."""
    error = said.get("error") or said if isinstance(said, dict) else said
    fields = error if isinstance(error, dict) else {"message": error}
    message = " ".join(str(fields.get("message") or fields.get("detail") or error).split())[:_LONGEST_MESSAGE]
    cause = f'The server of model "{name}" answered {status}: {message.removesuffix(".")}.'
    found = _TOO_LONG.search(message)
    limit, tokens = found.groups() if found else (fields.get("n_ctx"), fields.get("n_prompt_tokens"))
    if limit and tokens:
        remedy = "Shorten it, or give that server a larger context."
        return sdk.PromptTooLongError(cause, remedy, prompt_tokens=int(tokens), limit=int(limit))
    if status in (400, 413, 422, 501):
        return sdk.BadRequestError(cause)
    if status in (429, 503):
        seconds = int(retry_after) if retry_after.isdecimal() else 1
        return sdk.OverloadedError(cause, "Try again soon.", retry_after=seconds)
    remedies = {
        401: "Check `upstream_key`.",
        404: "Check `url` and `upstream_model`, and that it has this route.",
    }
    return UpstreamError(cause, remedies.get(status, "Read its log."))


def _logprobs(given: dict[str, Any]) -> Iterator[sdk.Logprob]:
    """From the form that chats have, or the older one of completions."""
    entries = given.get("content") or [
        {
            "token": token,
            "logprob": logprob,
            "top_logprobs": [{"token": t, "logprob": p} for t, p in top.items()],
        }
        for token, logprob, top in zip(
            given.get("tokens") or (),
            given.get("token_logprobs") or (),
            (top or {} for top in given.get("top_logprobs") or [None] * len(given.get("tokens") or ())),
            strict=False,
        )
    ]
    return map(_logprob, entries)


def _logprob(entry: dict[str, Any]) -> sdk.Logprob:
    return sdk.Logprob(
        token=entry.get("id", -1),
        piece=bytes(entry.get("bytes") or entry["token"].encode()),
        logprob=entry["logprob"],
        top=tuple(map(_logprob, entry.get("top_logprobs") or ())),
    )
