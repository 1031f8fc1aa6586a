"""/v1/completions: text to continue, with no template."""

from collections.abc import Sequence
from typing import Annotated, Any

from msgspec import Meta
from starlette.responses import Response

from moorage.plugins.apis.implied import implied_model
from moorage.plugins.apis.openai.choices import MOST_CHOICES, Choices, Kind, variants
from moorage.plugins.apis.openai.common import Alternatives, Generating, Json, options_of
from moorage.plugins.apis.openai.formats import constraint_of
from moorage.sdk import (
    BadRequestError,
    Completion,
    Event,
    Finished,
    GenerateRequest,
    Logprob,
    PromptLogprobs,
    Started,
    Text,
    TooLargeError,
    estimate_prompt_tokens,
)
from moorage.sdk.web import Answer, Exchange

_KIND = Kind("cmpl-", "text_completion", "text_completion")
_Token = Annotated[int, Meta(ge=0, lt=2**31)]
_Prompt = str | tuple[int, ...]
_MOST_PROMPT_LOGPROBS = 1_000_000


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
    _check(body, len(prompts))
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
            prompt_logprobs=body.echo and logprobs is not None,
            cache_prompt=body.cache_prompt,
            cache_salt=body.cache_salt,
            lora=body.lora,
            warnings=exchange.warnings(),
            extra=exchange.extra,
        )
        if tokens and body.echo:
            text = await exchange.host.detokenize(body.model, tokens, exchange.caller)
        requests += variants(request, body.n)
        writers += (_TextWriter(request, text, echo=body.echo) for _ in range(body.n))
    _check_prompt_logprobs(requests)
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


def _check(body: CompletionsBody, prompts: int) -> None:
    if not 1 <= prompts * body.n <= MOST_CHOICES:
        raise BadRequestError(
            f"The request asks for {prompts * body.n} completions.",
            f'The number of prompts times "n" must be from 1 to {MOST_CHOICES}.',
            field="prompt",
        )
    if body.best_of > body.n:
        raise BadRequestError('"best_of" is not supported.', 'Ask for "n", and choose.', field="best_of")


def _check_prompt_logprobs(requests: Sequence[GenerateRequest]) -> None:
    scored = [request for request in requests if request.prompt_logprobs]
    if any(isinstance(each.input, Completion) and each.input.suffix is not None for each in scored):
        cause = 'A prompt with a "suffix" has no log probabilities of its own.'
        raise BadRequestError(cause, 'Drop "echo" or "logprobs".', field="echo")
    count = sum(estimate_prompt_tokens(each) * (1 + (each.logprobs or 0)) for each in scored)
    if count > _MOST_PROMPT_LOGPROBS:
        raise TooLargeError(
            f"That is about {count:,} log probabilities, and the limit is {_MOST_PROMPT_LOGPROBS:,}.",
            'Send fewer prompts at once, or lower "logprobs".',
        )


class _TextWriter:
    def __init__(self, request: GenerateRequest, prompt: str, *, echo: bool) -> None:
        self._request = request
        self._echo = prompt if echo else ""
        self._offset = len(prompt)
        self._awaits_prompt = request.prompt_logprobs

    def deltas(self, event: Event) -> Sequence[Json]:
        match event:
            case Started() if self._echo and not self._awaits_prompt:
                return [self._choice(self._echo)]
            case PromptLogprobs():
                return [self._choice(self._echo, prompt=event.logprobs)]
            case Text():
                return [self._choice(event.text, event.logprobs)]
            case Finished():
                return [self._choice("", reason=event.reason)]
        return []

    def whole(self, answer: Answer) -> Json:
        text = self._echo + answer.text
        return self._choice(text, answer.logprobs, answer.finished.reason, answer.prompt_logprobs)

    def _choice(
        self,
        text: str,
        logprobs: Sequence[Logprob] = (),
        reason: str | None = None,
        prompt: Sequence[Logprob] = (),
    ) -> Json:
        if self._awaits_prompt and not prompt:
            cause = f'Model "{self._request.model}" gives no log probabilities for a prompt.'
            raise BadRequestError(cause, 'Use a model of the built-in engine, or drop "echo".', field="echo")
        self._awaits_prompt = False
        # The prompt is counted back from its end, as a tokenizer may put BOS or a space before its text.
        self._offset -= sum(map(_characters, prompt))
        table = self._table([*prompt, *logprobs]) if prompt or logprobs else None
        if table and prompt:
            table["token_logprobs"][0] = table["top_logprobs"][0] = None
        return {"text": text, "logprobs": table, "finish_reason": reason}

    def _table(self, logprobs: Sequence[Logprob]) -> Json:
        offsets = []
        for logprob in logprobs:
            offsets.append(max(self._offset, 0))
            self._offset += _characters(logprob)
        return {
            "tokens": [_spelling(logprob) for logprob in logprobs],
            "token_logprobs": [logprob.logprob for logprob in logprobs],
            "top_logprobs": [
                {_spelling(other): other.logprob for other in (*logprob.top, logprob)} for logprob in logprobs
            ],
            "text_offset": offsets,
        }


def _characters(logprob: Logprob) -> int:
    """A character counts for the token that holds its first byte."""
    return sum(byte & 0xC0 != 0x80 for byte in logprob.piece)


def _spelling(logprob: Logprob) -> str:
    """Spellings are keys here, so two pieces of characters must not both become U+FFFD."""
    try:
        return logprob.piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in logprob.piece)
