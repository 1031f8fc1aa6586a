"""/v1/completions: text to continue, with no template."""

from collections.abc import Sequence
from typing import Annotated, Any

from msgspec import Meta
from starlette.responses import Response

from moorage.plugins.apis.implied import implied_model
from moorage.plugins.apis.openai.choices import MOST_CHOICES, Choices, Kind, variants
from moorage.plugins.apis.openai.common import Alternatives, Generating, Json, options_of
from moorage.plugins.apis.openai.formats import constraint_of
from moorage.sdk import BadRequestError, Completion, Event, Finished, GenerateRequest, Logprob, Started, Text
from moorage.sdk.web import Answer, Exchange

_KIND = Kind("cmpl-", "text_completion", "text_completion")
_Token = Annotated[int, Meta(ge=0, lt=2**31)]
_Prompt = str | tuple[int, ...]


class CompletionsBody(Generating, kw_only=True):
    model: str = ""
    prompt: str | tuple[Any, ...]
    suffix: str | None = None
    max_tokens: int | None = None
    n: Annotated[int, Meta(ge=1, le=MOST_CHOICES)] = 1
    best_of: int = 1
    echo: bool = False
    logprobs: Alternatives | bool = False


async def complete(exchange: Exchange) -> Response:
    body = exchange.read(CompletionsBody)
    body.model = body.model or await implied_model(exchange.host, exchange.caller, "completion")
    prompts = _prompts(exchange, body.prompt)
    logprobs = None if body.logprobs is False else int(body.logprobs)
    _check(body, len(prompts), logprobs)
    options, constraint = options_of(exchange, body, body.max_tokens), constraint_of(body)
    requests: list[GenerateRequest] = []
    writers: list[_TextWriter] = []
    for prompt in prompts:
        text, tokens = (prompt, ()) if isinstance(prompt, str) else ("", prompt)
        request = GenerateRequest(
            model=body.model,
            # Whoever writes a whole prompt writes its control tokens too. Text around a gap is a file's.
            input=Completion(
                text=text, raw=body.suffix is None, suffix=body.suffix, grammar=constraint.grammar
            ),
            format=constraint.format,
            prefix=tokens,
            options=options,
            logprobs=logprobs,
            cache_prompt=body.cache_prompt,
            cache_salt=body.cache_salt,
            warnings=exchange.warnings(),
            extra=exchange.extra,
        )
        if tokens and body.echo:
            text = await exchange.host.detokenize(body.model, tokens, exchange.caller)
        requests += variants(request, body.n)
        writers += (_TextWriter(text if body.echo else "", len(text)) for _ in range(body.n))
    return await Choices(_KIND, body, writers, body.n).answer(exchange, requests)


def _prompts(exchange: Exchange, given: str | tuple[Any, ...]) -> Sequence[_Prompt]:
    """A prompt is a text or a list of tokens, and there may be one or a list of them."""
    if isinstance(given, str):
        return [given]
    if given and isinstance(given[0], int):
        return [exchange.fields.read(tuple[_Token, ...], given, "prompt")]
    if given and isinstance(given[0], list):
        return exchange.fields.read(tuple[tuple[_Token, ...], ...], given, "prompt")
    return exchange.fields.read(tuple[str, ...], given, "prompt")


def _check(body: CompletionsBody, prompts: int, logprobs: int | None) -> None:
    if not 1 <= prompts * body.n <= MOST_CHOICES:
        raise BadRequestError(
            f"The request asks for {prompts * body.n} completions.",
            f'The number of prompts times "n" must be from 1 to {MOST_CHOICES}.',
            field="prompt",
        )
    if body.best_of > body.n:
        raise BadRequestError('"best_of" is not supported.', 'Ask for "n", and choose.', field="best_of")
    if body.echo and logprobs is not None:
        raise BadRequestError(
            "Log probabilities of the prompt are not computed.", 'Drop "echo" or "logprobs".', field="echo"
        )


class _TextWriter:
    def __init__(self, echo: str, offset: int) -> None:
        self._echo = echo
        self._offset = offset

    def deltas(self, event: Event) -> Sequence[Json]:
        match event:
            case Text():
                return [self._choice(event.text, event.logprobs)]
            case Started() if self._echo:
                return [self._choice(self._echo)]
            case Finished():
                return [self._choice("", reason=event.reason)]
        return []

    def whole(self, answer: Answer) -> Json:
        return self._choice(self._echo + answer.text, answer.logprobs, answer.finished.reason)

    def _choice(self, text: str, logprobs: Sequence[Logprob] = (), reason: str | None = None) -> Json:
        return {
            "text": text,
            "logprobs": self._table(logprobs) if logprobs else None,
            "finish_reason": reason,
        }

    def _table(self, logprobs: Sequence[Logprob]) -> Json:
        offsets = []
        for logprob in logprobs:
            offsets.append(self._offset)
            # A character counts for the token that holds its first byte.
            self._offset += sum(byte & 0xC0 != 0x80 for byte in logprob.piece)
        return {
            "tokens": [_spelling(logprob) for logprob in logprobs],
            "token_logprobs": [logprob.logprob for logprob in logprobs],
            "top_logprobs": [
                {_spelling(other): other.logprob for other in (*logprob.top, logprob)} for logprob in logprobs
            ],
            "text_offset": offsets,
        }


def _spelling(logprob: Logprob) -> str:
    """Spellings are keys here, so two pieces of characters must not both become U+FFFD."""
    try:
        return logprob.piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in logprob.piece)
