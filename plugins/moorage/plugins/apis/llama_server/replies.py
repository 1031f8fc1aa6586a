"""One completion, as llama-server's events: any number of partial results, and then the final one."""

import time
from collections.abc import AsyncGenerator
from contextlib import closing
from typing import Any

import msgspec

from moorage.plugins.apis.llama_server import wire
from moorage.plugins.apis.llama_server.limits import LineLimits
from moorage.plugins.apis.neutral import describe_token
from moorage.plugins.apis.timings import stage_timings, timings
from moorage.sdk import (
    Failed,
    Finished,
    GenerateRequest,
    Heartbeat,
    Logprob,
    Placement,
    Started,
    Text,
    Warned,
)
from moorage.sdk.web import Exchange

Json = dict[str, Any]


class Completing:
    def __init__(
        self, exchange: Exchange, body: wire.Generating, request: GenerateRequest, index: int
    ) -> None:
        self.placement: Placement | None = None
        self.warnings: list[Warned] = []
        self._exchange, self._body, self._request, self._index = exchange, body, request, index
        self._limits = LineLimits(body.n_indent, body.t_max_predict_ms / 1000)
        self._text = ""
        self._logprobs: list[Logprob] = []
        self._prompt_tokens = 0
        self._first_token_at = 0.0

    async def events(self) -> AsyncGenerator[Json | Started | Heartbeat | Warned, None]:
        """Closing this cancels the request."""
        with closing(self._exchange.host.generate(self._request, self._exchange.caller)) as reply:
            async for event in reply:
                match event:
                    case Text() if self._body.n_predict != 0:
                        yield self._partial(event)
                        if self._limits.reached:
                            yield self._cut_short()
                            return
                    case Started():
                        self.placement, self._prompt_tokens = event.placement, event.prompt_tokens
                        yield event
                    case Warned():
                        self.warnings.append(event)
                        yield event
                    case Heartbeat():
                        yield event
                    case Finished():
                        yield self._finished(event)
                        return
                    case Failed():
                        raise event.error()

    async def whole(self) -> Json:
        last: Json = {}
        async for event in self.events():
            last = event if isinstance(event, dict) else last
        return last

    def _partial(self, event: Text) -> Json:
        self._first_token_at = self._first_token_at or time.monotonic()
        content = self._limits.feed(event.text, time.monotonic() - self._first_token_at)
        self._text += content
        self._logprobs += event.logprobs
        return {
            "index": self._index,
            "content": content,
            "tokens": [logprob.token for logprob in event.logprobs],
            "stop": False,
            "tokens_predicted": len(self._logprobs),
            "tokens_evaluated": self._prompt_tokens,
        } | self._probabilities(event.logprobs)

    def _cut_short(self) -> Json:
        """The engine reports on the prompt only when it ends a reply itself: those figures are left out."""
        return self._final(
            "",
            "limit",
            stage_timings("predicted", len(self._logprobs), time.monotonic() - self._first_token_at),
        )

    def _finished(self, event: Finished) -> Json:
        usage = event.usage
        kind = "limit" if event.reason == "length" else "word" if event.stop else "eos"
        self._prompt_tokens = usage.prompt_tokens
        known = {"stopping_word": event.stop or "", "tokens_cached": usage.cached_tokens}
        return self._final(self._limits.finish(), kind, timings(usage), **known)

    def _final(self, held: str, stop_type: str, measured: Json, **known: object) -> Json:
        body, options = self._body, self._request.options
        logprobs = [] if body.stream else self._logprobs
        result = {
            "index": self._index,
            "content": held if body.stream else self._text + held,
            "tokens": [logprob.token for logprob in logprobs] if body.return_tokens else [],
            "stop": True,
            "model": self._request.model,
            "tokens_predicted": measured["predicted_n"],
            "tokens_evaluated": self._prompt_tokens,
            "generation_settings": msgspec.to_builtins(options) | {"n_predict": options.num_predict or -1},
            "has_new_line": "\n" in self._text,
            "truncated": any(warning.code.endswith("_truncated") for warning in self.warnings),
            "stop_type": stop_type,
            "stopping_word": "",
            "timings": measured,
            **known,
            **self._probabilities(tuple(logprobs)),
        }
        return _select(result, body.response_fields) if body.response_fields else result

    def _probabilities(self, logprobs: tuple[Logprob, ...]) -> Json:
        if not (self._body.n_probs and logprobs):
            return {}
        entries = [_token(each) | {"top_logprobs": [*map(_token, each.top)]} for each in logprobs]
        return {"completion_probabilities": entries}


def _token(logprob: Logprob) -> Json:
    return {"id": logprob.token} | describe_token(logprob)


def _select(result: Json, paths: tuple[str, ...]) -> Json:
    """`timings/prompt_n` names a field within a field, and is also its key. An absent one is left out."""
    chosen = {}
    for path in paths:
        value: Any = result
        for name in path.split("/"):
            value = value.get(name) if isinstance(value, dict) else None
        if value is not None:
            chosen[path] = value
    return chosen
