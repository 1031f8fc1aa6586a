"""Serves each kind of neutral request by a call to the other program."""

import asyncio
import hashlib
import math
import ssl
import struct
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any, TypeVar

import httpx
import msgspec

from moorage import sdk
from moorage.plugins.upstream import requests, wire
from moorage.plugins.upstream.bodies import OversizedError, read_whole, server_sent_data
from moorage.plugins.upstream.concessions import Concessions
from moorage.plugins.upstream.errors import UpstreamError, error_of
from moorage.plugins.upstream.passthrough import BodyChunk, PassThroughRequest, ResponseHead
from moorage.plugins.upstream.replies import ReplyTranslator
from moorage.plugins.upstream.usage import UsageReader, estimated

_T = TypeVar("_T")

_CONNECT_SECONDS = 10
_USAGE_SECONDS = 2
"""How long the usage and the stream's end may take to follow a reply's last chunk."""
_LARGEST_NOTE = 4 * sdk.MIB
"""An error, or the list of models."""
_BYTES_PER_INPUT = 512 * sdk.KIB
"""Room for a vector of 16,384 numbers."""
_BYTES_PER_BYTE = 64
"""Room for each byte of a text to come back as a token, with its piece."""
_OBEY_SALTS = ("moorage", "vllm")
"""By `owned_by`, the programs that are known to keep prefixes with different salts apart."""
_OBEY_BUDGETS = ("moorage", "llamacpp")
_MISSHAPEN = (msgspec.DecodeError, LookupError, ValueError, ArithmeticError, RecursionError)


class Client:
    def __init__(self, name: str, url: str, upstream_name: str, key: str | None, *, is_new: bool) -> None:
        """`is_new`: the program has just been started, so its cache holds nobody's prompt."""
        self.heard_at = time.monotonic()
        """When the program last sent anything."""
        self.accepted: set[asyncio.Task[Any] | None] = set()
        """The tasks of the requests under way whose connections the program has accepted."""
        self._name, self._upstream_name = name, upstream_name
        self._listed: wire.ListedModel | None = None
        self._refused_fields: set[str] = set()
        self._salts: set[str] = set() if is_new else {""}
        """Whose prompts its cache may hold, as far as the second. The empty salt stands for anyone's."""
        self.http = httpx.AsyncClient(
            base_url=url,
            # Nothing is decompressed, since a small answer could become any size.
            headers={"User-Agent": f"moorage/{sdk.VERSION}", "Accept-Encoding": "identity"}
            | ({"Authorization": f"Bearer {key}"} if key else {}),
            timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),  # core ends a request that stalls
            # A connection is not kept: the program may close an idle one just as the next request is sent.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,  # a proxy for the internet is no way to a server of one's own
            verify=url.lower().startswith("https:") and ssl.create_default_context(),
        )

    async def status_of(self, path: str, seconds: float) -> int:
        """Raises `httpx.RequestError` if there is no answer in time. The body is not read."""
        try:
            async with asyncio.timeout(seconds), self.http.stream("GET", path) as response:
                return response.status_code
        except TimeoutError:
            raise httpx.ReadTimeout(f"it gave no answer in {seconds:g} s") from None

    async def listed_model(self) -> wire.ListedModel:
        """What the program says of its first model. It is asked until it has once answered."""
        if self._listed is None:
            with suppress(httpx.RequestError, TimeoutError, *_MISSHAPEN):
                async with (
                    asyncio.timeout(_CONNECT_SECONDS),
                    self.http.stream("GET", "/v1/models") as response,
                ):
                    self._listed = None if response.is_server_error else wire.ListedModel()
                    body = await read_whole(self._chunks(response), _LARGEST_NOTE)
                    self._listed = msgspec.json.decode(body, type=wire.Listing).data[0]
        return self._listed or wire.ListedModel()

    async def serve(self, request: sdk.Request, caller: sdk.Caller) -> AsyncGenerator[object, None]:
        task = asyncio.current_task()
        if len(self._salts) < 2:
            self._salts.add(_salt(caller, getattr(request, "cache_salt", "")))
        try:
            if isinstance(request, PassThroughRequest):
                events = self._pass_through(request, caller)
            elif type(request) is sdk.GenerateRequest:
                events = self._generate(request, caller)
            else:
                yield await self._result(request, caller)
                return
            async with aclosing(events):
                async for event in events:
                    yield event
        except OversizedError as error:
            raise UpstreamError(
                f'The server of model "{self._name}" sent too much: {error}.', "Read its log."
            ) from error
        except _MISSHAPEN as error:
            cause = f'The server of model "{self._name}" gave an answer that is not in OpenAI\'s form'
            raise UpstreamError(
                f"{cause}: {error!s:.200}.", "Check that it serves this kind of request."
            ) from error
        finally:
            self.accepted.discard(task)

    async def _pass_through(
        self, request: PassThroughRequest, caller: sdk.Caller
    ) -> AsyncGenerator[object, None]:
        given, reader = request.arguments(self._upstream_name, _headers(caller)), UsageReader()
        if given["json"] and "cache_salt" in given["json"]:  # a key must not choose another's
            given["json"]["cache_salt"] = _salt(caller, str(given["json"]["cache_salt"]))
        async with self.http.stream(
            request.method, request.path, **given, extensions={"trace": self._trace}
        ) as response:
            yield sdk.Started()
            yield ResponseHead(response.status_code, dict(response.headers))
            async for chunk in self._chunks(response):
                reader.feed(chunk)
                yield BodyChunk(chunk)
        estimate = sdk.estimate_prompt_tokens(request) if response.is_success else 0
        yield sdk.Finished(reason="stop", usage=reader.usage(estimate))

    async def _generate(
        self, request: sdk.GenerateRequest, caller: sdk.Caller
    ) -> AsyncGenerator[object, None]:
        path, body = requests.generation(request)
        if await self._is_llama_server():
            path, body = requests.for_llama_server(request, path, body)
        if (program := (await self.listed_model()).owned_by) in _OBEY_BUDGETS:
            body |= requests.thinking_budget(request)
        if program == "moorage" and caller.priority > 0:  # vLLM refuses one unless it was started for them
            body["priority"] = caller.priority
        for warning in requests.warnings(request, body):
            yield warning
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        translator = ReplyTranslator(self._name, request)
        async with self._post_prompt(path, body, request, caller) as (response, warnings):
            for warning in warnings:
                yield warning
            yield sdk.Started()
            async with aclosing(server_sent_data(self._chunks(response))) as stream:
                async for data in stream:
                    for piece in translator.feed(_chunk(path, data)):
                        yield piece
                    if translator.reason:
                        break
                late: list[sdk.Piece] = []
                with suppress(TimeoutError, httpx.RequestError):
                    async with asyncio.timeout(_USAGE_SECONDS):
                        while not translator.overran and (data := await anext(stream, b"")):
                            late += translator.feed(_chunk(path, data))
        for event in (*late, *translator.finish(tells_cached=self._may_use_cache(request, caller))):
            yield event

    async def _result(self, request: sdk.Request, caller: sdk.Caller) -> sdk.Result:
        async def call(path: str, body: dict[str, Any], kind: type[_T], inputs: int = 0) -> _T:
            size = len(msgspec.json.encode(body))
            limit = _LARGEST_NOTE + _BYTES_PER_INPUT * inputs + _BYTES_PER_BYTE * size
            async with self._post_prompt(path, body, request, caller) as (response, _):
                return msgspec.json.decode(await read_whole(self._chunks(response), limit), type=kind)

        match request:
            case sdk.CountTokensRequest():  # the one way that every server has: a reply of one token
                path, body = requests.generation(request)
                try:
                    count = (await call(path, body | {"max_tokens": 1}, wire.Counted)).usage.prompt_tokens
                except sdk.PromptTooLongError as error:
                    return sdk.Tokens(usage=sdk.Usage(prompt_tokens=int(error.details["prompt_tokens"])))
                if count is None:
                    raise ValueError("it has no count of the prompt's tokens")
                return sdk.Tokens(usage=sdk.Usage(prompt_tokens=count, completion_tokens=1))
            case sdk.EmbedRequest(inputs=inputs):
                body = {"input": inputs} | requests.truncation(request)
                answer = await call("/v1/embeddings", body, wire.Embeddings, len(inputs))
                rows = {row.index: row.embedding for row in answer.data}
                return self._counted(
                    _embeddings(request, [rows[i] for i in range(len(inputs))]), answer.usage, request
                )
            case sdk.RerankRequest(query=query, documents=texts):
                body = {"query": query, "documents": texts, "top_n": len(texts)}
                ranked = await call("/v1/rerank", body | requests.truncation(request), wire.Scores)
                scores = {row.index: row.relevance_score for row in ranked.results}
                return self._counted(
                    sdk.Scores(scores=tuple(scores[i] for i in range(len(texts)))), ranked.usage, request
                )
            case sdk.TokenizeRequest():
                if (request.with_pieces or not request.parse_special) and not await self._is_llama_server():
                    raise requests.unsupported("`with_pieces` or `parse_special`")
                body = requests.tokenization(request)
                if request.with_pieces:
                    return _with_pieces((await call("/tokenize", body, wire.Pieces)).tokens)
                return sdk.Tokens(tokens=tuple((await call("/tokenize", body, wire.Tokens)).tokens))
            case sdk.DetokenizeRequest():
                spelt = await call("/detokenize", {"tokens": request.tokens}, wire.Detokenized)
                if (text := spelt.prompt if spelt.content is None else spelt.content) is None:
                    raise ValueError("it has no text")
                return sdk.Tokens(text=text)
        raise sdk.BadRequestError(f'Model "{self._name}" does not take "{request.kind}" requests.')

    def _counted(self, result: sdk.Result, usage: wire.Usage | None, request: sdk.Request) -> sdk.Result:
        told = usage and (usage.prompt_tokens or usage.total_tokens)
        counted = sdk.Usage(prompt_tokens=told or sdk.estimate_prompt_tokens(request), estimated=not told)
        warnings = result.warnings if told else (*result.warnings, estimated(self._name))
        return msgspec.structs.replace(result, usage=counted, warnings=warnings)

    async def _is_llama_server(self) -> bool:
        return (await self.listed_model()).owned_by == "llamacpp"

    def _may_use_cache(self, request: sdk.GenerateRequest, caller: sdk.Caller) -> bool:
        """Whether what the program has cached could tell the caller nothing of another's prompts.

        Pinning a key to a slot would not do for llama-server: it restores any prompt from RAM into any slot.
        """
        if self._listed and self._listed.owned_by in _OBEY_SALTS:
            return True
        return (caller.admin and not request.cache_salt) or len(self._salts) == 1

    @asynccontextmanager
    async def _post_prompt(
        self, path: str, body: dict[str, Any], request: sdk.Request, caller: sdk.Caller
    ) -> AsyncIterator[tuple[httpx.Response, Iterable[sdk.Warned]]]:
        """Adds the fields that keep keys apart in the prefix cache, and amends what the program refuses."""
        added: dict[str, Any] = {}
        if isinstance(request, sdk.GenerateRequest) and (caller.key or request.cache_salt):
            added["cache_salt"] = _salt(caller, request.cache_salt)
            added |= {} if self._may_use_cache(request, caller) else {"cache_prompt": False}
        refused, concessions, response = set(self._refused_fields), Concessions(request), None
        while response is None:
            added = {name: value for name, value in added.items() if name not in refused}
            try:
                response = await self._post(path, body | added, caller)
            except (sdk.BadRequestError, UpstreamError) as error:  # llama-server answers 500 for a template
                named = {name for name in added if name in error.cause}
                if named and isinstance(error, sdk.BadRequestError):
                    refused |= named
                elif amended := concessions.amend(body, error):
                    body = amended
                else:
                    raise
        self._refused_fields |= refused  # only now: an error may have quoted a client's own words
        async with aclosing(response):
            yield response, concessions.warnings.values()

    async def _post(self, path: str, body: dict[str, Any], caller: sdk.Caller) -> httpx.Response:
        """A successful response, still to be read and closed."""
        content = msgspec.json.encode({"model": self._upstream_name, **body})
        headers = _headers(caller) | {"Content-Type": "application/json"}
        request = self.http.build_request(
            "POST", path, content=content, headers=headers, extensions={"trace": self._trace}
        )
        response = await self.http.send(request, stream=True)
        if response.is_success:
            return response
        async with aclosing(response):
            note = await read_whole(self._chunks(response), _LARGEST_NOTE)
        try:
            said = msgspec.json.decode(note)
        except msgspec.DecodeError:
            said = note.decode(errors="replace")
        raise error_of(self._name, response.status_code, said, response.headers.get("retry-after", ""))

    async def _trace(self, event: str, _: object) -> None:
        if event == "connection.connect_tcp.complete":
            self.accepted.add(asyncio.current_task())

    async def _chunks(self, response: httpx.Response) -> AsyncIterator[bytes]:
        async for chunk in response.aiter_raw():
            self.heard_at = time.monotonic()
            yield chunk


def _headers(caller: sdk.Caller) -> dict[str, str]:
    headers = {"X-Request-Id": caller.request_id, "traceparent": caller.traceparent}
    return {name: value for name, value in headers.items() if value}


def _salt(caller: sdk.Caller, own: str) -> str:
    return hashlib.sha256(msgspec.json.encode([caller.key, own])).hexdigest()


def _chunk(path: str, data: bytes) -> wire.Chunk:
    if path == "/infill":
        return msgspec.json.decode(data, type=wire.InfillChunk).as_chunk()
    return msgspec.json.decode(data, type=wire.Chunk)


def _with_pieces(tokens: list[wire.Token]) -> sdk.Tokens:
    pieces = (
        token.piece.encode() if isinstance(token.piece, str) else bytes(token.piece) for token in tokens
    )
    return sdk.Tokens(tokens=tuple(token.id for token in tokens), pieces=tuple(pieces))


def _embeddings(request: sdk.EmbedRequest, rows: list[list[float]]) -> sdk.Embeddings:
    width, asked = len(rows[0]), request.dimensions
    if any(len(row) != width for row in rows):
        raise ValueError("its vectors differ in length")
    warnings = []
    if asked is not None and not 0 < asked <= width:
        cause = f"This model's vectors have {width} dimensions, not {asked}."
        if request.exact_dimensions or asked < 1:
            raise sdk.BadRequestError(cause, f"Ask for 1 to {width}.", field="dimensions")
        warnings.append(sdk.Warned("option_overridden", cause))
    vectors = []
    for row in (row[:asked] for row in rows):
        norm = math.hypot(*row) if request.normalize else 1
        vectors.append(struct.pack(f"<{len(row)}f", *(number / norm for number in row)))
    return sdk.Embeddings(vectors=tuple(vectors), warnings=tuple(warnings))
